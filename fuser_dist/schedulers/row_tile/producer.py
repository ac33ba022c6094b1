"""The producer warpgroup: a warp to feed each consumer, and one for the weights."""

from __future__ import annotations

from fuser_dist.kernel.expressions import Buffer, Expression, Operand, equal
from fuser_dist.kernel.hopper import ElectOne, TmaLoad, WarpUniform
from fuser_dist.kernel.ring import Cursor, Slot
from fuser_dist.schedulers.row_tile.frame import HALVES_IN_BOX, Copy, Frame
from fuser_dist.schedulers.row_tile.plan import BOX, closing, opening

_WEIGHT_WARP = 3


def produce(frame: Frame) -> None:
    build = frame.build
    warp = build.let("warp", WarpUniform(build.thread // 32 % 4))
    with build.when(ElectOne()):
        with build.when(warp < frame.plan.consumers):
            _feed(frame, warp)
        with build.when(equal(warp, _WEIGHT_WARP)):
            _load_weights(frame)


def _feed(frame: Frame, consumer: Expression) -> None:
    cursor = Cursor(frame.input_ring, consumer)
    with frame.turns() as turn:
        corner = frame.corner(turn, consumer)
        for step, _ in (each for sweep in frame.plan.sweeps for each in frame.steps(sweep)):
            for load in (load for load in frame.input_loads if load.first == step):
                for box in range(load.boxes):
                    slot = cursor.fill(BOX)
                    copy = frame.copy(load.value.view, corner, frame.column(load.panel), box)
                    _load(frame, frame.inputs, slot.number, copy, slot)


def _load_weights(frame: Frame) -> None:
    plan, cursor = frame.plan, Cursor(frame.weight_ring)
    if plan.weight_slots:
        with frame.turns():
            for step in (
                (sweep, panel) for sweep in plan.sweeps for _, panel in frame.steps(sweep)
            ):
                for each in (*opening(*step), *closing(*step)):
                    slot = cursor.fill(BOX)
                    _load(frame, frame.weights, slot.number, frame.weight_copy(each.box), slot)
    elif plan.weight_boxes:
        slot = cursor.fill(BOX * len(plan.weight_boxes))
        for number, box in enumerate(plan.weight_boxes):
            _load(frame, frame.weights, number, frame.weight_copy(box), slot)


def _load(frame: Frame, boxes: Buffer, number: Operand, copy: Copy, slot: Slot) -> None:
    frame.build.do(TmaLoad(boxes.at(number * HALVES_IN_BOX), copy.map, slot.full, copy.coordinates))
