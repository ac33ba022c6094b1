"""Skews the positions of one matrix, and looks every matrix of a batch up at those.

Relative attention shifts each row by its number: it pads a matrix, views it with rows of another
length, and slices that. No loops run along both shapes, so the padded batch would be stored.

    x [batch, 3, 4]  ->  pad [batch, 3, 5]  ->  reshape [batch, 5, 3]  ->  slice  ->  ...
    positions [3, 4] ->  pad with -1        ->  reshape [5, 3]         ->  slice  ->  lookup in x

It comes after differentiation, where a lookup's gradient would be an atomic scatter.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser_dist.ir.behind import op_behind
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Concat, Full, Reshape, Slice
from fuser_dist.ir.ops.views import runs
from fuser_dist.ir.term import Term
from fuser_dist.transforms.substitution import substituted

_FEWEST_MATRICES, _FEWEST_ELEMENTS = 8, 1 << 21
"""With fewer, the launches for the positions cost more than they save."""


def look_up_skewed_rows(graph: Graph) -> Graph:
    chains: dict[Node, list[Node]] = {}
    for node in graph.nodes:
        if not (moved := _moved_operand(graph, node)):
            continue
        is_private = graph.users[moved] == [node] and moved not in graph.outputs
        if is_private and (maker := graph.producers.get(moved)) in chains:
            chains[node] = [*chains.pop(maker), node]
        elif isinstance(node.op, Concat):
            chains[node] = [node]
    chosen = {end: chain for end, chain in chains.items() if _is_worth_a_lookup(chain)}

    def emit(build: Builder, end: Node, operands: Sequence[Value]) -> Sequence[Value]:
        chain = chosen[end]
        places = [node.operands.index(_moved_operand(graph, node)) for node in chain]
        x = operands[places[-1]]
        for place in reversed(places[:-1]):
            x = build.producers[x].operands[place]
        return [_looked_up(build, x, chain, places)]

    return substituted(graph, chosen.__contains__, emit)


def _moved_operand(graph: Graph, node: Node) -> Value | None:
    """Of a reshape, a slice, or a padding with zeros."""
    if not isinstance(node.op, Reshape | Slice | Concat):
        return None
    parts = [x for x in node.operands if not _is_zero(op_behind(graph.producers, x))]
    return parts[0] if len(parts) == 1 else None


def _is_zero(op: object) -> bool:
    return isinstance(op, Full) and op.value == 0 and math.copysign(1, op.value.real) > 0


def _is_worth_a_lookup(chain: Sequence[Node]) -> bool:
    shape = chain[-1].result.shape
    is_large = math.prod(shape[: _batch_dims(chain)]) >= _FEWEST_MATRICES
    return is_large and math.prod(shape) >= _FEWEST_ELEMENTS and any(map(_skews, chain))


def _skews(node: Node) -> bool:
    """Whether it reshapes rows into others, and neither length divides the other."""
    if not isinstance(node.op, Reshape) or 0 in node.result.shape:
        return False
    old, new = node.operands[0].shape, node.result.shape
    rows = ((old[own[-1]], new[theirs[-1]]) for own, theirs in runs(old, new))
    return any(max(lengths) % min(lengths) for lengths in rows)


def _batch_dims(chain: Sequence[Node]) -> int:
    """How many of the first dimensions no node touches."""
    shapes = [x.shape for node in chain for x in node.operands + node.results]
    extents = enumerate(zip(*shapes, strict=False))
    return next((dim for dim, each in extents if len(set(each)) > 1), 0)


def _looked_up(build: Builder, x: Value, chain: Sequence[Node], places: Sequence[int]) -> Value:
    """`places` has each node's operand that is no padding."""
    batch, shape = _batch_dims(chain), chain[-1].result.shape
    matrix = x.shape[batch:]
    dtype = torch.int32 if math.prod(matrix) < 2**31 else torch.int64
    positions = build.cast(build.positions(matrix, range(len(matrix))), dtype)
    for node, place in zip(chain, places, strict=True):
        operands = [build.full(-1, dtype, each.shape[batch:]) for each in node.operands]
        operands[place] = positions
        op = node.op
        if isinstance(op, Slice | Concat):
            op = replace(op, dim=op.dim - batch)
        positions = build.emit(op, operands, TensorType(node.result.shape[batch:], dtype))
    found = Term(build, build.broadcast(positions, shape))
    table = build.reshape(x, (*x.shape[:batch], math.prod(matrix)))
    index = found.apply("maximum", 0).to(torch.int64)
    items = build.take(table, [index.value], [*range(batch), None])
    return (found >= 0).where(Term(build, items), 0).value
