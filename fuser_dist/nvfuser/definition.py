"""`FusionDefinition`: records ops, and runs them on each rank's shards."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.errors import FuserError
from fuser_dist.explain import Explanation
from fuser_dist.nvfuser.checks import integer
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType
from fuser_dist.nvfuser.executor import EMPTY, Device, FusionExecutorCache
from fuser_dist.nvfuser.fusion import Fusion
from fuser_dist.nvfuser.inputs import define_scalar, define_tensor
from fuser_dist.nvfuser.ops import Operators
from fuser_dist.nvfuser.printer import format_fusion, format_inputs, format_script
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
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
        """As the function of this name, and makes it the next input."""
        self.fusion.add_input(view := define_tensor(*arguments, **keywords))
        return view

    def from_pytorch(self, tensor: torch.Tensor, static_sizes: bool = False) -> TensorView:
        return self.define_tensor(
            sizes=tensor.shape,
            strides=tensor.stride(),
            dtype=torch_dtype_to_nvfuser_dtype(tensor.dtype),
            static_sizes=static_sizes,
            is_cpu=tensor.is_cpu and tensor.ndim == 0,
        )

    def define_scalar(
        self, value: Number | DataType | None = None, dtype: DataType | None = None
    ) -> Scalar:
        """Without a value it is an input."""
        scalar = define_scalar(value, dtype)
        if scalar.is_symbolic():
            self.fusion.add_input(scalar)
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
        if stride_order is not None:
            output = self.ops.stride_order(output, stride_order)
        self.fusion.add_output(output, alias_input)

    def validate_definition(self) -> tuple[bool, str | None]:
        """Whether there is anything to run, and if not, why."""
        return (True, None) if self.fusion.results else (False, EMPTY)

    def execute(
        self,
        inputs: Iterable[Any],
        *,
        device: Device = None,
        save_repro_inputs: bool = False,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. The options tune nvFuser, and change no result."""
        if save_repro_inputs:
            inputs = list(inputs)
            self._saved_inputs = format_inputs(inputs)
        return self._executor().execute(inputs, device=device)

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        """What `execute` would do."""
        return self._executor().explain(inputs)

    def validate(
        self,
        inputs: Iterable[Any],
        reference_outputs: Sequence[torch.Tensor] | None = None,
        device: Device = None,
        **options: Any,
    ) -> list[torch.Tensor]:
        """Executes, and raises `AssertionError` unless the outputs are near the references, which
        by default are eager PyTorch's."""
        return validate(self._executor(), list(inputs), reference_outputs, device, **options)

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


def execute_with_dtensors(
    fd: FusionDefinition, in_dtensors: Iterable[DTensor]
) -> list[torch.Tensor]:
    return fd.execute(
        [
            x.redistribute(placements=plain_placements(x)) if isinstance(x, DTensor) else x
            for x in in_dtensors
        ]
    )
