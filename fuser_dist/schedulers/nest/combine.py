"""Merges the states of a reduction across threads and blocks, always in the same order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, equal, select
from fuser_dist.kernel.grid import ArrivesLast, LoadCoherent, MeetBlocks
from fuser_dist.kernel.threads import ShuffleXor, SyncBlock
from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.nest.reducers import Reducer, State
from fuser_dist.schedulers.nest.tilings.tiling import Tiling, power_of_two

_FEW_WARPS = 4


class Accumulator:
    """A thread's state of one reduction, for each of `lanes` results."""

    def __init__(self, reducer: Reducer, lanes: int) -> None:
        self.reducer, self.lanes = reducer, lanes
        self.registers = [
            reducer.build.registers(x.name, reducer.type, lanes) for x in reducer.node.results
        ]
        self.clear()

    def clear(self) -> None:
        with self.each_lane() as lane:
            self._set(lane, self.reducer.empty())

    def take(self, elements: Sequence[Expression]) -> None:
        """Into its only lane."""
        self._set(0, self.reducer.take([each[0] for each in self.registers], elements))

    def take_one_each(self, elements: Buffer) -> None:
        """The lanes have one count, so the compiler finds what follows from it once."""
        build, shared = self.reducer.build, self.reducer.counts
        counts = [build.let("count", each[0]) for each in self.registers[:shared]]
        with self.each_lane() as lane:
            state = [*counts, *(each[lane] for each in self.registers[shared:])]
            self._set(lane, self.reducer.take(state, [elements[lane]]))

    def add(self, lane: Operand, state: State) -> None:
        build = self.reducer.build
        state = [build.let("other", each) for each in state]
        self._set(lane, self.reducer.merge([each[lane] for each in self.registers], state))

    def each_lane(self) -> AbstractContextManager[Expression]:
        return self.reducer.build.loop("i", self.lanes, unroll=True)

    def _set(self, lane: Operand, state: State) -> None:
        build = self.reducer.build
        named = state if len(state) == 1 else [build.let("merged", each) for each in state]
        for registers, value in zip(self.registers, named, strict=True):
            build.assign(registers[lane], value)


class Team:
    """The threads, and the blocks, that share a position among the outer axes.

    A team's threads are neighbours if they reduce along a row, and `stride` apart down a column.
    """

    def __init__(self, build: KernelBuilder, tiling: Tiling, reduces_rows: bool) -> None:
        self._build, self._tiling = build, tiling
        self._size = tiling.inner_threads
        self._stride = 1 if reduces_rows else tiling.outer_threads
        thread = build.thread
        self.member = build.let("member", thread // self._stride % self._size)
        self.number = build.let(
            "team", thread // self._size if reduces_rows else thread % self._stride
        )

    def merge(self, accumulators: Sequence[Accumulator]) -> None:
        """Leaves every member with the team's total."""
        stride, end = self._stride, self._stride * self._size
        for accumulator in accumulators:
            _merge_lanes(accumulator, stride, end)
            if end > max(stride, WARP):
                self._merge_warps(accumulator, max(stride, WARP), end)

    def scan(self, totals: Buffer, lanes: int) -> Buffer:
        """The sums of what the earlier members hold. It leaves the team's in `totals`."""
        build, stride, end = self._build, self._stride, self._stride * self._size
        thread, step = build.thread, max(stride, WARP)
        earlier = build.registers("earlier", totals.dtype, lanes)

        def add(lane: Expression, other: Expression, is_earlier: Expression) -> None:
            other = build.let("other", other)
            build.assign(earlier[lane], select(is_earlier, earlier[lane] + other, earlier[lane]))
            build.assign(totals[lane], totals[lane] + other)

        with build.loop("i", lanes, unroll=True) as lane:
            build.assign(earlier[lane], 0)
            for bits in _lane_bits(stride, end):
                add(lane, ShuffleXor(totals[lane], bits), (thread & bits) > 0)
        if end > step:
            threads = self._tiling.threads
            shared = build.shared("partials", totals.dtype, lanes * threads, at=16)
            with build.loop("i", lanes, unroll=True) as lane:
                build.assign(shared[lane * threads + thread], totals[lane])
                build.assign(totals[lane], 0)
            build.do(SyncBlock())
            first = build.let("first", thread // end * end + thread % step)
            with (
                build.loop("warp", end // step, unroll=True) as warp,
                build.loop("i", lanes, unroll=True) as lane,
            ):
                other = first + warp * step
                add(lane, shared[lane * threads + other], other < thread)
            build.do(SyncBlock())
        return earlier

    def _merge_warps(self, accumulator: Accumulator, step: int, end: int) -> None:
        build, threads = self._build, self._tiling.threads
        size = accumulator.lanes * threads
        # Only a kernel with no tile gets here, so all reductions can use the same memory,
        # after the flag of `across_blocks`.
        bytes_each = size * accumulator.reducer.type.itemsize
        shared = [
            build.shared("partials", each.dtype, size, at=16 + number * bytes_each)
            for number, each in enumerate(accumulator.registers)
        ]
        with accumulator.each_lane() as lane:
            for memory, registers in zip(shared, accumulator.registers, strict=True):
                build.assign(memory[lane * threads + build.thread], registers[lane])
        build.do(SyncBlock())
        accumulator.clear()
        first = build.let("first", build.thread // end * end + build.thread % step)
        warps = end // step

        def add(warp: Expression) -> None:
            with accumulator.each_lane() as lane:
                at = lane * threads + first + warp * step
                accumulator.add(lane, [each[at] for each in shared])

        sharing = min(step // self._stride, power_of_two(warps))
        if warps > _FEW_WARPS and sharing > 1:
            build.comment("The members in a warp divide the warps' states among them.")
            with build.loop("round", warps, step=sharing, unroll=True) as round:
                warp = build.let("warp", round + self.member % sharing)
                with build.when((warp < warps) | (warps % sharing == 0)):
                    add(warp)
            _merge_lanes(accumulator, self._stride, self._stride * sharing)
        else:
            with build.loop("warp", warps, unroll=True) as warp:
                add(warp)
        build.do(SyncBlock())

    @contextmanager
    def across_blocks(
        self,
        accumulators: Sequence[Accumulator],
        group: Expression,
        split: Expression,
        splits: Expression,
        groups: int,
    ) -> Iterator[None]:
        """Within it the totals are those of all `splits` blocks of this `group`. If the launch is
        not cooperative, only the last of those blocks to finish gets in."""
        build, tiling = self._build, self._tiling
        teams = tiling.outer_threads
        partials: list[list[Buffer]] = []

        def slot(accumulator: Accumulator, block: Expression, lane: Expression) -> Expression:
            return ((group * splits + block) * accumulator.lanes + lane) * teams + self.number

        for accumulator in accumulators:
            size = groups * tiling.splits * accumulator.lanes * teams
            partials.append(
                [build.workspace("partials", x.dtype, size) for x in accumulator.registers]
            )
            with build.when(equal(self.member, 0)), accumulator.each_lane() as lane:
                for memory, registers in zip(partials[-1], accumulator.registers, strict=True):
                    build.assign(memory[slot(accumulator, split, lane)], registers[lane])
        semaphore = build.semaphores("arrived", groups).at(group)
        proceeds = build.shared("proceeds", torch.bool, 1, at=0)
        build.do(SyncBlock())
        with build.when(equal(build.thread, 0)):
            if tiling.is_cooperative:
                build.do(MeetBlocks(semaphore, splits, split))
            build.assign(proceeds[0], tiling.is_cooperative or ArrivesLast(semaphore, splits))
        build.do(SyncBlock())
        with build.when(proceeds[0]):
            for accumulator, memories in zip(accumulators, partials, strict=True):
                accumulator.clear()
                with (
                    build.loop("block", splits, self.member, self._size) as block,
                    accumulator.each_lane() as lane,
                ):
                    at = slot(accumulator, block, lane)
                    accumulator.add(lane, [LoadCoherent(each.at(at)) for each in memories])
            self.merge(accumulators)
            yield


def _merge_lanes(accumulator: Accumulator, stride: int, end: int) -> None:
    for bits in _lane_bits(stride, end):
        with accumulator.each_lane() as lane:
            accumulator.add(lane, [ShuffleXor(each[lane], bits) for each in accumulator.registers])


def _lane_bits(stride: int, end: int) -> list[int]:
    """In which the lanes of a warp differ that are `stride` apart, and less than `end`."""
    return [1 << n for n in range(5) if stride <= 1 << n < end]
