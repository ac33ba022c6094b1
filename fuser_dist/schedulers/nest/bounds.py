"""The least and the greatest value of each integer, as far as a segment shows them.

    %i = iota                 0 to 111
    %j = abs(%i - 1)          0 to 110
    %y = take(%x, %j)

Positions are int64 in torch, which a GPU emulates. These fit in 32 bits, and the lookup needs no
check of its index.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import product, starmap
from typing import NamedTuple

import torch

from fuser_dist.ir.behind import elementwise_name
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Concat, Elementwise, Full, Iota, Rearrange, Reshape, Slice
from fuser_dist.ir.ops.elementwise import COMPARISONS
from fuser_dist.kernel.types import is_integer


class Bounds(NamedTuple):
    least: int
    greatest: int

    @staticmethod
    def around(numbers: Iterable[int]) -> Bounds:
        ordered = sorted(numbers)
        return Bounds(ordered[0], ordered[-1])

    @staticmethod
    def of(dtype: torch.dtype) -> Bounds:
        if dtype == torch.bool:
            return Bounds(0, 1)
        return Bounds(torch.iinfo(dtype).min, torch.iinfo(dtype).max)

    def is_within(self, other: Bounds) -> bool:
        return other.least <= self.least and self.greatest <= other.greatest


_MONOTONIC: dict[str, Callable[..., int]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg")},
    **{name: getattr(operator, name) for name in ("lt", "le", "gt", "ge")},
    **dict.fromkeys(("maximum", "clamp_min"), max),
    **dict.fromkeys(("minimum", "clamp_max"), min),
}
"""In each operand, so their extremes are at the operands' own."""
_DIVISIONS = ("floor_divide", "remainder")
_ANY_WIDTH = {*_MONOTONIC, *_DIVISIONS, *COMPARISONS, "abs", "where", "cast"}


def bounds_in(graph: Graph) -> dict[Value, Bounds]:
    found = {x: Bounds.of(x.dtype) for x in graph.values if _is_whole(x.dtype)}
    for node in graph.nodes:
        if found.keys() >= {*node.operands, *node.results}:
            own = _bounds_of(node, [found[x] for x in node.operands])
            if own and own.is_within(found[node.result]):
                found[node.result] = own
    return found


def narrowed_nodes(graph: Graph, bounds: Mapping[Value, Bounds]) -> dict[Node, Node]:
    """For each node whose int64 values all fit in int32, the same node with that type."""

    def narrowed(values: Iterable[Value]) -> tuple[Value, ...]:
        return tuple(
            Value(x.name, TensorType(x.shape, torch.int32)) if x.dtype == torch.int64 else x
            for x in values
        )

    found = {}
    for node in graph.nodes:
        wide = [x for x in node.operands + node.results if x.dtype == torch.int64]
        is_able = isinstance(node.op, Iota) or elementwise_name(node) in _ANY_WIDTH
        if wide and is_able and all(bounds[x].is_within(Bounds.of(torch.int32)) for x in wide):
            found[node] = replace(
                node, operands=narrowed(node.operands), results=narrowed(node.results)
            )
    return found


def _bounds_of(node: Node, operands: list[Bounds]) -> Bounds | None:
    match node.op, operands:
        case Iota(start), _:
            return Bounds(start, start + node.result.shape[0] - 1)
        case Full(int(value)), _:
            return Bounds(value, value)
        case Rearrange() | Reshape() | Slice() | Concat(), _:
            return Bounds.around(end for each in operands for end in each)
        case Elementwise("cast"), [x]:
            return x
        case Elementwise(name), _ if name in _MONOTONIC:
            return Bounds.around(starmap(_MONOTONIC[name], product(*operands)))
        case Elementwise("abs"), [x]:
            return Bounds(max(x.least, -x.greatest, 0), max(map(abs, x)))
        case Elementwise("where"), [condition, if_true, if_false]:
            return Bounds.around(end for x in condition for end in (if_true if x else if_false))
        case Elementwise("floor_divide"), [x, divisor] if divisor.least > 0:
            return Bounds.around(starmap(operator.floordiv, product(x, divisor)))
        case Elementwise("remainder"), [_, divisor] if divisor.least > 0:
            return Bounds(0, divisor.greatest - 1)
    return None


def _is_whole(dtype: torch.dtype) -> bool:
    return dtype == torch.bool or is_integer(dtype)
