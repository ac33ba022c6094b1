"""Matrix products of groups whose sizes are data, as in a mixture of experts."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch

from fuser_dist.errors import FuserError, require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import FillingOp, Op, Origin
from fuser_dist.ir.ops.rules import labelled

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

_RAGGED = {(2, 3): "m", (2, 2): "k", (3, 2): "n"}
"""The dimension that the groups divide, by the operands' numbers of dimensions."""
_LABELS = {"m": ("mk", "gkn", "mn"), "k": ("mk", "kn", "gmn"), "n": ("gmk", "kn", "mn")}
"""Of the two operands and the result. The one that lacks the ragged dimension has the groups."""


@dataclass(frozen=True)
class GroupedProduct(FillingOp):
    """`(left, right, starts, stops) -> result`. Group `g` has `starts[g]:stops[g]` of the ragged
    dimension, and what no group has gives zeros.

    So a rank that holds only some experts gives a partial sum, and any dimension can be tiled.
    """

    ragged: str
    extent: int
    """Of the whole ragged dimension."""
    origin: int = 0
    """Where in it this tile starts."""

    expensive: ClassVar[bool] = True

    @staticmethod
    def of(left: Shape, right: Shape, groups: int) -> tuple[GroupedProduct, Shape]:
        """The op for operands of these shapes, and the shape of its result."""
        ragged = _RAGGED.get((len(left), len(right)))
        if ragged is None:
            raise FuserError("a grouped product takes two matrices, or a matrix and a stack")
        left_labels, right_labels, result_labels = _LABELS[ragged]
        pairs = {("g", groups), *zip(left_labels + right_labels, (*left, *right), strict=True)}
        extents = dict(pairs)
        if len(extents) < len(pairs):
            raise FuserError(f"{list(left)} times {list(right)} is no product of {groups} groups")
        return GroupedProduct(ragged, extents[ragged]), tuple(extents[x] for x in result_labels)

    def check(self, node: Node) -> None:
        left, right, starts, stops = node.operands
        require(left.dtype == right.dtype == node.result.dtype, "the matrices have one dtype")
        require(starts.type == stops.type and stops.ndim == 1, "each group has a start and a stop")
        _, shape = self.of(left.shape, right.shape, stops.shape[0])
        require(node.result.shape == shape, f"the result has the shape {shape}")

    def factors(self, node: Node) -> FactorRule:
        left, right, result = _LABELS[self.ragged]
        return labelled(node, [left, right, "g", "g"], [result])

    def evaluate_into(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> None:
        matrices = [*operands[:2], results[0].zero_()]
        for group, (start, stop) in enumerate(torch.stack(list(operands[2:]), dim=1).tolist()):
            if not 0 <= start <= stop <= self.extent:
                raise FuserError(
                    f"the offsets of a grouped product must ascend from 0 to at most "
                    f"{self.extent}, but a group runs from {start} to {stop}"
                )
            span = slice(max(start - self.origin, 0), max(stop - self.origin, 0))
            part: dict[str, int | slice] = {"g": group, self.ragged: span}
            left, right, result = (
                x[tuple(part.get(label, slice(None)) for label in labels)]
                for x, labels in zip(matrices, _LABELS[self.ragged], strict=True)
            )
            if left.numel() and right.numel():
                result.copy_(left @ right)

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (left, right, starts, stops), (g,) = node.operands, cotangents
        assert g is not None

        def transposed(x: Value) -> Value:
            return build.rearrange(x, [*range(x.ndim - 2), x.ndim - 1, x.ndim - 2])

        return [
            grouped_product(build, g, transposed(right), starts, stops),
            grouped_product(build, transposed(left), g, starts, stops),
            None,
            None,
        ]

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        left, right, _ = _LABELS[self.ragged]
        origins = dict(zip(left + right, operands[0] + operands[1], strict=True))
        return replace(self, origin=self.origin + origins[self.ragged])

    def __str__(self) -> str:
        left, right, result = _LABELS[self.ragged]
        return f"grouped_product[{left},{right}->{result}]"


def grouped_product(
    build: Builder, left: Value, right: Value, starts: Value, stops: Value
) -> Value:
    op, shape = GroupedProduct.of(left.shape, right.shape, stops.shape[0])
    return build.emit(op, [left, right, starts, stops], TensorType(shape, left.dtype))
