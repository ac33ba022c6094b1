"""Staging by cp.async, for any strides. All threads copy, and the block meets once a tile."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch

from fuser_dist.kernel.ampere import CommitCopies, FreshThread, WaitForCopies
from fuser_dist.kernel.expressions import Expression, Operand, equal, lift, select
from fuser_dist.kernel.threads import SyncBlock
from fuser_dist.kernel.tiles.copier import Region
from fuser_dist.kernel.tiles.sheet import load_sheet
from fuser_dist.schedulers.attention.position import Grid, Position
from fuser_dist.schedulers.attention.staging import Sheets, Staging
from fuser_dist.schedulers.attention.task import Labelled


def copy(grid: Grid, work: Callable[[Staging], None]) -> None:
    sheets = Sheets(grid.build, grid.plan)
    with grid.turns() as position:
        work(_Copied(position, sheets))


class _Copied(Staging):
    def __init__(self, position: Position, sheets: Sheets) -> None:
        super().__init__(position, sheets)
        self._start, self._stop = position.tiles()
        self._load(self._plan.task.staged, stage=0, first=self._start)
        self._meet()

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Expression, Expression]]:
        build, plan = self._build, self._plan
        stage = build.variable("stage", 0)
        with build.loop("tile", self._stop, self._start, plan.length) as tile:
            yield stage, tile
            self._meet()
            build.assign(stage, (stage + 1) % plan.depth)

    def _prefetch(self, stage: Expression, tile: Expression, offset: Expression) -> None:
        """Starting copies holds a warp up for about as long as they take. So the warps take turns,
        and the others multiply meanwhile."""
        build, plan, task = self._build, self._plan, self._plan.task
        steps = plan.length // plan.step
        # The last step's copies would have too little time to arrive.
        turn = self._grid.team % max(steps - 1, min(2, steps))
        with build.when(equal(offset, turn * plan.step) & (tile + plan.length < self._stop)):
            following = build.let("next_stage", (stage + 1) % plan.depth)
            streams = list(filter(task.streams, task.staged))
            self._load(streams, following, build.let("next_tile", tile + plan.length))

    def _meet(self) -> None:
        self._build.do(CommitCopies())
        self._build.do(WaitForCopies(0))
        self._build.do(SyncBlock())

    def _load(self, inputs: Sequence[Labelled], stage: Operand, first: Expression) -> None:
        """The addresses are worked out anew for each tile: the products need the registers."""
        thread = self._build.let("copier", FreshThread() % self._plan.threads)
        for x in inputs:
            self._load_rows(x, thread, stage, first)

    def _load_rows(
        self, x: Labelled, thread: Expression, stage: Operand, first: Expression
    ) -> None:
        """Whatever lies past an end, a missing row too, becomes zeros."""
        build, plan, grid, position = self._build, self._plan, self._grid, self.position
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
            sheet = self._sheets.whole(x, row, stage)
            load_sheet(build, thread, sheet, region, None if is_aligned else stride)
