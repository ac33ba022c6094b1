"""An assignment gives some factors of a node a tiling, which makes the node local on every rank."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from fuser_dist.ir.dtypes import partial_dtype
from fuser_dist.ir.factors import Dimension, FactorRule
from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Concat, Contract, Slice
from fuser_dist.ir.ops.rules import labelled
from fuser_dist.sharding.sharding import (
    Axis,
    Piece,
    Sharding,
    Tiling,
    axes_of,
    can_combine,
    is_one_range,
    join,
    size_of,
    split,
)

Offer = tuple[int, Tiling]
"""A factor, and the tiling that an operand or result has along it."""


@dataclass(frozen=True)
class Site:
    """A node with its factor rule."""

    node: Node

    @cached_property
    def rule(self) -> FactorRule:
        node = self.node
        if self.shifted is None:
            return node.op.factors(node)
        dims = range(node.result.ndim)
        return labelled(node, [dims] * len(node.operands), [dims])

    @cached_property
    def shifted(self) -> int | None:
        """The dimension along which a range is cut out or joined, which is also its factor.

        It has an extent of its own in each value, and the same axes split them all.
        """
        op, values = self.node.op, self.node.operands + self.node.results
        if isinstance(op, Concat) or (isinstance(op, Slice) and op.step == 1):
            return None if any(0 in x.shape for x in values) else op.dim
        return None

    @cached_property
    def operands(self) -> list[tuple[Value, Sequence[Dimension]]]:
        return list(zip(self.node.operands, self.rule.operands, strict=True))

    @cached_property
    def results(self) -> list[tuple[Value, Sequence[Dimension]]]:
        return list(zip(self.node.results, self.rule.results, strict=True))

    @cached_property
    def reduced(self) -> frozenset[int]:
        return frozenset().union(*map(self.rule.reduced, range(len(self.node.results))))

    def offers(self, sharding: Sharding, dimensions: Sequence[Dimension]) -> list[Offer]:
        """The tilings of `sharding` that this node could work on as they are, or nearly."""
        sees_positions = self.node.op.sees_positions
        offers = []
        for tiling, factors in zip(sharding.dimensions, dimensions, strict=True):
            if not axes_of(tiling) or not factors or (sees_positions and not is_one_range(tiling)):
                continue
            extents = [self.rule.extents[factor] for factor in factors]
            if factors != (self.shifted,):
                parts = split(tiling, extents) or _nearest(tiling, extents)
            elif len(tiling) == 1 and not sharding.loop:
                parts = [(Piece(extents[0], tiling[0].axes),)]
            else:
                continue
            for factor, part in zip(factors, parts, strict=False):
                if axes_of(part) and factor not in self.rule.whole:
                    offers.append((factor, part))
        return offers


def _nearest(tiling: Tiling, extents: Sequence[int]) -> list[Tiling]:
    """Tiles that end within a run of the inner factors give way to ones of whole runs.

    100 atoms on two ranks, in windows of 4, become 13 and 12 windows: two atoms move.
    """
    axes = axes_of(tiling)
    if len(tiling) > 1 or extents[0] < size_of(axes) or any(axis.is_loop for axis in axes):
        return []
    return [(Piece(extents[0], axes),)]


@dataclass(frozen=True)
class Assignment:
    site: Site
    tilings: Mapping[int, Tiling] = field(default_factory=dict)

    @staticmethod
    def first_come(site: Site, offers: Iterable[Offer]) -> Assignment:
        """Takes each offer whose factor and axes are still free."""
        tilings: dict[int, Tiling] = {}
        used: set[Axis] = set()
        for factor, tiling in offers:
            if factor not in tilings and can_combine(used, axes_of(tiling)):
                tilings[factor] = tiling
                used.update(axes_of(tiling))
        return Assignment(site, tilings)

    @staticmethod
    def following(site: Site, value: Value, sharding: Sharding) -> Assignment | None:
        """The one in which an operand or result has this sharding, if the node can work so."""
        dimensions = next(dims for x, dims in site.operands + site.results if x is value)
        assignment = Assignment.first_come(site, site.offers(sharding, dimensions))
        return assignment if assignment.sharding(value, dimensions) == sharding else None

    @cached_property
    def axes(self) -> frozenset[Axis]:
        return frozenset(axis for tiling in self.tilings.values() for axis in axes_of(tiling))

    @cached_property
    def layouts(self) -> list[tuple[Value, Sharding]]:
        """Of the operands, and then of the results."""
        layouts = [(x, self.sharding(x, dimensions)) for x, dimensions in self.site.operands]
        for index, (x, dimensions) in enumerate(self.site.results):
            reduced = self.site.rule.reduced(index)
            partial = [a for f, t in self.tilings.items() if f in reduced for a in axes_of(t)]
            sharding = self.sharding(x, dimensions)
            layouts.append((x, sharding.with_partial(partial, self.site.rule.operator)))
        return layouts

    def operand(self, index: int) -> Sharding:
        return self.layouts[index][1]

    def result(self, index: int = 0) -> Sharding:
        return self.layouts[len(self.site.operands) + index][1]

    def result_dtype(self, index: int = 0) -> torch.dtype:
        """That of the result, but for the partial sums of a product."""
        node = self.site.node
        if isinstance(node.op, Contract) and self.result().partial:
            return partial_dtype(node.operands[0].dtype)
        return node.results[index].dtype

    def sharding(self, value: Value, dimensions: Sequence[Dimension]) -> Sharding:
        def tiling(extent: int, factors: Dimension) -> Tiling:
            if not any(factor in self.tilings for factor in factors):
                return (Piece(extent),)
            if factors == (self.site.shifted,):
                return (Piece(extent, axes_of(self.tilings[factors[0]])),)
            extents = self.site.rule.extents
            return join(p for f in factors for p in self.tilings.get(f, (Piece(extents[f]),)))

        return Sharding(tuple(map(tiling, value.shape, dimensions)))


Assignments = Mapping[Node, Assignment]
