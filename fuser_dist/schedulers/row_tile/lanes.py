"""Which elements of a tile a consumer thread holds, and where they are in memory.

A thread has two rows, eight apart. A panel is four fragments of 16 columns; of each, the thread
holds eight elements, in the order in which wgmma both gives its sums and takes its operands.
"""

from __future__ import annotations

import torch

from fuser_dist.kernel.expressions import Address, Buffer, Expression, Operand, lift, select
from fuser_dist.schedulers.row_tile.frame import HALVES_IN_BOX, Corner, Frame
from fuser_dist.schedulers.row_tile.program import PANEL, View


def half_of(i: Expression) -> Expression:
    """Which of a thread's two rows a fragment's element `i` is in."""
    return i // 2 % 2


def is_within(column: Expression, width: int) -> Expression:
    """Whether a column of a vector's panels exists."""
    return column < width if width % PANEL else lift(True)


class Lanes:
    """A thread's place in its warpgroup, and so in any box."""

    def __init__(self, frame: Frame) -> None:
        build = frame.build
        self.lane = lane = build.let("lane", build.thread % 32)
        self.warp = warp = build.let("warp", build.thread // 32 % 4)
        self.row = build.let("own_row", 16 * warp + lane // 4)
        self._column = build.let("own_column", lane % 4 * 2)
        # ldmatrix and stmatrix take the address of one 16-byte piece from each lane. The swizzle
        # moves piece p of line l to p ^ l % 8.
        self._plain = build.let(
            "plain", (16 * warp + lane % 16) * PANEL + (lane // 16 ^ lane % 8) * 8
        )
        self._transposed = build.let(
            "transposed",
            (lane // 16 * 8 + lane % 8) * PANEL + (2 * warp + lane // 8 % 2 ^ lane % 8) * 8,
        )

    def column(self, fragment: Operand, i: Operand) -> Expression:
        """Within the panel."""
        return self._column + 16 * fragment + i % 2 + i // 4 * 8

    def line(self, boxes: Buffer, box: Operand, fragment: Expression, transposed: bool) -> Address:
        within = (
            self._transposed + 16 * PANEL * fragment if transposed else self._plain ^ 16 * fragment
        )
        return boxes.at(box * HALVES_IN_BOX + within)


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
