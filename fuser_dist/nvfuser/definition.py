"""`FusionDefinition`: records ops, and runs them on each rank's shards."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.explain import Explanation
from fuser_dist.ir.builder import rounded
from fuser_dist.nvfuser.checks import integer, torch_dtype
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType
from fuser_dist.nvfuser.executor import Device, FusionExecutorCache
from fuser_dist.nvfuser.fusion import Fusion
from fuser_dist.nvfuser.ops import Operators
from fuser_dist.nvfuser.ops.operands import type_of
from fuser_dist.nvfuser.printer import format_fusion, format_inputs, format_script
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fuser_dist.nvfuser.strides import compute_tensor_descriptor, memory_order
from fuser_dist.nvfuser.tensor_view import Number, Scalar, TensorView
from fuser_dist.nvfuser.validation import validate
from fuser_dist.runtime.tracing import plain_placements


class FusionDefinition:
    fec: FusionExecutorCache
    """Made when it first runs, unless a cache has given it one and deleted `_fusion`."""

    def __init__(self, backend_type: CommunicatorBackend = CommunicatorBackend.nccl) -> None:
        self.ops = Operators()
        self._fusion = Fusion(CommunicatorBackend(backend_type))
        self._saved_inputs: str | None = None

    @property
    def fusion(self) -> Fusion:
        return self.fec.fusion() if hasattr(self, "fec") else self._fusion

    def __enter__(self) -> FusionDefinition:
        return self

    def __exit__(self, *_: object) -> None:
        if hasattr(self, "fec") and hasattr(self, "_fusion"):
            del self.fec

    def __repr__(self) -> str:
        return format_fusion(self.fusion)

    def define_tensor(self, *arguments: Any, **keywords: Any) -> TensorView:
        """Takes `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, or
        `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`.

        The shape is global, with -1 for any size. The strides that count are those of the input.
        """
        second = arguments[1] if len(arguments) > 1 else None
        has_strides = isinstance(second, Sequence) and any(type(x) is int for x in second)
        if has_strides or "strides" in keywords:
            return self._define_strided(*arguments, **keywords)
        return self._define_shaped(*arguments, **keywords)

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        dtype = torch_dtype_to_nvfuser_dtype(tensor.dtype)
        is_cpu = tensor.is_cpu and tensor.ndim == 0
        return self._define_strided(tensor.shape, tensor.stride(), dtype, static_sizes, is_cpu)

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """Without a value it is an input."""
        if isinstance(value, DataType):
            value, dtype = None, value
        usual = DataType.Double if value is None else DataType(type_of(value))
        if dtype is None or dtype is DataType.Null:
            dtype = usual
        if value is None:
            self.fusion.given.append(scalar := Scalar(torch_dtype(dtype)))
        else:
            number = rounded(value, torch_dtype(dtype))
            scalar = Scalar(torch_dtype(dtype), lambda: number)
            scalar.value = number
        scalar.spell("define_scalar", scalar.value, dtype=dtype)
        return scalar

    def define_vector(
        self, size: int | Sequence[int | Scalar], dtype: DataType = DataType.Int
    ) -> list[Scalar]:
        """So many inputs, or the sizes that are listed."""
        items = size if isinstance(size, Sequence) else [None] * integer(size)
        return [x if isinstance(x, Scalar) else self.define_scalar(x, dtype) for x in items]

    def add_output(
        self,
        output: TensorView,
        alias_input: TensorView | None = None,
        stride_order: Sequence[int] | None = None,
    ) -> None:
        """An output with an `alias_input` overwrites that input, and is not returned."""
        fusion = self.fusion
        if not isinstance(output, TensorView):
            raise Unsupported("an output is a tensor")
        if stride_order is not None:
            output = self.ops.stride_order(output, stride_order)
        if alias_input is None:
            fusion.returned.append(output)
        elif alias_input not in fusion.shapes or alias_input in fusion.updates:
            raise FuserError("alias_input is an input tensor that no other output overwrites")
        elif output.type != alias_input.type:
            fusion.updates[alias_input] = self.ops.cast(output, alias_input.dtype())
        else:
            fusion.updates[alias_input] = output

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. The options tune nvFuser, and change no result."""
        if save_repro_inputs:
            self._saved_inputs = format_inputs(inputs)
        return self._executor().execute(inputs, device=device)

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        """What `execute` would do."""
        return self._executor().explain(inputs)

    def validate(
        self,
        inputs: Sequence[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **options: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises `AssertionError` unless the outputs are near the references, which
        by default are eager PyTorch's."""
        return validate(self._executor(), inputs, reference_outputs, device, **options)

    def repro_script_for(self, inputs: Sequence[Any] | None = None) -> str:
        return format_script(self.fusion, None if inputs is None else format_inputs(inputs))

    def last_repro_script(self) -> str:
        if self._saved_inputs is None:
            raise FuserError("no inputs were saved: call execute with save_repro_inputs=True")
        return format_script(self.fusion, self._saved_inputs)

    def _executor(self) -> FusionExecutorCache:
        if not hasattr(self, "fec"):
            self.fec = FusionExecutorCache(self._fusion)
        return self.fec

    def _define_strided(
        self,
        sizes: Sequence[int],
        strides: Sequence[int],
        dtype: DataType = DataType.Float,
        static_sizes: bool = False,
        is_cpu: bool = False,
    ) -> TensorView:
        contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
        shape = [extent if static_sizes or extent == 1 else -1 for extent in sizes]
        return self._define_shaped(shape, contiguity, dtype, is_cpu, stride_order)

    def _define_shaped(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        shape, dims = list(map(integer, shape)), list(range(len(shape)))
        if any(extent < -1 for extent in shape):
            raise FuserError(f"a size is -1 or at least 0, unlike those of {shape}")
        order = memory_order(stride_order, len(shape)) if stride_order else dims
        if not isinstance(contiguity, Sequence):
            contiguity = [None if shape[dim] == 1 else bool(contiguity) for dim in order]
        if len(contiguity) != len(shape):
            raise FuserError(f"the contiguity {list(contiguity)} is not one for the shape {shape}")
        view = TensorView(torch_dtype(dtype), len(shape))
        keywords = {"contiguity": list(contiguity), "dtype": dtype, "is_cpu": bool(is_cpu)}
        if order != dims:
            view.memory_order, keywords["stride_order"] = order, list(map(int, stride_order))
        view.spell("define_tensor", shape=shape, **keywords)
        self.fusion.given.append(view)
        self.fusion.shapes[view] = shape
        return view


def execute_with_dtensors(fd: FusionDefinition, dtensors: Sequence[DTensor]) -> list[torch.Tensor]:
    return fd.execute(
        [
            x.redistribute(placements=plain_placements(x)) if isinstance(x, DTensor) else x
            for x in dtensors
        ]
    )
