"""Deals a scatter's items among copies of a small table, and adds the copies up.

Atomics on one address run one after the other, at about 2 ns each. The gradient of a table of
relative positions or of token types has thousands of items for each entry.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Accumulate
from fuser_dist.transforms.substitution import substituted

CROWD = 4096
"""The items for each entry, on average, from which the wait costs more than another launch."""
_MOST_ENTRIES = 1 << 17
"""In all copies together."""


def spread_crowded_sums(graph: Graph) -> Graph:
    return substituted(graph, _is_crowded, _through_copies)


def _is_crowded(node: Node) -> bool:
    if not isinstance(node.op, Accumulate) or node.op.operator != "sum":
        return False
    items, entries = math.prod(node.operands[0].shape), math.prod(node.result.shape)
    is_small = 0 < 4 * entries <= _MOST_ENTRIES
    return is_small and items >= CROWD * entries and node.result.dtype not in HALVES


def _through_copies(build: Builder, node: Node, operands: Sequence[Value]) -> list[Value]:
    assert isinstance(node.op, Accumulate)
    (items, *indices), dims, table = operands, node.op.lookup.dims, node.result.shape
    # Neighbours along the last of the longest free dimensions go to different copies.
    extent, dim = max((n, dim) for dim, n in enumerate(items.shape) if dim not in dims)
    copies = 1 << (min(extent, _MOST_ENTRIES // math.prod(table), CROWD).bit_length() - 1)
    copy = build.elementwise("bitwise_and", build.iota(items.shape, dim), copies - 1)
    sums = build.accumulate("sum", items, [copy, *indices], [None, *dims], (copies, *table))
    return [build.reduce("sum", sums, [0])]
