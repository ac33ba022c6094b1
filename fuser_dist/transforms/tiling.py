"""Tiles the values that are quadratic in a problem's size, wherever they are born.

Some dimensions of the inputs are *long*, such as those that count tokens. Length passes along the
ops' factors. A value with two long dimensions, made from values with fewer, has the first of them
split over the mesh, in strips:

    a: [N*, C]    b: [N*, C]    a[:, None] + b[None, :]: [N*/rows/columns, N*, C]

The graph's outputs are tiled if they have two long dimensions, and are whole otherwise. A wrong
guess at what is long can cost time or memory, but changes no value.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Iota, Place, Rearrange, Take
from fuser_dist.transforms.substitution import Counterparts

_WIDE = 1 << 14


@dataclass(frozen=True)
class Tiling:
    least: int
    """The least extent of a long dimension."""
    divides: bool = False
    """Whether products of weights with values of one long dimension are split too, along that."""


class _Kind(IntEnum):
    """Of a dimension. Where several meet in an op, the greatest wins."""

    BROADCAST, SHORT, LONG = range(3)


Kinds = tuple[_Kind, ...]


def tile_long_values(
    graph: Graph, long_dims: Sequence[Sequence[int]], returned: int, tiling: Tiling, axes: int
) -> Graph:
    """`long_dims` are each input's. The mesh has that many `axes`."""
    build = Builder()
    values = Counterparts(graph, build)
    kinds = _all_kinds(graph, long_dims, tiling.least)

    def long_of(x: Value) -> list[int]:
        return _long(kinds[x])

    def is_wide_lookup(x: Value) -> bool:
        """Such as a matrix of weights for each atom, which is as large as a quadratic value."""
        node, dims = graph.producers.get(x), long_of(x)
        is_of_weights = node and isinstance(node.op, Take) and not long_of(node.operands[0])
        return bool(is_of_weights) and len(dims) == 1 and is_wide(x.shape, dims[0])

    def placed(x: Value, dims: Sequence[int]) -> Value:
        return build.emit(Place(placement_of(dims, axes)), [values[x]], x.type, x.name)

    for node in graph.nodes:
        values.repeat(node)
        counts = sorted(len(long_of(x)) for x in node.operands)
        is_divided = tiling.divides and isinstance(node.op, Contract) and counts == [0, 1]
        for x in node.results:
            dims = long_of(x)
            if len(dims) >= 2 and max(counts, default=0) < 2 and not isinstance(node.op, Place):
                values[x] = placed(x, dims)
            elif (is_divided and dims) or is_wide_lookup(x):
                values[x] = placed(x, dims * 2)

    def output(x: Value) -> Value:
        maker = graph.producers.get(x)
        if (maker and isinstance(maker.op, Place)) or is_wide_lookup(x):
            return values[x]
        spread = [d for d, kind in enumerate(kinds[x]) if kind is _Kind.BROADCAST]
        dims = long_of(x)
        dims += [dim for dim in spread if x.shape[dim] >= tiling.least][: max(2 - len(dims), 0)]
        return placed(x, sorted(dims))

    build.source = None
    written = (values[x] for x in graph.outputs[returned:])
    return build.finish([*map(output, graph.outputs[:returned]), *written])


def long_dims_in(
    graph: Graph, long_dims: Sequence[Sequence[int]], tiling: Tiling
) -> list[tuple[int, ...]]:
    """Each output's, from each input's."""
    kinds = _all_kinds(graph, long_dims, tiling.least)
    return [tuple(_long(kinds[x])) for x in graph.outputs]


def is_wide(shape: Sequence[int], dim: int) -> bool:
    """Whether each index along a dimension has very many elements."""
    return math.prod(shape) >= _WIDE * shape[dim]


def placement_of(long_dims: Sequence[int], axes: int) -> tuple[int | None, ...]:
    """The dimension that each axis splits: the rows, but for the first of three, which takes the
    batch. Norms, softmaxes and attention along whole rows then need no messages."""
    if len(long_dims) < 2:
        return (None,) * axes
    rows = long_dims[0]
    return (0 if rows else None, rows, rows) if axes == 3 else (rows,) * axes


def _long(kinds: Kinds) -> list[int]:
    return [dim for dim, kind in enumerate(kinds) if kind is _Kind.LONG]


def _all_kinds(graph: Graph, long_dims: Sequence[Sequence[int]], least: int) -> dict[Value, Kinds]:
    kinds = {
        x: tuple(_Kind.LONG if dim in own else _Kind.SHORT for dim in range(x.ndim))
        for x, own in zip(graph.inputs, long_dims, strict=True)
    }
    for node in graph.nodes:
        kinds.update(zip(node.results, _kinds_of(node, kinds, least), strict=True))
    return kinds


def _kinds_of(node: Node, kinds: dict[Value, Kinds], least: int) -> list[Kinds]:
    if isinstance(node.op, Iota):
        return [(_Kind.LONG if node.result.shape[0] >= least else _Kind.SHORT,)]
    rule, factors = node.op.factors(node), dict[int, _Kind]()
    for x, dimensions in zip(node.operands, rule.operands, strict=True):
        for kind, dimension in zip(kinds[x], dimensions, strict=True):
            # Of a long dimension that is split, such as into windows, the small factors are short.
            extent = min(least, max((rule.extents[factor] for factor in dimension), default=0))
            for factor in dimension:
                own = kind if rule.extents[factor] >= extent else min(kind, _Kind.SHORT)
                factors[factor] = max(own, factors.get(factor, own))

    def kind_of(dimension: Sequence[int], extent: int, has_lost: bool) -> _Kind:
        if known := [factors[factor] for factor in dimension if factor in factors]:
            return max(known)
        if isinstance(node.op, Rearrange):
            return _Kind.BROADCAST
        return _Kind.LONG if has_lost and extent >= least else _Kind.SHORT

    found = []
    for x, dimensions in zip(node.results, rule.results, strict=True):
        # A slice, or an op that we know nothing of, has dimensions of its own for those it takes.
        kept = {factor for dimension in dimensions for factor in dimension}
        has_lost = any(kind is _Kind.LONG and f not in kept for f, kind in factors.items())
        found.append(tuple(map(kind_of, dimensions, x.shape, [has_lost] * x.ndim)))
    return found
