"""Staging by TMA. One thread of the last warpgroup feeds the others, which never meet.

A block stays on its multiprocessor and takes many turns, so the next turn's first tiles arrive
during this one's last.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from fuser_dist.kernel.expressions import Expression, Operand, equal, lift
from fuser_dist.kernel.hopper import ElectOne, FenceProxy, SetRegisters, TmaLoad
from fuser_dist.kernel.tensor_map import TensorMap
from fuser_dist.kernel.threads import SyncBlock, SyncWarp, WarpUniform
from fuser_dist.kernel.tiles.layout import WARP, WARPGROUP
from fuser_dist.kernel.tiles.ring import Cursor, Ring, Slot
from fuser_dist.schedulers.attention.position import Grid, Position
from fuser_dist.schedulers.attention.staging import Sheets, Staging
from fuser_dist.schedulers.attention.task import Labelled
from fuser_dist.schedulers.attention.warpgroup_plan import WarpgroupPlan


def feed(grid: Grid, work: Callable[[Staging], None]) -> None:
    build, plan = grid.build, grid.plan
    assert isinstance(plan, WarpgroupPlan)
    sheets = Sheets(build, plan)
    owned = Ring(build, "owned", plan.owned_depth, readers=plan.warps)
    streamed = Ring(build, "streamed", plan.depth, readers=plan.warps)
    with build.when(equal(build.thread, 0)):
        owned.initialise()
        streamed.initialise()
        build.do(FenceProxy())
    build.do(SyncBlock())

    consumer_registers, producer_registers = plan.register_shares
    with build.when(equal(WarpUniform(build.thread // WARPGROUP), plan.consumers)):
        build.do(SetRegisters(producer_registers, False))
        is_first_warp = equal(WarpUniform(build.thread // WARP), plan.warps)
        with build.when(is_first_warp), build.when(ElectOne()):
            _Producer(grid, sheets).run(Cursor(owned), Cursor(streamed))
    with build.otherwise():
        build.do(SetRegisters(consumer_registers, True))
        cursors = Cursor(owned), Cursor(streamed)
        with grid.turns() as position:
            work(_Fed(position, sheets, *cursors))


class _Fed(Staging):
    def __init__(self, position: Position, sheets: Sheets, owned: Cursor, streamed: Cursor) -> None:
        super().__init__(position, sheets)
        self._owned, self._streamed = owned, streamed
        self._owned_slot = owned.acquire()
        self._owned_stage = self._owned_slot.number
        if self._plan.lags:
            self._held = self._build.variable("held", -1)

    def release_previous(self) -> None:
        if self._plan.lags:
            with self._build.when(self._held >= 0):
                self._release(self._streamed, self._streamed.slot(self._held))
            self._build.assign(self._held, -1)

    @contextmanager
    def _tiles(self) -> Iterator[tuple[Expression, Expression]]:
        build, streamed = self._build, self._streamed
        start, stop = self.position.tiles()
        with build.loop("tile", stop, start, self._plan.length) as tile:
            slot = streamed.acquire()
            yield slot.number, tile
            if self._plan.lags:
                self.release_previous()
                build.assign(self._held, slot.number)
            else:
                self._release(streamed, slot)
        self.release_previous()
        self._release(self._owned, self._owned_slot)

    def _release(self, cursor: Cursor, slot: Slot) -> None:
        build = self._build
        build.do(FenceProxy())
        build.do(SyncWarp())
        with build.when(equal(self._grid.warp.lane, 0)):
            cursor.release(slot)


class _Producer:
    """Whatever lies past an end, a missing row too, becomes zeros."""

    def __init__(self, grid: Grid, sheets: Sheets) -> None:
        self._grid, self._build, self._plan, self._sheets = grid, grid.build, grid.plan, sheets
        self._maps = {x: self._map_of(x) for x in grid.plan.task.staged}

    def run(self, owned: Cursor, streamed: Cursor) -> None:
        plan, task = self._plan, self._plan.task
        with self._grid.turns() as position:
            self._load([x for x in task.staged if not task.streams(x)], owned, position, 0)
            start, stop = position.tiles()
            with self._build.loop("tile", stop, start, plan.length) as tile:
                self._load(list(filter(task.streams, task.staged)), streamed, position, tile)

    def _map_of(self, x: Labelled) -> Expression:
        shape, size, extents = self._plan.sheet(x), x.value.dtype.itemsize, self._plan.task.extents
        axes = x.mapped_axes
        described = TensorMap(
            self._grid.addressing.positions[x.value],
            size,
            tuple(1 if axis is None else extents[axis] for axis in axes),
            tuple(16 if axis is None else x.access.stride(axis) * size for axis in axes[1:]),
            shape.line_bytes,
            shape.lines,
        )
        return self._build.encoded(f"{x.value.name}_map", described.type, described)

    def _load(
        self, inputs: Sequence[Labelled], cursor: Cursor, position: Position, first: Operand
    ) -> None:
        build, plan, task = self._build, self._plan, self._plan.task
        slot = cursor.fill(sum(plan.sheet(x).boxed_bytes * plan.copies(x) for x in inputs))
        for x in inputs:
            shape = plan.sheet(x)
            with (
                build.loop("row", plan.copies(x), unroll=True) as row,
                build.loop("element", shape.elements, step=shape.pitch, unroll=True) as element,
            ):
                starts: dict[int, Operand] = {**position.indices, task.streamed: first}
                if task.row_axis is not None:
                    starts[task.row_axis] += row
                along, *others = (
                    lift(0 if axis is None else starts.get(axis, 0)) for axis in x.mapped_axes
                )
                sheet = self._sheets.whole(x, row, slot.number).moved(0, element)
                box, coordinates = sheet.memory.at(sheet.corner), (along + element, *others)
                build.do(TmaLoad(box, self._maps[x], slot.full, coordinates))
