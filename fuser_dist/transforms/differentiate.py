"""Reverse-mode differentiation of the fusion IR, into one graph of forward and backward."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import CustomGradient, Detach
from fuser_dist.ir.ops.markers import Marker
from fuser_dist.transforms.substitution import Counterparts


@dataclass(frozen=True)
class Joint:
    """The graph takes the inputs, then a cotangent for each output that is `differentiable`. It
    returns the outputs, then a gradient for each input in `gradients`."""

    graph: Graph
    differentiable: tuple[int, ...]
    gradients: tuple[int, ...]
    passed: tuple[tuple[int, int], ...] = ()
    """More inputs with gradients, each with the place of its own among those of all the outputs
    and then of all the inputs: see `passing`."""

    @property
    def has_backward(self) -> bool:
        return bool(self.gradients or self.passed)


class _Reverse(Builder):
    def __init__(self) -> None:
        super().__init__()
        self.active: set[Value] = set()

    def needs_gradient(self, value: Value) -> bool:
        return value in self.active


def differentiate(graph: Graph, wanted: Collection[int]) -> Joint:
    """By the inputs at the indices `wanted`. With none, this only removes the markers."""
    build = _Reverse()
    values = Counterparts(graph, build)
    active = {graph.inputs[index] for index in wanted}
    tape: list[tuple[Node, Node]] = []
    for node in graph.nodes:
        operands = tuple(values.operands_of(node))
        is_marker = isinstance(node.op, Marker)
        results = operands[: len(node.results)] if is_marker else build.repeat(node, operands)
        values.replace(node, results)
        if not active.isdisjoint(_sources(node)):
            active.update(x for x in node.results if is_inexact(x.dtype))
            tape.append((node, Node(node.op, operands, results, node.source)))

    # Cotangents are kept by the old values: a marker's result and operand are one new value.
    cotangents: dict[Value, Value] = {}

    def add(value: Value, share: Value | None) -> None:
        if share and value in active:
            earlier = cotangents.get(value)
            cotangents[value] = build.elementwise("add", earlier, share) if earlier else share

    build.source = None
    differentiable = tuple(index for index, x in enumerate(graph.outputs) if x in active)
    for output in map(graph.outputs.__getitem__, differentiable):
        add(output, build.input(f"d_{output.name}", output.type))
    for old, new in reversed(tape):
        if any(given := [cotangents.get(x) for x in old.results]):
            build.source = old.source
            build.active = {values[x] for x in old.operands if x in active}
            for operand, share in zip(
                old.operands, old.op.gradient(build, new, given), strict=True
            ):
                add(operand, share)
    found = {index: cotangents[x] for index, x in enumerate(graph.inputs) if x in cotangents}
    outputs = [*(values[x] for x in graph.outputs), *found.values()]
    return Joint(build.finish(outputs), differentiable, tuple(found))


def _sources(node: Node) -> tuple[Value, ...]:
    """The operands to which a gradient can flow."""
    if isinstance(node.op, CustomGradient):
        return node.operands[len(node.results) :]
    return () if isinstance(node.op, Detach) else node.operands
