"""Looks a rolled image's pixels up in its windows, so that those need not be merged in memory.

    roll(merge(windows), 3)[i]    ->    windows[p // 7, p % 7], for p = (i - 3) % 56

It comes after differentiation, where a lookup's gradient would be an atomic scatter.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Shape, Value
from fuser_dist.ir.ops import Rearrange, Reshape
from fuser_dist.ir.ops.views import runs
from fuser_dist.ir.term import Term
from fuser_dist.transforms.rolls import Roll, roll_of
from fuser_dist.transforms.substitution import substituted


def look_up_rolled_windows(graph: Graph) -> Graph:
    chains = {node: rolls for node in graph.nodes if (rolls := _rolls_of_windows(graph, node))}
    inner = {roll.concat for rolls in chains.values() for roll in rolls[1:]}

    def emit(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        x = operands[0]
        while not isinstance(build.producers[x].op, Reshape):
            x = build.producers[x].operands[0]
        return [_looked_up(build, build.producers[x].operands[0], x.shape, chains[node])]

    return substituted(graph, (chains.keys() - inner).__contains__, emit)


def _rolls_of_windows(graph: Graph, node: Node | None) -> list[Roll]:
    """From the last back to the first, if nothing else reads what they roll."""
    rolls = []
    while node and (roll := roll_of(graph, node)):
        if len(graph.users[roll.operand]) > 2 or roll.operand in graph.outputs:
            return []
        rolls.append(roll)
        node = graph.producers.get(roll.operand)
    if not rolls or not node or not isinstance(node.op, Reshape):
        return []
    (windows,), maker = node.operands, graph.producers.get(node.operands[0])
    only_merges = all(len(merged) == 1 for _, merged in runs(windows.shape, node.result.shape))
    is_permuted = maker is not None and isinstance(maker.op, Rearrange)
    has_whole_rows = windows.shape[-1] == node.result.shape[-1] > 1
    has_whole_rows &= all(roll.dim < node.result.ndim - 1 for roll in rolls)
    return rolls if is_permuted and only_merges and has_whole_rows else []


def _looked_up(build: Builder, windows: Value, shape: Shape, rolls: Sequence[Roll]) -> Value:
    table = build.squeeze(windows, [dim for dim, n in enumerate(windows.shape) if n == 1])
    dims: list[int | None] = [None] * table.ndim
    indices = []
    for parts, (dim,) in runs(table.shape, shape):
        start = sum(roll.start for roll in rolls if roll.dim == dim) % shape[dim]
        if len(parts) == 1 and not start:
            dims[parts[0]] = dim
            continue
        position = Term(build, build.iota((shape[dim],))) + start
        position = (position < shape[dim]).where(position, position - shape[dim])
        along = [0 if each == dim else None for each in range(len(shape))]
        for index in position.digits([table.shape[part] for part in parts]):
            indices.append(build.rearrange(index.value, along, shape))
    return build.take(table, indices, dims) if indices else build.reshape(table, shape)
