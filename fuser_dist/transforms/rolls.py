"""Rolls rows before they are normalized, and not after.

    roll(norm(x))    ->    norm(roll(x))

A kernel can read a rolled tensor, but it reduces only the rows that it stores.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Elementwise, Rearrange, Reduce, Slice
from fuser_dist.ir.ops.markers import Marker
from fuser_dist.transforms.repeats import repeated_dims
from fuser_dist.transforms.substitution import substituted


def roll_first(graph: Graph) -> Graph:
    """An image's second roll follows the norm once its first has been moved."""
    while moved := next(filter(None, (_moved(graph, node) for node in graph.nodes)), None):
        graph = moved
    return graph


def _moved(graph: Graph, roll: Node) -> Graph | None:
    if not isinstance(roll.op, Concat) or not (slices := _slices_of(graph, roll, roll.op.dim)):
        return None
    start = slices[1].result.shape[roll.op.dim]
    region = _rolled_with(graph, slices, roll.op.dim)
    if not any(isinstance(node.op, Reduce) for node in region):
        return None

    def emit(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        if node is roll:
            return build.producers[operands[0]].operands

        def rolled(old: Value, new: Value) -> Value:
            dim = region[node]
            if dim is None or graph.producers.get(old) in region:
                return new
            is_uniform = dim in repeated_dims(graph.producers, [old])
            return new if is_uniform else build.roll(new, dim, start)

        return build.repeat(node, list(map(rolled, node.operands, operands)))

    return substituted(graph, {roll, *region}.__contains__, emit)


def _slices_of(graph: Graph, concat: Node, dim: int) -> list[Node] | None:
    """The two that it joins, if that makes a roll and nothing else reads them."""
    makers = [graph.producers.get(x) for x in concat.operands]
    slices = [node for node in makers if node and isinstance(node.op, Slice)]
    if len(makers) != 2 or len(slices) != 2 or slices[0].operands != slices[1].operands:
        return None
    extent, start = slices[0].operands[0].shape[dim], concat.operands[1].shape[dim]
    is_roll = [node.op for node in slices] == [Slice(dim, start, extent), Slice(dim, 0, start)]
    is_shared = any(graph.users[x] != [concat] or x in graph.outputs for x in concat.operands)
    return slices if is_roll and not is_shared else None


def _rolled_with(graph: Graph, slices: Sequence[Node], dim: int) -> dict[Node, int | None]:
    """The work on rows that only the roll needs. Each node has the roll's dimension in its
    operands, or None if it broadcasts along that."""
    found: dict[Node, int | None] = dict.fromkeys(slices, dim)
    for node in reversed(graph.cone(slices[0].operands).nodes):
        if len(node.results) > 1 or node.result in graph.outputs:
            continue
        own, *others = {found.get(user) for user in graph.users[node.result]}
        if own is None or others:
            continue
        shapes = [x.shape for x in node.operands]
        match node.op:
            case Rearrange(dims):
                found[node] = dims[own]
            case Reduce(_, dims):
                found[node] = [each for each in range(len(shapes[0])) if each not in dims][own]
            case Elementwise() | Marker() if len({shape[: own + 1] for shape in shapes}) == 1:
                found[node] = own
    return {node: own for node, own in found.items() if node not in slices}
