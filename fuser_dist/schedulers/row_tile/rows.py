"""The two rows of a tile that a consumer thread holds, and where they are in global memory."""

from __future__ import annotations

import torch

from fuser_dist.kernel.expressions import Expression, Operand, lift, select
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.schedulers.row_tile.frame import Corner, Frame
from fuser_dist.schedulers.row_tile.program import PANEL, View


def is_within(column: Expression, width: int) -> Expression:
    """Whether a column of a vector's panels exists."""
    return column < width if width % PANEL else lift(True)


class Rows:
    """The thread's two rows of the tile at `corner`."""

    def __init__(self, frame: Frame, lanes: Lanes, corner: Corner) -> None:
        self._frame, self._lanes, self.corner = frame, lanes, corner
        build, along, outermost = frame.build, frame.geometry.along, next(iter(frame.extents))
        self.exists = build.registers("exists", torch.bool, 2)
        with build.loop("half", 2, unroll=True) as half:
            at = self._indices(half)
            exists = (at[along] < frame.extents[along]) & (at[outermost] < frame.extents[outermost])
            build.assign(self.exists[half], exists)

    def offset(self, view: View, half: Expression, column: Operand = 0) -> Expression:
        return self._frame.offset(view, self._indices(half), column)

    def element(self, view: View, half: Expression, column: Operand = 0) -> Expression:
        """An element that does not exist reads the first one."""
        exists = is_within(lift(column), view.width) & (
            self.exists[half] if view.has_rows else True
        )
        offset = select(exists, self.offset(view, half, column), lift(0, torch.int64))
        return self._frame.tensors[view.tensor][offset]

    def _indices(self, half: Expression) -> Corner:
        along = self._frame.geometry.along
        return {**self.corner, along: self.corner[along] + self._lanes.row + 8 * half}


class NextTile:
    """Its corner, and the inputs that are one number a row.

    Those come straight from global memory, so they are loaded while the tile before is finished.
    """

    def __init__(self, frame: Frame, lanes: Lanes, consumer: Expression) -> None:
        self._frame, self._lanes, self._consumer = frame, lanes, consumer
        self.corner = {axis: frame.build.variable("next_index", 0) for axis in frame.extents}
        self.numbers = {
            x: frame.build.registers(f"next_{x.value.name}", x.value.dtype, 2)
            for x in frame.plan.program.inputs
            if not x.width
        }

    def fetch(self, turn: Expression) -> None:
        build = self._frame.build
        rows = Rows(self._frame, self._lanes, self._frame.corner(turn, self._consumer))
        for axis, index in self.corner.items():
            build.assign(index, rows.corner[axis])
        for value, registers in self.numbers.items():
            with build.loop("half", 2, unroll=True) as half:
                build.assign(registers[half], rows.element(value.view, half))
