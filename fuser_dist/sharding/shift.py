"""Slices and concatenations along a sharded dimension, which send only what changes its rank.

Ten rows lie on two ranks as 5 and 5, and `x[3:]` lies as 4 and 3. Shifted by -3 the operand's tiles
are the ranges -3:2 and 2:7, so the second rank sends the first two rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch

from fuser_dist.errors import InvalidGraph, require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops import Concat, Slice
from fuser_dist.ir.ops.rules import opaque
from fuser_dist.sharding.boxes import Side, box_sides
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.tiles import sharding_of


@dataclass(frozen=True)
class ShiftedBoxes(Reshard):
    """Index i of the source's `dim` is index `i + offset` of the target's."""

    dim: int
    offset: int

    @cached_property
    def sides(self) -> tuple[Side, ...]:
        sides: list[Side] = []
        pairs = zip(self.source.dimensions, self.target.dimensions, strict=True)
        for dim, pair in enumerate(pairs):
            if dim == self.dim:
                sides.append(Side(dim, *pair, self.offset))
            else:
                sides += box_sides(dim, *pair) or ()
        return tuple(sides)

    @cached_property
    def kind(self) -> Kind:
        return Kind.ALL_TO_ALL if self.group else Kind.STORE


@dataclass(frozen=True)
class Shift(Op):
    """Each operand fills the part of the result that it meets, from its offset along `dim`."""

    dim: int
    offsets: tuple[int, ...]

    @staticmethod
    def of(node: Node) -> Shift:
        """For a slice or a concatenation of whole tensors."""
        if isinstance(node.op, Slice):
            return Shift(node.op.dim, (-node.op.start,))
        assert isinstance(node.op, Concat)
        return Shift(node.op.dim, tuple(start for start, _ in node.op.spans(node)))

    def steps(self, node: Node) -> list[ShiftedBoxes]:
        target = sharding_of(node.result)
        pairs = zip(node.operands, self.offsets, strict=True)
        return [ShiftedBoxes(sharding_of(x), target, self.dim, offset) for x, offset in pairs]

    def check(self, node: Node) -> None:
        for step in self.steps(node):
            others = step.source.with_tiling(self.dim, step.target.dimensions[self.dim])
            require(others == step.target, "the other dimensions are tiled alike")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        raise InvalidGraph(f"{self} has no value on one rank alone")

    def __str__(self) -> str:
        return f"shift[{self.dim} by {', '.join(map(str, self.offsets))}]"
