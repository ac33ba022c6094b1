"""Which part of the work a block has.

Neighbouring blocks differ first in their owned tile, so those that run together share keys in L2.
Where the biases are large they differ next in their rows, and so share the bias of one head.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuser_dist.ir.ops.attention_scores import KEY, QUERY, SLAB
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.divisor import Divisor
from fuser_dist.kernel.expressions import Expression, Operand, lift, maximum, minimum
from fuser_dist.kernel.threads import WarpUniform
from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.kernel.tiles.strips import Warp
from fuser_dist.kernel.tiles.warpgroup import Warpgroup
from fuser_dist.schedulers.access import Addressing
from fuser_dist.schedulers.attention.plan import Plan
from fuser_dist.schedulers.attention.task import WIDTHS, Labelled
from fuser_dist.schedulers.scheduler import Segment


class Grid:
    """What is the same in all of a block's turns. Only the heads' widths are compiled in."""

    def __init__(self, build: KernelBuilder, plan: Plan, segment: Segment) -> None:
        self.build, self.plan, task = build, plan, plan.task
        self.addressing = Addressing(build, segment)
        self.warp = (Warpgroup if plan.team > 1 else Warp)(build, task.precision, plan.strips)
        self.warp_offset = build.let("warp_offset", build.thread // WARP * plan.warp_positions)
        """Within the block's own positions."""
        self.team = build.let("team", WarpUniform(build.thread // (WARP * plan.team)))
        """Of warps that multiply together."""
        self.team_offset = build.let("team_offset", self.team * plan.team * plan.warp_positions)
        names = {QUERY: "queries", KEY: "keys", SLAB: "slabs", task.row_axis: "rows"}
        self.extents: dict[int, Expression] = {
            axis: lift(n) if axis in WIDTHS else build.scalar(names.get(axis, "extent"), n)
            for axis, n in task.extents.items()
        }
        self._blocks, self._turns = (build.scalar(x, getattr(plan, x)) for x in ("blocks", "turns"))
        self._tiles, self._parts, self._groups = (
            Divisor(build, name, getattr(plan, name)) for name in ("tiles", "parts", "groups")
        )
        self._divisors = {axis: Divisor(build, "extent", task.extents[axis]) for axis in task.batch}
        scores = task.op.scores
        self.scale = build.scalar("scale", scores.scale, torch.float32)
        self.diagonal: Expression | None = None
        if scores.diagonal is not None:
            self.diagonal = build.scalar("diagonal", scores.diagonal)

    @contextmanager
    def turns(self) -> Iterator[Position]:
        """Warpgroups' blocks stay, and each does the work of several."""
        build = self.build
        if self.plan.team == 1:
            yield from self._turns_of(build.block())
            return
        with build.loop("block", self._blocks, build.block(), build.blocks()) as block:
            yield from self._turns_of(block)

    def _turns_of(self, block: Expression) -> Iterator[Position]:
        build, plan, task = self.build, self.plan, self.plan.task
        tiles, parts = self._tiles, self._parts
        outer = [self._divisors[axis] for axis in plan.outer_axes]
        place = len(outer[:1]) if plan.has_heads_first else 0
        tile, *digits = self._digits(block, [tiles, *outer[:place], parts, *outer[place:]])
        part = digits.pop(place)
        if self.diagonal is not None and not task.owns_keys:
            # The last queries see the most keys, so they start first.
            tile = tiles.value - 1 - tile
        indices = dict(zip(plan.outer_axes, digits, strict=True))
        indices[task.owned] = build.let("first_owned", tile * plan.positions)
        if SLAB in self.extents:
            indices[SLAB] = build.let("slab", part % self.extents[SLAB])
        if plan.takes_turns:
            with build.loop("turn", self._turns, part, parts.value) as turn:
                yield self._position(indices, turn)
        else:
            yield self._position(indices, part)

    def _position(self, indices: Mapping[int, Expression], turn: Expression) -> Position:
        build, plan, task = self.build, self.plan, self.plan.task
        if task.row_axis is None:
            return Position(self, indices)
        others = [axis for axis in task.summed if axis != task.row_axis]
        extents = [self._groups, *(self._divisors[axis] for axis in others)]
        group, *rest = self._digits(turn, extents)
        row = {task.row_axis: build.let("first_row", group * plan.rows)}
        return Position(self, {**indices, **row, **dict(zip(others, rest, strict=True))})

    def _digits(self, number: Expression, extents: Sequence[Divisor]) -> list[Expression]:
        """The fastest first."""
        digits = []
        for extent in extents[:-1]:
            number, digit = extent.divide(number)
            digits.append(self.build.let("index", digit))
        return [*digits, number]


@dataclass(frozen=True)
class Position:
    """A block's turn."""

    grid: Grid
    indices: Mapping[int, Expression]
    """Where it starts along each axis but the streamed one and the widths."""

    @property
    def first(self) -> Expression:
        return self.indices[self.grid.plan.task.owned]

    @property
    def warp_first(self) -> Expression:
        return self.first + self.grid.warp_offset

    def tiles(self) -> tuple[Expression, Expression]:
        """Where those start and stop that the block streams."""
        plan = self.grid.plan
        return self.seen(self.first, plan.positions, plan.length)

    def seen(self, first: Expression, count: int, unit: int) -> tuple[Expression, Expression]:
        """The streamed positions that some owned ones meet, from a multiple of `unit` on."""
        build, task, diagonal = self.grid.build, self.grid.plan.task, self.grid.diagonal
        extent = self.grid.extents[task.streamed]
        if diagonal is None:
            return lift(0), extent
        if task.owns_keys:
            return build.let("start", maximum(first - diagonal, 0) // unit * unit), extent
        return lift(0), build.let("stop", minimum(first + count + diagonal, extent))

    def has_row(self, row: Operand) -> Expression:
        """The last group may lack some."""
        plan = self.grid.plan
        if plan.task.row_axis is None or plan.task.rows % plan.rows == 0:
            return lift(True)
        return self.indices[plan.task.row_axis] + row < self.grid.extents[plan.task.row_axis]

    def offset(self, x: Labelled, row: Operand, moves: Mapping[int, Operand]) -> Expression:
        """Of the element that lies so many `moves` from where one of the block's rows starts."""
        addressing, row_axis = self.grid.addressing, self.grid.plan.task.row_axis
        moves = moves if row_axis is None else {**moves, row_axis: row}
        # Apart, so that the compiler finds what rows and tiles have in common.
        start, moved = (
            addressing.offset(x.access, {axis: each.get(axis, 0) for axis in x.access.strides})
            for each in (self.indices, moves)
        )
        return start + moved
