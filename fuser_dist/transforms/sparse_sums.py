"""Sums a scatter's rows in a table as small as they are, where most of the real one stays zero.

An embedding's gradient is summed in float32. For a vocabulary of 8 and the tokens 5, 2, 5:

    owners   [-, -, 1, -, -, 2, -, -]     the last token that has each row
    sums     [0, g1, g0 + g2]             each token's gradient is added to its row's owner
    table    where(owners >= 0, sums[owners], 0)

The table is then a lookup, so the kernel that rounds it or adds to it never stores it in float32.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Accumulate, Elementwise
from fuser_dist.ir.term import Term
from fuser_dist.transforms.lookups import Narrowed
from fuser_dist.transforms.repeats import repeated_dims, with_repeats, without_repeats
from fuser_dist.transforms.substitution import substituted

_FEWEST_UNTOUCHED = 1 << 22
"""Entries, which take as long to fill and to read as the two more launches do."""
_SHORTEST_ROW = 16


def compact_sparse_sums(graph: Graph) -> Graph:
    return substituted(graph, partial(_is_sparse, graph), _through_owners)


def _is_sparse(graph: Graph, node: Node) -> bool:
    if not isinstance(node.op, Accumulate) or node.op.operator != "sum":
        return False
    shape, table = node.operands[0].shape, node.result
    items, entries = math.prod(shape), math.prod(table.shape)
    row = math.prod(shape[dim] for dim in _columns(graph.producers, node.op, node.operands[1:]))
    is_fused = all(isinstance(user.op, Elementwise) for user in graph.users[table])
    if table.dtype != torch.float32 or table in graph.outputs or not is_fused:
        return False
    is_sparse = entries - items >= max(_FEWEST_UNTOUCHED, entries // 4)
    return is_sparse and row >= _SHORTEST_ROW and 0 < items < 2**31


def _columns(producers: Mapping[Value, Node], op: Accumulate, indices: Sequence[Value]) -> set[int]:
    """The items' dimensions that run along a row of the table."""
    return repeated_dims(producers, indices).intersection(op.lookup.dims)


def _through_owners(build: Builder, node: Node, operands: Sequence[Value]) -> list[Value]:
    assert isinstance(node.op, Accumulate)
    (items, *spread), lookup, table = operands, node.op.lookup, node.result.shape
    columns = _columns(build.producers, node.op, spread)
    indices = [without_repeats(build, x, columns) for x in spread]
    rows, shape = Narrowed.of(lookup, table, columns), indices[0].shape

    free = [dim for dim in range(len(shape)) if dim not in rows.dims]
    numbers = build.cast(build.positions(shape, free), torch.int32)
    owners = Term(build, build.accumulate("max", numbers, indices, rows.dims, rows.shape))
    own = build.cast(build.take(owners.value, indices, rows.dims), torch.int64)

    # The owners' numbers take the place of the table's first indexed dimension.
    first, *others = lookup.indexed
    kept = [place for place in range(len(table)) if place not in others]
    count = math.prod(shape[dim] for dim in free)
    sums = build.accumulate(
        "sum",
        items,
        [with_repeats(build, own, columns, items.shape)],
        [lookup.dims[place] for place in kept],
        tuple(count if place == first else table[place] for place in kept),
    )

    place, is_touched = (
        with_repeats(build, x.value, rows.dropped, table)
        for x in (owners.apply("maximum", 0).to(torch.int64), owners >= 0)
    )
    found = build.take(sums, [place], [None if each == first else each for each in kept])
    return [build.elementwise("where", is_touched, found, 0)]
