"""Rolls rows before they are normalized, and not after.

    roll(norm(x))    ->    norm(roll(x))

A kernel can read a rolled tensor, but it reduces only the rows that it stores.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Elementwise, Rearrange, Reduce, Slice
from fuser_dist.ir.ops.markers import Marker
from fuser_dist.transforms.repeats import repeated_dims
from fuser_dist.transforms.substitution import substituted


class Roll(NamedTuple):
    concat: Node
    operand: Value
    dim: int
    start: int
    """The position that comes first."""


def roll_of(graph: Graph, concat: Node) -> Roll | None:
    """If the node joins two slices of a value the other way round, and nothing else reads them."""
    if not isinstance(concat.op, Concat) or len(concat.operands) != 2 or 0 in concat.result.shape:
        return None
    dim, (tail, head) = concat.op.dim, map(graph.producers.get, concat.operands)
    if not tail or not head or tail.operands != head.operands:
        return None
    extent, start = concat.result.shape[dim], concat.operands[1].shape[dim]
    is_roll = (tail.op, head.op) == (Slice(dim, start, extent), Slice(dim, 0, start))
    is_shared = any(graph.users[x] != [concat] or x in graph.outputs for x in concat.operands)
    if not is_roll or is_shared or head.operands[0].shape != concat.result.shape:
        return None
    return Roll(concat, head.operands[0], dim, start)


def roll_first(graph: Graph) -> Graph:
    """An image's second roll follows the norm once its first has been moved."""
    while moved := next(filter(None, (_moved(graph, node) for node in graph.nodes)), None):
        graph = moved
    return graph


def _moved(graph: Graph, concat: Node) -> Graph | None:
    if not (roll := roll_of(graph, concat)):
        return None
    region = _rolled_with(graph, roll)
    if not any(isinstance(node.op, Reduce) for node in region):
        return None

    def emit(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        if node is concat:
            return build.producers[operands[0]].operands

        def rolled(old: Value, new: Value) -> Value:
            dim = region[node]
            if dim is None or graph.producers.get(old) in region:
                return new
            is_uniform = dim in repeated_dims(graph.producers, [old])
            return new if is_uniform else build.roll(new, dim, roll.start)

        return build.repeat(node, list(map(rolled, node.operands, operands)))

    return substituted(graph, {concat, *region}.__contains__, emit)


def _rolled_with(graph: Graph, roll: Roll) -> dict[Node, int | None]:
    """The work on rows that only the roll needs. Each node has the roll's dimension in its
    operands, or None if it broadcasts along that."""
    slices = [graph.producers[x] for x in roll.concat.operands]
    found: dict[Node, int | None] = dict.fromkeys(slices, roll.dim)
    for node in reversed(graph.cone([roll.operand]).nodes):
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
