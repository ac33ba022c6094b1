"""Passes boxes of shared memory between a consumer's threads and TMA or wgmma.

Each pass takes a proxy fence, and some take a meeting of the four warps. Both stall all of them, so
they are put off and shared wherever that is safe.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.kernel.expressions import Buffer, Expression, Operand, equal
from fuser_dist.kernel.hopper import FenceProxy, SyncThreads, TmaCommit, TmaStore, TmaWait
from fuser_dist.kernel.ring import Cursor, Slot
from fuser_dist.kernel.threads import SyncWarp
from fuser_dist.schedulers.row_tile.frame import HALVES_IN_BOX, WARPGROUP, Corner, Frame
from fuser_dist.schedulers.row_tile.loads import InputLoad
from fuser_dist.schedulers.row_tile.program import Input, Output


class Handover:
    def __init__(self, frame: Frame, consumer: Expression, is_elected: Expression) -> None:
        self._frame, self._build, self._plan = frame, frame.build, frame.plan
        self._consumer, self._is_elected = consumer, is_elected
        self._is_first = self._build.let("is_first", equal(self._build.thread % WARPGROUP, 0))
        self._cursor = Cursor(frame.input_ring, consumer)
        self._store_slot = self._build.variable("store_slot", 0)
        self.inputs: dict[tuple[Input, int], list[Slot]] = {}
        """Where each panel of an input has arrived."""
        self.multiplied = {*frame.staged.values(), *frame.passing.values()}
        """The operands that another warp's wgmma may still be reading."""
        self._spent: list[tuple[InputLoad, list[Slot]]] = []
        """The inputs that have been read, and go back to the ring with the next fence."""

    def take_inputs(self, step: int) -> None:
        """Boxes that are spent must leave the producer half of the ring to run ahead in."""
        arriving = [load for load in self._frame.input_loads if load.first == step]
        end = max((load.position + load.boxes for load in arriving), default=0)
        if any(end - load.position > self._plan.input_slots // 2 for load, _ in self._spent):
            self._fence()
        for load in arriving:
            self.inputs[load.value, load.panel] = [self._cursor.take() for _ in range(load.boxes)]

    def spend_inputs(self, step: int) -> None:
        leaving = (load for load in self._frame.input_loads if load.last == step)
        self._spent += [(load, self.inputs[load.value, load.panel]) for load in leaving]

    def return_inputs(self) -> None:
        """For the edges of a loop, across which nothing can be put off."""
        if self._spent:
            self._fence()

    def claim(self, stored: Sequence[Output], operands: Sequence[Buffer]) -> None:
        """Waits until the boxes of these stores and operands may be written."""
        if stored and self._plan.store_depth == 1:
            self._meet(after_stores=True)
        elif not self.multiplied.isdisjoint(operands):
            self._meet(after_stores=False)

    def publish(self, stored: Sequence[Output], panel: int, corner: Corner) -> None:
        """Lets wgmma read all that was written, and starts the stores."""
        build, frame = self._build, self._frame
        self._fence()
        # With two sets of boxes, this meeting also frees the other for the next panel.
        self._meet(after_stores=bool(stored) and self._plan.store_depth == 2)
        if not stored:
            return
        with build.when(self._is_first):
            for index, output in enumerate(stored):
                copy = frame.copy(output.view, corner, frame.column(panel))
                box = frame.outputs.at(self.store_box(index) * HALVES_IN_BOX)
                build.do(TmaStore(copy.map, box, copy.coordinates))
            build.do(TmaCommit())
        build.assign(self._store_slot, (self._store_slot + 1) & (self._plan.store_depth - 1))

    def store_box(self, index: int) -> Operand:
        plan = self._plan
        return (self._consumer * plan.store_depth + self._store_slot) * plan.store_boxes + index

    def await_stores(self) -> None:
        with self._build.when(self._is_first):
            self._build.do(TmaWait(0))

    def _fence(self) -> None:
        build = self._build
        build.do(FenceProxy())
        if self._spent:
            build.do(SyncWarp())
            with build.when(self._is_elected):
                for slot in (slot for _, slots in self._spent for slot in slots):
                    self._cursor.release(slot)
            self._spent.clear()

    def _meet(self, after_stores: bool) -> None:
        """Each warp comes with its products settled."""
        if after_stores:
            self.await_stores()
        self._build.do(SyncThreads(WARPGROUP, 1 + self._consumer))
        self.multiplied.clear()
