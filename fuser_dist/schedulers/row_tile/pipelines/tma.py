"""Passes boxes between a consumer's threads and TMA or wgmma.

Each pass takes a proxy fence, and some take a meeting of the four warps. Both stall all of them, so
they are put off and shared wherever that is safe.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence

from fuser_dist.kernel.expressions import Buffer, Expression, equal
from fuser_dist.kernel.hopper import FenceProxy, TmaCommit, TmaStore, TmaWait
from fuser_dist.kernel.threads import SyncWarp
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.layout import WARPGROUP
from fuser_dist.kernel.tiles.ring import Cursor, Slot
from fuser_dist.schedulers.row_tile.frame import Corner, Frame
from fuser_dist.schedulers.row_tile.loads import InputLoad
from fuser_dist.schedulers.row_tile.pipelines.pipeline import Pipeline
from fuser_dist.schedulers.row_tile.pipelines.producer import Producer
from fuser_dist.schedulers.row_tile.program import Output


class TmaPipeline(Pipeline):
    def __init__(
        self, frame: Frame, consumer: Expression, lanes: Lanes, producer: Producer
    ) -> None:
        super().__init__(frame, consumer)
        build, self._producer = frame.build, producer
        self._is_elected = build.let("is_elected", equal(lanes.lane, 0))
        self._is_first = build.let("is_first", equal(build.thread % WARPGROUP, 0))
        self._input_cursor = Cursor(producer.input_ring, consumer)
        self._store_slot = build.variable("store_slot", 0)
        self._weight_cursor = Cursor(producer.weight_ring)
        self._weights: deque[Slot] = deque()
        self._slots: dict[InputLoad, list[Slot]] = {}
        self._spent: list[InputLoad] = []
        """The inputs that have been read, and go back to the ring with the next fence."""

    def start(self) -> None:
        if self._plan.weight_boxes and not self._plan.weight_slots:
            self._weight_cursor.acquire()

    def acquire_weight(self) -> Box:
        self._weights.append(self._weight_cursor.acquire())
        return Box(self._frame.weights, self._weights[-1].number)

    def release_weight(self) -> None:
        with self._build.when(self._is_elected):
            self._weight_cursor.release(self._weights.popleft())

    def acquire_inputs(self, step: int) -> None:
        """Boxes that are spent must leave the producer half of the ring to run ahead in."""
        arriving = self._frame.arriving(step)
        end = max((load.position + load.boxes for load in arriving), default=0)
        if any(end - load.position > self._plan.input_slots // 2 for load in self._spent):
            self._fence()
        for load in arriving:
            self._slots[load] = [self._input_cursor.acquire() for _ in range(load.boxes)]
            self.inputs[load.value, load.panel] = [slot.number for slot in self._slots[load]]

    def release_inputs(self, step: int) -> None:
        self._spent += [load for load in self._frame.input_loads if load.last == step]

    def claim(self, stored: Sequence[Output], operands: Sequence[Buffer]) -> None:
        if stored and self._plan.store_depth == 1:
            self._await_stores()
            self._meet()
        elif not self.in_use.isdisjoint(operands):
            self._meet()

    def store_box(self, index: int) -> Box:
        plan = self._plan
        first = (self.consumer * plan.store_depth + self._store_slot) * plan.store_boxes
        return Box(self._frame.outputs, first + index)

    def publish(self, stored: Sequence[Output], panel: int, corner: Corner) -> None:
        build, frame = self._build, self._frame
        self._fence()
        # With two sets of boxes, this meeting also frees the other for the next panel.
        if stored and self._plan.store_depth == 2:
            self._await_stores()
        self._meet()
        if not stored:
            return
        with build.when(self._is_first):
            for index, output in enumerate(stored):
                window = frame.window(output.view, corner, frame.column(panel))
                map, box = self._producer.map_of(window), self.store_box(index)
                build.do(TmaStore(map, box.at(), window.starts))
            build.do(TmaCommit())
        build.assign(self._store_slot, (self._store_slot + 1) & (self._plan.store_depth - 1))

    def flush(self) -> None:
        if self._spent:
            self._fence()

    def finish(self) -> None:
        self._await_stores()

    def _await_stores(self) -> None:
        with self._build.when(self._is_first):
            self._build.do(TmaWait(0))

    def _fence(self) -> None:
        build = self._build
        build.do(FenceProxy())
        if self._spent:
            build.do(SyncWarp())
            with build.when(self._is_elected):
                for slot in (slot for load in self._spent for slot in self._slots[load]):
                    self._input_cursor.release(slot)
            self._spent.clear()
