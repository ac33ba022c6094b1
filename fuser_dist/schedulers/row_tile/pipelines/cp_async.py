"""Consumers move their own boxes: in by cp.async, and out through their registers.

A consumer's four warps meet before they read what all of them loaded, and again before they refill
those slots or store their results. Weights are the whole block's, which meets for each box.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from fuser_dist.kernel.ampere import CommitCopies, WaitForCopies
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, equal, lift, select
from fuser_dist.kernel.threads import SyncBlock
from fuser_dist.kernel.tiles.box import PIECE_BYTES, Box
from fuser_dist.kernel.tiles.copier import Copier, Region
from fuser_dist.kernel.tiles.layout import WARPGROUP
from fuser_dist.schedulers.row_tile.frame import Corner, Frame, Window
from fuser_dist.schedulers.row_tile.pipelines.pipeline import Pipeline
from fuser_dist.schedulers.row_tile.pipelines.prefetch import Fetch, InputBox, Prefetch, Stop
from fuser_dist.schedulers.row_tile.program import Output


class _Cursor:
    """A place in a ring whose slots are numbered from `first`."""

    def __init__(self, build: KernelBuilder, name: str, slots: int, first: Operand = 0) -> None:
        self._build, self._slots, self._first = build, slots, first
        self._slot = build.variable(name, 0)

    def advance(self) -> Expression:
        """Gives the slot that it leaves."""
        left = self._build.let("slot", self._first + self._slot)
        is_last = equal(self._slot, self._slots - 1)
        self._build.assign(self._slot, select(is_last, 0, self._slot + 1))
        return left


class CpAsyncPipeline(Pipeline):
    def __init__(self, frame: Frame, consumer: Expression) -> None:
        super().__init__(frame, consumer)
        build, plan = frame.build, frame.plan
        self._prefetch = Prefetch(plan, frame.input_loads)
        self._weight_stops = iter(self._prefetch.weights.values())
        self._warpgroup, self._block = Copier(build, WARPGROUP), Copier(build, build.threads)
        first = consumer * plan.input_slots
        self._read_input = _Cursor(build, "input_to_read", plan.input_slots, first)
        self._fill_input = _Cursor(build, "input_to_fill", plan.input_slots, first)
        self._read_weight = _Cursor(build, "weight_to_read", plan.weight_slots)
        self._fill_weight = _Cursor(build, "weight_to_fill", plan.weight_slots)
        self._is_written = False
        """Whether the warps may have written to boxes since they last met."""

    def start(self) -> None:
        """All that is loaded here has arrived before the first turn, so that the waits, which are
        counted for later turns, hold for it too."""
        frame = self._frame
        self._fetch(self._prefetch.first, frame.first_turn, lift(0))
        if not self._plan.weight_slots:
            for number, box in enumerate(self._plan.weight_boxes):
                self._block.load(Box(frame.weights, number), self._region(frame.weight_window(box)))
        self._build.do(CommitCopies())
        self._build.do(WaitForCopies(0))
        self._build.do(SyncBlock())

    def acquire_weight(self) -> Box:
        stop = next(self._weight_stops)
        self._build.do(WaitForCopies(stop.pending))
        self._build.do(SyncBlock())
        self._refill(stop)
        return Box(self._frame.weights, self._read_weight.advance())

    def release_weight(self) -> None:
        """The next box's meeting shows that every warp is done with this one."""

    def acquire_inputs(self, step: int) -> None:
        self.in_use.add(self._frame.outputs)
        if arriving := self._frame.arriving(step):
            self._build.do(WaitForCopies(self._prefetch.inputs[step].pending))
            self._meet()
        for load in arriving:
            slots = [self._read_input.advance() for _ in range(load.boxes)]
            self.inputs[load.value, load.panel] = slots

    def claim(self, stored: Sequence[Output], operands: Sequence[Buffer]) -> None:
        wanted = [*operands, self._frame.outputs] if stored else operands
        if not self.in_use.isdisjoint(wanted):
            self._meet()
        self._is_written = True

    def store_box(self, index: int) -> Box:
        return Box(self._frame.outputs, self.consumer * self._plan.store_boxes + index)

    def release_inputs(self, step: int) -> None:
        if (stop := self._prefetch.inputs[step]).groups:
            self._meet()
            self._is_written = False
            self._refill(stop)

    def publish(self, stored: Sequence[Output], panel: int, corner: Corner) -> None:
        if self._is_written:
            self._meet()
        for index, output in enumerate(stored):
            window = self._frame.window(output.view, corner, self._frame.column(panel))
            self._warpgroup.store(self.store_box(index), self._region(window))

    def flush(self) -> None:
        """Nothing is put off."""

    def finish(self) -> None:
        """Weights have been started for a turn that does not come."""
        self._build.do(WaitForCopies(0))

    def _refill(self, stop: Stop) -> None:
        """In a rolled loop, the first iterations start boxes of later ones, and the last start
        what follows the loop. Each run of iterations that start the like is one branch."""
        frame = self._frame
        own = frame.iteration if len(stop.groups) > 1 else lift(0)
        groups = [_counted_from(number, group) for number, group in enumerate(stop.groups)]
        first = 0
        for group, run in itertools.groupby(groups):
            end = first + len(list(run))
            with self._build.when((own >= first) & (own < end)):
                self._fetch(group, frame.turn, own)
            first = end
        self._build.do(CommitCopies())

    def _fetch(self, fetches: Sequence[Fetch], turn: Expression, iteration: Expression) -> None:
        """Their turns and iterations count from these."""
        build, frame = self._build, self._frame
        for turns, run in itertools.groupby(fetches, key=lambda fetch: fetch.turns):
            ahead = turn + turns * frame.turn_step
            inputs = []
            for fetch in run:
                later = None if fetch.iteration is None else iteration + fetch.iteration
                if isinstance(fetch.box, InputBox):
                    column = frame.column(fetch.box.load.panel, later)
                    inputs.append((fetch.box, column, self._fill_input.advance()))
                else:
                    region = self._region(frame.weight_window(fetch.box, later))
                    self._block.load(Box(frame.weights, self._fill_weight.advance()), region)
            with build.when(ahead < frame.turn_count):
                corner = frame.corner(ahead, self.consumer)
                for box, column, slot in inputs:
                    window = frame.window(box.load.value.view, corner, column, box.number)
                    self._warpgroup.load(Box(frame.inputs, slot), self._region(window))

    def _region(self, window: Window) -> Region:
        build, addressing = self._build, self._frame.addressing
        along, down, *others = window.sides
        exists = functools.reduce(
            Expression.__and__, (side.start < side.end for side in others), lift(True)
        )
        offset = addressing.offset(window.access, {side.axis: side.start for side in window.sides})
        return Region(
            addressing.tensors[window.tensor],
            offset,
            pitch=addressing.stride(window.access, down.axis),
            lines=build.let("lines", select(exists, down.end - down.start, 0)),
            elements=along.end - along.start,
            is_ragged=along.extent * window.tensor.dtype.itemsize % PIECE_BYTES != 0,
        )


def _counted_from(iteration: int, group: Sequence[Fetch]) -> list[Fetch]:
    return [
        fetch if fetch.iteration is None else replace(fetch, iteration=fetch.iteration - iteration)
        for fetch in group
    ]
