"""The inputs' sheets in shared memory, and the pipeline that fills them.

What a block owns is loaded once. What streams has two stages: while the warps work on one, the
next tile arrives in the other, and the block meets once a tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuser_dist.kernel.ampere import CommitCopies, FreshThread, WaitForCopies
from fuser_dist.kernel.expressions import Expression, Operand, lift, maximum, minimum, select
from fuser_dist.kernel.hopper import FenceProxy
from fuser_dist.kernel.threads import SyncBlock
from fuser_dist.kernel.tiles.copier import Region
from fuser_dist.kernel.tiles.sheet import Sheet, load_sheet
from fuser_dist.schedulers.attention.plan import STAGES
from fuser_dist.schedulers.attention.position import Position
from fuser_dist.schedulers.attention.task import Labelled


@dataclass(frozen=True)
class Step:
    stage: Expression
    offset: Expression
    """Within the tile."""
    first: Expression
    """Within the streamed sequence."""


class Staging:
    """Making one loads what the block owns and the first tile, and waits for them."""

    def __init__(self, position: Position) -> None:
        self._position, self._grid = position, position.grid
        self._build, self._plan = build, plan = self._grid.build, self._grid.plan
        # Swizzled sheets come first, where they are aligned as wgmma needs.
        self._memory = {
            x: build.shared(
                f"staged_{x.value.name}",
                x.value.dtype,
                plan.sheet(x).size * plan.copies(x) * plan.stages(x),
            )
            for x in sorted(plan.task.staged, key=lambda x: not plan.sheet(x).is_swizzled)
        }
        self._start, self._stop = self._seen(position.first, plan.positions, plan.length)
        self._load(plan.task.staged, stage=0, first=self._start)
        build.do(CommitCopies())
        self._meet()

    def sheet(self, x: Labelled, row: Operand, step: Step | None = None) -> Sheet:
        """From the warp's first position on, and from the step's."""
        task = self._plan.task
        moves = {task.owned: self._grid.warp_offset, task.streamed: step.offset if step else 0}
        lines, elements = (0 if axis is None else moves.get(axis, 0) for axis in x.sheet_axes)
        return self._whole(x, row, step.stage if step else 0).moved(lines, elements)

    @contextmanager
    def steps(self) -> Iterator[Step]:
        """A team of warps skips those in which it sees nothing, so they hold no barrier."""
        build, plan, task = self._build, self._plan, self._plan.task
        first = self._position.first + self._grid.team_offset
        start, stop = self._seen(first, task.team * plan.warp_positions, plan.step)
        stop = build.let("team_stop", select(first < self._grid.extents[task.owned], stop, 0))
        stage = build.variable("stage", 0)
        with build.loop("tile", self._stop, self._start, plan.length) as tile:
            following = build.let("next_stage", (stage + 1) % STAGES)
            with build.when(tile + plan.length < self._stop):
                streams = [x for x in task.staged if plan.stages(x) > 1]
                self._load(streams, following, build.let("next_tile", tile + plan.length))
            build.do(CommitCopies())
            end = build.let("end", minimum(stop - tile, plan.length))
            with build.loop("offset", end, maximum(start - tile, 0), plan.step) as offset:
                yield Step(stage, offset, build.let("first_streamed", tile + offset))
            self._meet()
            build.assign(stage, following)

    def _seen(self, first: Expression, count: int, unit: int) -> tuple[Expression, Expression]:
        """The streamed positions that some owned ones meet, from a multiple of `unit` on."""
        build, task, diagonal = self._build, self._plan.task, self._grid.diagonal
        extent = self._grid.extents[task.streamed]
        if diagonal is None:
            return lift(0), extent
        if task.owns_keys:
            return build.let("start", maximum(first - diagonal, 0) // unit * unit), extent
        return lift(0), build.let("stop", minimum(first + count + diagonal, extent))

    def _meet(self) -> None:
        self._build.do(WaitForCopies(0))
        if self._plan.task.uses_wgmma:
            self._build.do(FenceProxy())
        self._build.do(SyncBlock())

    def _whole(self, x: Labelled, row: Operand, stage: Operand) -> Sheet:
        plan, shape = self._plan, self._plan.sheet(x)
        number: Operand = row if plan.copies(x) > 1 else 0
        if plan.stages(x) > 1:
            number += stage * plan.copies(x)
        return Sheet(self._memory[x], shape, number * shape.size)

    def _load(self, inputs: Sequence[Labelled], stage: Operand, first: Expression) -> None:
        """The addresses are worked out anew for each tile: the products need the registers."""
        thread = self._build.let("copier", FreshThread() % self._plan.threads)
        for x in inputs:
            self._load_rows(x, thread, stage, first)

    def _load_rows(
        self, x: Labelled, thread: Expression, stage: Operand, first: Expression
    ) -> None:
        """Whatever lies past an end, a missing row too, becomes zeros."""
        build, plan, grid, position = self._build, self._plan, self._grid, self._position
        task, piece = plan.task, plan.sheet(x).piece
        starts = {task.owned: position.first, task.streamed: first}
        lines, elements = (
            lift(1) if axis is None else grid.extents[axis] - starts.get(axis, 0)
            for axis in x.sheet_axes
        )
        pitch, stride = (
            lift(0, torch.int64) if axis is None else grid.addressing.stride(x.access, axis)
            for axis in x.sheet_axes
        )
        along = x.sheet_axes[1]
        is_ragged = along is None or task.extents[along] % piece != 0
        build.comment(f"Load {x.value.name}.")
        with build.loop("row", plan.copies(x), unroll=True) as row:
            offset = position.offset(x, row, {task.streamed: first})
            present = select(position.has_row(row), lines, 0) if plan.copies(x) > 1 else lines
            memory = grid.addressing.tensors[x.value]
            region = Region(memory, offset, pitch, present, elements, is_ragged)
            is_aligned = x.access.is_vector(along, piece)
            sheet = self._whole(x, row, stage)
            load_sheet(build, thread, sheet, region, None if is_aligned else stride)
