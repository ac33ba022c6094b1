"""Sums a scatter's rows without atomics where a row of the table gets only one.

An embedding's gradient is summed in float32. For a vocabulary of 8 and the tokens 5, 2, 5:

    owners   [-, -, 1, -, -, 2, -, -]     the last token that has each row
    others   [0, 0, g0]                   the other tokens' gradients, added up at their owners
    table    [0, 0, g[1], 0, 0, g[2] + others[2], 0, 0]

The table is then a lookup, so the kernel that rounds it or adds to it never stores it in float32.
An owner adds nothing to `others`, and a row with one token reads nothing of it: their indices lie
past its end, where a lookup skips them as it does those of another tile.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Accumulate, Elementwise, Take
from fuser_dist.ir.ops.indexing import Lookup
from fuser_dist.ir.term import Term
from fuser_dist.transforms.lookups import Narrowed
from fuser_dist.transforms.repeats import repeated_dims, with_repeats, without_repeats
from fuser_dist.transforms.substitution import substituted

_FEWEST_ENTRIES = 1 << 22
"""So many take as long to fill and to read as the further launches do."""
_MOST_ITEMS = 1.25
"""For each entry. With more, most would still be added by atomics."""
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
    is_sparse = entries >= _FEWEST_ENTRIES and items <= _MOST_ITEMS * entries
    has_rows = row >= _SHORTEST_ROW and not set(range(len(shape))) <= set(node.op.lookup.dims)
    return is_sparse and has_rows and 0 < items < 2**31 - 1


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
    extents = [shape[dim] for dim in free]
    count = math.prod(extents)
    numbers = build.cast(build.positions(shape, free), torch.int32)
    firsts, owners = (
        Term(build, build.accumulate(operator, numbers, indices, rows.dims, rows.shape))
        for operator in ("min", "max")
    )
    own = Term(build, build.take(owners.value, indices, rows.dims))
    slots = own.apply("eq", Term(build, numbers)).where(count, own).to(torch.int64)

    # The owners' numbers take the place of the table's first indexed dimension.
    first, *later = lookup.indexed
    kept = [place for place in range(len(table)) if place not in later]
    others = build.emit(
        Accumulate("sum", Lookup(tuple(lookup.dims[place] for place in kept), (count + 1,), (0,))),
        [items, with_repeats(build, slots.value, columns, items.shape)],
        TensorType(tuple(count if place == first else table[place] for place in kept), items.dtype),
    )

    def for_each_entry(x: Term) -> Value:
        return with_repeats(build, x.value, rows.dropped, table)

    owner = owners.apply("maximum", 0).to(torch.int64)
    dims = [lookup.dims.index(dim) if dim in lookup.dims else None for dim in range(items.ndim)]
    last = build.take(items, list(map(for_each_entry, owner.digits(extents))), dims)
    rest = build.emit(
        Take(Lookup(tuple(None if each == first else each for each in kept), (count + 1,), (0,))),
        [others, for_each_entry((firsts < owners).where(owner, count))],
        node.result.type,
    )
    owned = build.elementwise("where", for_each_entry(owners >= 0), last, 0)
    return [build.elementwise("add", owned, rest)]
