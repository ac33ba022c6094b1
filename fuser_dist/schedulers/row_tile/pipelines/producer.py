"""The producer warpgroup: a warp to feed each consumer by TMA, and one for the weights."""

from __future__ import annotations

from fuser_dist.kernel.expressions import Expression, equal
from fuser_dist.kernel.hopper import ElectOne, TmaLoad
from fuser_dist.kernel.tensor_map import TensorMap
from fuser_dist.kernel.threads import WarpUniform
from fuser_dist.kernel.tiles.box import BOX, Box
from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.kernel.tiles.ring import Cursor, Ring, Slot
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.row_tile.frame import Frame, Window
from fuser_dist.schedulers.row_tile.plan import closing, opening

_WEIGHT_WARP = 3


class Producer:
    def __init__(self, frame: Frame) -> None:
        self._frame, self._build = frame, frame.build
        plan = frame.plan
        # Each of a consumer's four warps releases a slot.
        self.input_ring = Ring(frame.build, "input", plan.input_slots, 4, copies=plan.consumers)
        self.weight_ring = Ring(frame.build, "weight", plan.weight_slots or 1, 4 * plan.consumers)
        self._maps: dict[Access, Expression] = {}

    def run(self) -> None:
        build = self._build
        warp = build.let("warp", WarpUniform(build.thread // WARP % 4))
        with build.when(ElectOne()):
            with build.when(warp < self._frame.plan.consumers):
                self._feed(warp)
            with build.when(equal(warp, _WEIGHT_WARP)):
                self._load_weights()

    def map_of(self, window: Window) -> Expression:
        """The kernel's parameter that describes the window's tensor to TMA."""
        access, tensor = window.access, window.tensor
        if access not in self._maps:
            size, position = tensor.dtype.itemsize, self._frame.addressing.positions[tensor]
            extents = tuple(side.extent for side in window.sides)
            strides = tuple(access.stride(side.axis) * size for side in window.sides[1:])
            described = TensorMap(position, size, extents, strides)
            self._maps[access] = self._build.encoded(
                f"{tensor.name}_map", described.type, described
            )
        return self._maps[access]

    def _feed(self, consumer: Expression) -> None:
        frame, cursor = self._frame, Cursor(self.input_ring, consumer)
        with frame.turns() as turn:
            corner = frame.corner(turn, consumer)
            for step, _ in (each for sweep in frame.plan.sweeps for each in frame.steps(sweep)):
                for load in frame.arriving(step):
                    for box in range(load.boxes):
                        slot = cursor.fill(BOX)
                        column = frame.column(load.panel)
                        window = frame.window(load.value.view, corner, column, box)
                        self._load(Box(frame.inputs, slot.number), window, slot)

    def _load_weights(self) -> None:
        frame, plan, cursor = self._frame, self._frame.plan, Cursor(self.weight_ring)
        if plan.weight_slots:
            with frame.turns():
                steps = ((sweep, panel) for sweep in plan.sweeps for _, panel in frame.steps(sweep))
                for step in steps:
                    for each in (*opening(*step), *closing(*step)):
                        slot, window = cursor.fill(BOX), frame.weight_window(each.box)
                        self._load(Box(frame.weights, slot.number), window, slot)
        elif plan.weight_boxes:
            slot = cursor.fill(BOX * len(plan.weight_boxes))
            for number, box in enumerate(plan.weight_boxes):
                self._load(Box(frame.weights, number), frame.weight_window(box), slot)

    def _load(self, box: Box, window: Window, slot: Slot) -> None:
        self._build.do(TmaLoad(box.at(), self.map_of(window), slot.full, window.starts))
