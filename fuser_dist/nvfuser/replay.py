"""A definition on tensors of known shapes, as the compiler's problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import fx

from fuser_dist.errors import FuserError
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.capture import Capture, capture
from fuser_dist.frontend.results import Result, arrange
from fuser_dist.frontend.trace import Trace
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.graph import Value
from fuser_dist.ir.term import Term
from fuser_dist.nvfuser.domain import sharding_of
from fuser_dist.nvfuser.fusion import RANKS, Fusion, apply, evaluate
from fuser_dist.nvfuser.tensor_view import TensorView, Val
from fuser_dist.runtime.signature import TensorSignature
from fuser_dist.runtime.tracing import Options, Traced, pose
from fuser_dist.sharding.constrain import Constrain
from fuser_dist.sharding.placements import from_placements
from fuser_dist.sharding.sharding import Sharding
from host_ir import Mesh

# An annotation passes through the trace as an op that holds its number.
_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("annotate(Tensor x, int number) -> Tensor")
_LIBRARY.impl("annotate", lambda x, number: torch.empty_like(x), "Meta")


@dataclass(frozen=True)
class _Annotation(Constrain):
    number: int


@translates("fuser_dist::annotate", computes=False)
def _annotate(call: Call, x: Term, number: int) -> Value:
    op = _Annotation(Sharding.replicated(x.shape), number)
    return call.build.emit(op, [x.value], x.value.type, x.value.name)


@dataclass(frozen=True)
class Output:
    result: Result
    """Its place counts the input tensors, and then what the graph returns."""
    dims: Sequence[int] | None = None
    """Where each dimension is in what the graph returns, which is contiguous."""

    def among(self, known: Sequence[torch.Tensor]) -> torch.Tensor:
        tensor = self.result.among(known)
        return tensor.permute(*self.dims) if self.dims else tensor


@dataclass(frozen=True)
class Replayed:
    """The capture takes the input tensors, and then the run-time scalars."""

    traced: Traced
    shardings: Sequence[Sharding]
    """Of the input tensors."""
    outputs: Sequence[Output]
    sizes: Mapping[Val, int]
    """Those that the run-time scalars follow from."""


def replay(
    fusion: Fusion, given: Sequence[Any], mesh: Mesh, device: torch.device, returns_dtensors: bool
) -> Replayed:
    """`given` has for each input its `TensorSignature`, or its number if that must be known."""
    known = dict(zip(fusion.given, given, strict=True))
    shardings = [_input_sharding(fusion, view, known[view], mesh) for view in fusion.shapes]
    tensors, tiled = list[torch.Tensor](), dict[int, Sharding]()
    for view, sharding in zip(fusion.shapes, shardings, strict=True):
        whole = torch.empty(sharding.shape, dtype=view.type, device="meta")
        if mesh.size == 1 and not sharding.axes and known[view].place == device:
            whole = whole.new_empty_strided(sharding.shape, known[view].layout)
        else:
            tiled[id(whole)] = sharding
        tensors.append(whole)
    in_place = [id(x) not in tiled and not returns_dtensors for x in tensors]
    scalars = fusion.run_time_scalars()
    tensors += [torch.empty((), dtype=x.type, device="meta") for x in scalars]
    recording = _Recording(fusion, known, [*fusion.shapes, *scalars], in_place, mesh)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        captured = recording.capture(tensors, device, returns_dtensors)
    traced = pose(captured, [*tensors, *captured.constants], tiled, mesh, Options())
    problem = replace(
        traced.problem,
        second_operand_wins=True,
        returns_dtensors=returns_dtensors,
        may_overwrite=False,
    )
    traced = replace(traced, problem=problem)
    return Replayed(traced, shardings, recording.outputs, recording.sizes)


class _Recording:
    def __init__(
        self,
        fusion: Fusion,
        known: dict[Val, Any],
        arguments: Sequence[TensorView],
        in_place: Sequence[bool],
        mesh: Mesh,
    ) -> None:
        """`in_place` says which input tensors are read as they lie, so that they can be viewed."""
        self.outputs: list[Output] = []
        self.sizes: dict[Val, int] = {}
        self._fusion, self._known, self._arguments = fusion, known, arguments
        self._in_place, self._mesh = in_place, mesh
        self._annotations: list[Sharding] = []

    def capture(
        self, tensors: Sequence[torch.Tensor], device: torch.device, returns_dtensors: bool
    ) -> Capture:
        def call(trace: Trace, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
            with device:
                return self._finish(self._evaluate(trace, fakes), fakes, returns_dtensors)

        captured = capture(call, tensors, [f"input{i}" for i in range(len(tensors))], device)
        nodes = tuple(
            replace(node, op=Constrain(self._annotations[node.op.number]))
            if isinstance(node.op, _Annotation)
            else node
            for node in captured.graph.nodes
        )
        return replace(captured, graph=replace(captured.graph, nodes=nodes))

    def _evaluate(self, trace: Trace, fakes: Sequence[torch.Tensor]) -> dict[Val, torch.Tensor]:
        # The trace takes the user's line from the node that it is running.
        running = trace.inner = fx.Graph().placeholder("call")

        def compute(value: Val, operands: Sequence[Any]) -> Any:
            running.meta["source"] = value.call and value.call.source
            return self._annotated(value, apply(value, operands))

        given = {**self._known, RANKS: self._mesh.size}
        for view, fake in zip(self._arguments, fakes, strict=True):
            given[view] = self._annotated(view, fake)
        sizes = self._fusion.run_time_sizes()
        wanted = [*self._fusion.results, *sizes]
        values = dict(zip(wanted, evaluate(wanted, given, compute), strict=True))
        self.sizes = {size: values[size] for size in sizes}
        return values

    def _annotated(self, view: Val, value: Any) -> Any:
        if not isinstance(view, TensorView) or not view.is_annotated:
            return value
        self._annotations.append(sharding_of(view.dimensions, tuple(value.shape), self._mesh))
        if view.function is None and not self._annotations[-1].loop:
            return value
        return torch.ops.fuser_dist.annotate(value, len(self._annotations) - 1)

    def _finish(
        self, values: dict[Val, torch.Tensor], fakes: Sequence[torch.Tensor], returns_dtensors: bool
    ) -> list[torch.Tensor]:
        """Finds each output among the inputs or has it returned, and then updates the inputs."""
        fusion, inputs = self._fusion, list(self._fusion.shapes)
        holders = {new: old for old, new in fusion.updates.items()} | {x: x for x in fusion.updates}
        returned: list[torch.Tensor] = []

        def is_copied(place: int, _: torch.Tensor) -> bool:
            return not self._in_place[place] or inputs[place] in fusion.updates

        def output(view: TensorView) -> Output:
            if view in holders:
                return Output(Result(inputs.index(holders[view])))
            value, dims = values[view].detach(), None
            if (order := view.order) and not returns_dtensors:
                value, dims = value.permute(*order), list(map(order.index, range(view.ndim)))
            else:
                computed, (result,) = arrange([value], fakes[: len(inputs)], is_copied)
                if not computed:
                    return Output(result)
            returned.append(value.clone())
            return Output(Result(len(inputs) + len(returned) - 1), dims)

        self.outputs = list(map(output, fusion.returned))
        contents = {old: values[new].clone() for old, new in fusion.updates.items()}
        for old, new in contents.items():
            target = fakes[inputs.index(old)]
            if new.shape != target.shape:
                raise FuserError(
                    f"an output of shape {list(new.shape)} cannot overwrite input "
                    f"{fusion.given.index(old)}, of shape {list(target.shape)}"
                )
            target.copy_(new)
        return returned


def _input_sharding(
    fusion: Fusion, view: TensorView, given: TensorSignature, mesh: Mesh
) -> Sharding:
    index, declared = fusion.given.index(view), fusion.shapes[view]
    is_whole, shape = not isinstance(given.place, torch.device), tuple(given.shape)
    if not is_whole and len(shape) == view.ndim:
        shape = tuple(n * axis.ranks(mesh) for n, axis in zip(shape, view.dimensions, strict=True))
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
