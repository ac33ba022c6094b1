"""`FusionDefinition`: records ops, and runs them on each rank's shards."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.explain import Explanation
from fuser_dist.explain.dump import dump
from fuser_dist.frontend.trace import modes
from fuser_dist.nvfuser.domain import sharding_of
from fuser_dist.nvfuser.enums import CommunicatorBackend, DataType
from fuser_dist.nvfuser.multidevice import DeviceMesh
from fuser_dist.nvfuser.operators import Number, Operators
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fuser_dist.nvfuser.replay import replay, views_of
from fuser_dist.nvfuser.tensor_view import Scalar, TensorView, Val
from fuser_dist.runtime.executable import Executable, random_key
from fuser_dist.runtime.executables import MOST_COMPILATIONS, machine_of
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.launch import lone_team, team_among
from fuser_dist.runtime.signature import (
    TensorSignature,
    common_device,
    common_mesh,
    signature_of,
)
from fuser_dist.runtime.tracing import Options, Traced, plain_placements, pose
from fuser_dist.sharding.placements import from_placements
from fuser_dist.sharding.sharding import Sharding
from host_ir import Mesh


@dataclass(frozen=True)
class Fusion:
    _inputs: list[Val]
    _outputs: list[TensorView]

    def inputs(self) -> list[Val]:
        return self._inputs.copy()

    def outputs(self) -> list[TensorView]:
        return self._outputs.copy()


class FusionDefinition:
    """Annotations are read when it first runs on inputs of some shape."""

    def __init__(self, backend_type: CommunicatorBackend = CommunicatorBackend.nccl) -> None:
        self.ops, self.fusion = Operators(), Fusion([], [])
        self._backend = CommunicatorBackend(backend_type)
        self._shapes: dict[Val, Sequence[int]] = {}
        self._compiled: Callable[..., tuple[Traced, Executable]] = lru_cache(
            MOST_COMPILATIONS, typed=True
        )(self._compile)

    def __enter__(self) -> FusionDefinition:
        return self

    def __exit__(self, *_: object) -> None:
        self._compiled.cache_clear()  # type: ignore[attr-defined]

    def define_tensor(
        self,
        shape: Sequence[int],
        contiguity: bool | Sequence[bool | None] = False,
        dtype: DataType = DataType.Float,
        is_cpu: bool = False,
        stride_order: Sequence[int] = (),
    ) -> TensorView:
        """`shape` is global, with -1 for any size. Strides are read from the input."""
        if dtype.value is None or any(extent < -1 for extent in shape):
            raise ValueError(f"{list(shape)} of {dtype} is not a tensor's type")
        self.fusion._inputs.append(view := TensorView(dtype.value, len(shape)))
        self._shapes[view] = tuple(shape)
        return view

    def define_scalar(self, value: Number | None = None, dtype: DataType | None = None) -> Scalar:
        """Without a value it is an input, and each value that it is given is compiled for."""
        kind = (dtype and dtype.value) or torch_dtype_to_nvfuser_dtype(
            float if value is None else type(value)
        ).value
        assert kind is not None
        if value is None:
            self.fusion._inputs.append(scalar := Scalar(kind))
            return scalar
        number = torch.tensor(value, dtype=kind).item()
        return Scalar(kind, lambda: number)

    def add_output(self, output: TensorView) -> None:
        if not isinstance(output, TensorView):
            raise Unsupported("an output is a tensor")
        self.fusion._outputs.append(output)

    def execute(
        self,
        inputs: Sequence[Any],
        *,
        device: torch.device | str | int | None = None,
        _enable_options: Sequence[str] = (),
        _disable_options: Sequence[str] = (),
    ) -> list[torch.Tensor]:
        """Takes and returns this rank's shards. The options tune nvFuser, and change no result."""
        traced, executable = self._bind(inputs, device)
        team = executable.team
        known = [*(x for x in inputs if isinstance(x, torch.Tensor)), *traced.capture.constants]
        given = [
            x if isinstance(x, DTensor) else x.to(team.device)
            for x in map(known.__getitem__, traced.used)
        ]
        if len(team.ranks) > 1:
            executable.agree(given)
        results = executable(
            given + [random_key(team.device) for _ in range(traced.capture.random)]
        )
        return list(map(_in_order, results, self.fusion._outputs))

    def explain(self, inputs: Sequence[Any]) -> Explanation:
        """What `execute` would do."""
        return Explanation(self._bind(inputs, None)[1].compilation)

    def _bind(
        self, inputs: Sequence[Any], device: torch.device | str | int | None
    ) -> tuple[Traced, Executable]:
        if len(inputs) != len(self.fusion._inputs):
            raise FuserError(
                f"the fusion takes {len(self.fusion._inputs)} inputs, not {len(inputs)}"
            )
        tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
        usual = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        place = torch.empty(
            0, device=device if device is not None else common_device(tensors) if tensors else usual
        ).device
        signatures = (
            signature_of(x.detach()) if isinstance(x, torch.Tensor) else x for x in inputs
        )
        return self._compiled(place, common_mesh(tensors), modes(), *signatures)

    def _compile(
        self, device: torch.device, tiled: Any, _: object, *signatures: Any
    ) -> tuple[Traced, Executable]:
        inputs, outputs = self.fusion._inputs, self.fusion._outputs
        views = views_of([*inputs, *outputs])
        meshes = {view.mesh for view in views if view.mesh} | (
            {DeviceMesh(tiled.mesh)} if tiled else set()
        )
        if len(meshes) > 1:
            raise Unsupported(f"a fusion runs on one mesh, not on {' and '.join(map(str, meshes))}")
        team = lone_team(device)
        if (mesh := next(iter(meshes), None)) and mesh.position >= 0:
            wishes = self._backend is CommunicatorBackend.cuda or any(x.memory_type for x in views)
            team = team_among(mesh.ranks, mesh.grid.shape, device, wishes and device.type == "cuda")
        grid = team.communicator.mesh
        given, shardings = list[Any](), {}
        for index, (view, signature) in enumerate(zip(inputs, signatures, strict=True)):
            if isinstance(view, TensorView) != isinstance(signature, TensorSignature):
                raise FuserError(
                    f"input {index} must be a {'tensor' if view in self._shapes else 'number'}"
                )
            if isinstance(view, TensorView):
                sharding = self._sharding(index, view, signature, grid)
                given.append(torch.empty(sharding.shape, dtype=view.type, device="meta"))
                shardings[id(given[-1])] = sharding
            else:
                given.append(torch.tensor(signature, dtype=view.type).item())
        tensors = [x for x in given if isinstance(x, torch.Tensor)]
        captured = replay(inputs, outputs, given, grid, device)
        traced = pose(captured, [*tensors, *captured.constants], shardings, grid, Options())
        problem = replace(traced.problem, second_operand_wins=True, returns_dtensors=bool(tiled))
        compilation = fit(problem, machine_of(team))
        dump(compilation, team.ranks[team.communicator.rank])
        return traced, Executable(compilation, team, tiled, [False] * len(problem.shardings))

    def _sharding(
        self, index: int, view: TensorView, given: TensorSignature, mesh: Mesh
    ) -> Sharding:
        declared, is_whole = self._shapes[view], not isinstance(given.place, torch.device)
        shape = tuple(given.shape)
        if not is_whole and len(shape) == view.ndim:
            shape = tuple(
                n * axis.ranks(mesh) for n, axis in zip(shape, view.dimensions, strict=True)
            )
        fits = len(shape) == view.ndim and all(
            n in (-1, m) for n, m in zip(declared, shape, strict=True)
        )
        if not fits or given.dtype != view.type:
            raise FuserError(
                f"input {index} is declared as {view.type} {list(declared)}, but its shard of "
                f"{given.dtype} {list(given.shape)} makes it {list(shape)}"
            )
        sharding = sharding_of(view.dimensions, shape, mesh).outside_loops()
        if not is_whole:
            return sharding
        placed = from_placements(shape, given.layout, mesh)  # type: ignore[arg-type]
        if view.is_annotated and placed != sharding:
            raise FuserError(f"input {index} is annotated as {sharding}, but placed as {placed}")
        return placed


def execute_with_dtensors(fd: FusionDefinition, dtensors: Sequence[DTensor]) -> list[torch.Tensor]:
    return fd.execute(
        [
            x.redistribute(placements=plain_placements(x)) if isinstance(x, DTensor) else x
            for x in dtensors
        ]
    )


def _in_order(tensor: torch.Tensor, view: TensorView) -> torch.Tensor:
    if (order := view.memory_order) is None or isinstance(tensor, DTensor):
        return tensor
    return tensor.permute(*order).contiguous().permute([order.index(d) for d in range(len(order))])
