"""The batch dimensions of the ops that ATen evaluates, along which they can work on tiles."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape
from fuser_dist.ir.ops.rules import labelled

Labels = Sequence[Hashable | None]
"""None is a dimension that is whole, and unrelated to any other. A tuple is whole too."""


@dataclass(frozen=True)
class Batching:
    operands: Sequence[Labels]
    result: Callable[[int], Labels] | Sequence[Labels]
    """From its number of dimensions, or else each result's own."""

    def of_result(self, index: int, ndim: int) -> Labels:
        return self.result(ndim) if callable(self.result) else self.result[index]


Rule = Callable[[Mapping[str, Any], Sequence[Shape]], Batching]
"""Takes a call's arguments by name, and its operands' shapes."""


def _along(named: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
    """A result may lack the dimension along which the op works."""
    ndim = len(shapes[0])
    labels = [None if dim == named["dim"] % ndim else dim for dim in range(ndim)]
    kept = [label for label in labels if label is not None]
    return Batching([labels], lambda own: labels if own == ndim else kept)


def _within_last(count: int) -> Rule:
    def rule(_: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
        batch = range(len(shapes[0]) - count)
        return Batching([_padded(batch, len(x)) for x in shapes], lambda own: _padded(batch, own))

    return rule


def _of_first(batch: Callable[[int], int]) -> Rule:
    """The first operand has that many batch dimensions. The others, such as weights, are whole."""

    def rule(_: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
        first, *others = map(len, shapes)
        labels = _padded(range(batch(first)), first)
        return Batching([labels, *(_padded((), ndim) for ndim in others)], lambda _: labels)

    return rule


def _flash_attention(named: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
    """The kernel draws its dropout by the position within a tile, so then nothing is tiled."""
    batch = [(dim,) if named["dropout"] else dim for dim in range(len(shapes[0]) - 2)]
    sums = [*batch, ("query",)]
    query, key = [*sums, ("width",)], [*batch, ("key",), ("width",)]
    state: list[Labels] = [[None], []] if named["dropout"] else []
    if "cotangent" in named:
        return Batching([query, query, key, key, query, sums, *state], [query, key, key])
    return Batching([query, key, key], [query, sums, *state])


def _pointwise(_: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
    return Batching(_broadcast(shapes), lambda own: range(-own, 0))


def _distances(_: Mapping[str, Any], shapes: Sequence[Shape]) -> Batching:
    left, right = _broadcast([shape[:-2] for shape in shapes])
    operands = [*left, "left", None], [*right, "right", None]
    return Batching(operands, lambda own: [*range(2 - own, 0), "left", "right"])


def _broadcast(shapes: Sequence[Shape]) -> list[Labels]:
    stretched = {-i for shape in shapes for i, n in enumerate(shape[::-1], start=1) if n != 1}
    return [
        [None if shape[dim] == 1 and dim in stretched else dim for dim in range(-len(shape), 0)]
        for shape in shapes
    ]


def _padded(labels: Labels, ndim: int) -> Labels:
    return [*labels, *[None] * (ndim - len(labels))]


_SPATIAL = """max_pool{0}d_with_indices avg_pool{0}d _adaptive_avg_pool{0}d adaptive_max_pool{0}d
    upsample_nearest{0}d _upsample_nearest_exact{0}d reflection_pad{0}d replication_pad{0}d"""
_NAMES: list[tuple[str, Rule]] = [
    ("cumsum cumprod cummax cummin logcumsumexp sort topk kthvalue mode", _along),
    ("median.dim nanmedian.dim", _along),
    *((_SPATIAL.format(count), _within_last(count)) for count in (1, 2, 3)),
    ("upsample_linear1d", _within_last(1)),
    ("upsample_bilinear2d upsample_bicubic2d", _within_last(2)),
    ("upsample_trilinear3d", _within_last(3)),
    ("convolution", _of_first(lambda _: 1)),
    ("bucketize.Tensor", _of_first(lambda ndim: ndim)),
    ("_cdist_forward _euclidean_dist", _distances),
    ("fuser_dist::flash_attention fuser_dist::flash_attention_backward", _flash_attention),
]
RULES = {name: rule for names, rule in _NAMES for name in names.split()}
"""By `op.overload`, or by `op` for all its overloads. Only ATen's have no namespace."""


def rule_of(overload: Any) -> Rule | None:
    if overload.namespace != "aten":
        return RULES.get(overload.name())
    rule = RULES.get(overload.__name__) or RULES.get(overload.overloadpacket.__name__)
    return rule or (_pointwise if torch.Tag.pointwise in overload.tags else None)


def factors_of(node: Node, operands: Sequence[Labels], results: Sequence[Labels]) -> FactorRule:
    named = [
        [("own", index, dim) if label is None else label for dim, label in enumerate(labels)]
        for index, labels in enumerate([*operands, *results])
    ]
    whole = (label for labels in named for label in labels if isinstance(label, tuple))
    return labelled(node, named[: len(operands)], named[len(operands) :], whole)
