"""Sums a row that has one item without passing over it.

    sum(where(iota == index, item, 0))    ->    where(0 <= index < extent, item, 0)

A log-softmax's gradient sums such a row under a cross-entropy, and is elementwise without that.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.ir.behind import op_behind
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops import Elementwise, Full, Iota
from fuser_dist.ir.term import Term
from fuser_dist.transforms.repeats import repeated_dims, without_repeats


def summed_one_hot(build: Builder, x: Value, dims: Sequence[int]) -> Value | None:
    chosen = _operands(build, x, Elementwise("where"))
    compared = chosen and _operands(build, chosen[0], Elementwise("eq"))
    if not chosen or not compared or len(dims) != 1:
        return None
    (dim,), (positions, index), (_, items, others) = dims, compared, chosen
    is_iota = op_behind(build.producers, positions) == Iota()
    counts = is_iota and not _of_each_row(build, positions, dim)
    row_index, item = (_of_each_row(build, each, dim) for each in (index, items))
    filling = op_behind(build.producers, others)
    if not (counts and row_index and item and isinstance(filling, Full) and filling.value == 0):
        return None
    return ((row_index >= 0) & (row_index < x.shape[dim])).where(item, 0).value


def _operands(build: Builder, x: Value, op: Op) -> Sequence[Value] | None:
    node = build.producers.get(x)
    return node.operands if node and node.op == op else None


def _of_each_row(build: Builder, x: Value, dim: int) -> Term | None:
    """If it is broadcast along `dim`: without that."""
    is_repeated = dim in repeated_dims(build.producers, [x])
    return Term(build, without_repeats(build, x, [dim])) if is_repeated else None
