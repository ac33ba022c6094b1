"""Sums over all rows. Consumers keep theirs in registers, and finally add them in one order."""

from __future__ import annotations

import math

import torch

from fuser_dist.kernel.expressions import Address, Buffer, Expression, convert, equal, select
from fuser_dist.kernel.fragments import SumFragmentRows
from fuser_dist.kernel.grid import LoadCoherent, MeetBlocks
from fuser_dist.kernel.threads import ShuffleXor, Store, SyncThreads
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.layout import COLUMN_SUMS, WARPGROUP, half_of
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.geometry import matrix_access
from fuser_dist.schedulers.row_tile.program import PANEL, ColumnSum, OuterSum, Sum, panels_in
from fuser_dist.schedulers.row_tile.rows import is_within

_LOADS_IN_FLIGHT = 8
_CONSUMERS_BARRIER = 4


def meet_consumers(frame: Frame) -> None:
    frame.build.do(SyncThreads(WARPGROUP * frame.plan.consumers, _CONSUMERS_BARRIER))


class Sums:
    def __init__(self, frame: Frame, lanes: Lanes, consumer: Expression) -> None:
        self._frame, self._build, self._lanes, self._consumer = frame, frame.build, lanes, consumer
        self.totals: dict[tuple[Sum, int], Buffer] = {}
        for sweep, panel in frame.plan.steps():
            for task in sweep.tasks:
                if isinstance(task, Sum):
                    size = _padded(task)[1] // 2 if isinstance(task, OuterSum) else 4
                    registers = self._build.registers(task.view.tensor.name, torch.float32, size)
                    with self._build.loop("i", size, unroll=True) as i:
                        self._build.assign(registers[i], 0.0)
                    self.totals[task, panel] = registers

    def add_rows(
        self, task: ColumnSum, panel: int, fragment: Expression, elements: Address, exists: Buffer
    ) -> None:
        total = self.totals[task, panel][fragment]
        self._build.assign(total, total + SumFragmentRows(elements, exists[0], exists[1]))

    def finish(self) -> None:
        build, frame = self._build, self._frame
        if not self.totals:
            return
        build.comment("Sums over rows: every block's shares, and then their totals")
        shares = {
            task: build.workspace(
                "shares", torch.float32, self._count(task, frame.blocks) * _size(task)
            )
            for task, _ in self.totals
        }
        for (task, panel), registers in self.totals.items():
            self._publish(task, panel, registers, shares[task])
        meet_consumers(frame)
        with build.when(equal(build.thread, 0)):
            build.do(MeetBlocks(build.semaphores("arrived", 1), build.blocks(), build.block()))
        meet_consumers(frame)
        for task, memory in shares.items():
            self._add_up(task, memory)

    def _count(self, task: Sum, blocks: int) -> int:
        return blocks // self._frame.plan.parts * self._per_block(task)

    def _per_block(self, task: Sum) -> int:
        """A warp has a share of a column sum, and a consumer one of an outer sum."""
        return self._frame.plan.consumers * (4 if isinstance(task, ColumnSum) else 1)

    def _publish(self, task: Sum, panel: int, registers: Buffer, memory: Buffer) -> None:
        build, lanes, plan = self._build, self._lanes, self._frame.plan
        share = build.block() // plan.parts * plan.consumers + self._consumer
        column, lane = self._frame.column(panel), lanes.lane
        if isinstance(task, ColumnSum):
            first = (4 * share + lanes.warp) * _size(task) + column + COLUMN_SUMS.column(lane)
            with build.loop("fragment", 4, unroll=True) as fragment:
                total = build.let("total", registers[fragment] + ShuffleXor(registers[fragment], 4))
                with build.when(equal(lane & 4, 0)):
                    build.assign(memory[first + 16 * fragment], total)
            return
        with build.loop("i", _padded(task)[1] // 2, step=2, unroll=True) as i:
            row = column + lanes.row + 8 * half_of(i)
            place = share * _size(task) + row * _padded(task)[1] + lanes.column(i // 8, i % 8)
            build.do(Store(2, memory.at(place), registers.at(i)))

    def _add_up(self, task: Sum, memory: Buffer) -> None:
        """A warp takes a few neighbouring elements, and its lanes take turns at their shares."""
        build, frame, lane = self._build, self._frame, self._lanes.lane
        elements = 1 if isinstance(task, ColumnSum) else 8
        team, warps = 32 // elements, 4 * frame.plan.consumers
        count = build.blocks() // frame.plan.parts * self._per_block(task)
        start = (build.thread // 32 * build.blocks() + build.block()) * elements
        with build.loop("first", _size(task), start, build.blocks() * warps * elements) as first:
            element, total = (
                build.let("element", first + lane % elements),
                build.variable("total", 0.0),
            )
            with build.loop("batch", count, 0, team * _LOADS_IN_FLIGHT) as batch:
                loaded = build.registers("loaded", torch.float32, _LOADS_IN_FLIGHT)
                with build.loop("i", _LOADS_IN_FLIGHT, unroll=True) as i:
                    share = build.let("share", batch + i * team + lane // elements)
                    found = LoadCoherent(memory.at(share * _size(task) + element))
                    build.assign(loaded[i], select(share < count, found, 0.0))
                with build.loop("i", _LOADS_IN_FLIGHT, unroll=True) as i:
                    build.assign(total, total + loaded[i])
            for bit in (1 << n for n in range(5) if 1 << n >= elements):
                build.assign(total, total + ShuffleXor(total, bit))
            self._store(task, element, total, lane < elements)

    def _store(self, task: Sum, element: Expression, total: Expression, is_own: Expression) -> None:
        frame, tensor, dims = self._frame, task.view.tensor, task.view.columns[::-1]
        indices = {}
        for dim, padded in zip(dims, _padded(task)[::-1], strict=True):
            indices[dim] = element % padded
            is_own &= is_within(indices[dim], tensor.shape[dim])
            element //= padded
        offset = frame.addressing.offset(matrix_access(tensor, dims, frame.segment), indices)
        with self._build.when(is_own):
            self._build.assign(frame.tensors[tensor][offset], convert(total, tensor.dtype))


def _padded(task: Sum) -> list[int]:
    """The extents of its shares, in whole panels."""
    return [PANEL * panels_in(task.view.tensor.shape[dim]) for dim in task.view.columns]


def _size(task: Sum) -> int:
    return math.prod(_padded(task))
