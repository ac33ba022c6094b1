"""How a consumer thread reads, computes and writes its elements of a tile."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.ir.dtypes import HALVES, widened
from fuser_dist.ir.ops import Iota
from fuser_dist.kernel.elementwise import constant, elementwise
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert
from fuser_dist.kernel.threads import Load, Store, SyncWarp
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.layout import FRAGMENT, half_of
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.geometry import COLUMNS
from fuser_dist.schedulers.row_tile.program import (
    PANEL,
    Generated,
    Input,
    Mapped,
    RowValue,
    View,
    cone,
)
from fuser_dist.schedulers.row_tile.rows import NextTile, Rows, is_within

# The results meet a product of 11 bits or fewer, so the special function unit is exact enough.
_QUICK = ("sigmoid", "exp")


@dataclass(frozen=True)
class Fragment:
    panel_column: Expression
    number: Expression


class Tile:
    """The thread's two rows in one turn."""

    def __init__(self, frame: Frame, lanes: Lanes, fetched: NextTile) -> None:
        self._frame, self._build, self._lanes = frame, frame.build, lanes
        build = frame.build
        corner = {axis: build.let("index", index) for axis, index in fetched.corner.items()}
        self.rows = Rows(frame, lanes, corner)
        self.numbers: dict[RowValue, Buffer] = {}
        for value, registers in fetched.numbers.items():
            self.numbers[value] = build.registers(value.value.name, value.value.dtype, 2)
            with build.loop("half", 2, unroll=True) as half:
                build.assign(self.numbers[value][half], registers[half])

    def prepare(self, roots: Sequence[RowValue]) -> None:
        """Computes the numbers that `roots` need and that are not yet known."""
        for value in cone(roots, self.numbers):
            if not value.width and value not in self.numbers:
                registers = self._build.registers(value.value.name, widened(value.value.dtype), 2)
                with self._build.loop("half", 2, unroll=True) as half:
                    self._build.assign(registers[half], self.compute(value, {}, half, 0))
                self.numbers[value] = registers

    def compute(
        self,
        value: RowValue,
        known: Mapping[RowValue, Expression],
        half: Expression,
        column: Operand,
    ) -> Expression:
        """One element, from those of its operands that are `known` and from the row's numbers."""
        build, type = self._build, widened(value.value.dtype)
        if value in known:
            return known[value]
        if value in self.numbers:
            return convert(self.numbers[value][half], type)
        match value:
            case Mapped(node=node):
                build.comment(node.source)
                operands = [self.compute(each, known, half, column) for each in value.operands]
                return elementwise(build, node, operands, _QUICK if type == torch.float32 else ())
            case Generated(node=node) if isinstance(node.op, Iota):
                position = self.rows.offset(value.view, half, column)
                return build.let("iota", position + build.scalar("start", node.op.start, type))
            case Generated(node=node):
                return constant(build, node)
        assert isinstance(value, Input)
        element = self.rows.element(value.view, half, column)
        return build.let(value.value.name, convert(element, type))

    def read(self, value: Input, slots: Sequence[Expression], fragment: Expression) -> Buffer:
        """From the boxes in the input ring's `slots`."""
        build, frame, lanes = self._build, self._frame, self._lanes
        registers = build.registers(f"{value.value.name}_in", torch.float32, 8)
        dtype, transposed = value.value.dtype, frame.geometry.is_transposed(value.view)
        if dtype in HALVES:
            lanes.read(registers, dtype, Box(frame.inputs, slots[0]), fragment, transposed)
        else:
            lanes.read_floats(registers, frame.float_inputs, slots, fragment, transposed)
        return registers

    def look_up(self, value: Input, at: Fragment) -> Buffer:
        """The thread's four columns of a table, in the order of `FRAGMENT.own_column`."""
        registers = self._build.registers(f"{value.value.name}_in", torch.float32, 4)
        first = at.panel_column + 16 * at.number + self._lanes.lane % 4 * 4
        self._build.do(Load(4, registers, self._frame.tables[value].at(first)))
        return registers

    def clear_missing_rows(self, boxes: Sequence[Box]) -> None:
        """Only a tile at an edge has any. Each of a row's four threads clears a quarter of it."""
        build, lanes = self._build, self._lanes
        build.do(SyncWarp())
        with build.when(~self.rows.exists[1]):
            zeros = build.registers("zeros", torch.uint16, 16)
            with build.loop("i", 16, unroll=True) as i:
                build.assign(zeros[i], 0)
            with build.loop("half", 2, unroll=True) as half, build.when(~self.rows.exists[half]):
                first = (lanes.row + 8 * half) * PANEL + lanes.lane % 4 * 16
                for box in boxes:
                    build.do(Store(16, box.at(first), zeros))

    def store(self, panel: Buffer, view: View, at: Fragment) -> None:
        """Straight to global memory, in pairs if neighbours lie together."""
        build, access = self._build, self._frame.geometry.accesses[view]
        width = 2 if view.width % 2 == 0 and access.is_vector(COLUMNS, 2) else 1
        with build.loop("i", 8, step=width, unroll=True) as i:
            column = at.panel_column + self._lanes.column(at.number, i)
            offset = self.rows.offset(view, half_of(i), column)
            with build.when(self.rows.exists[half_of(i)] & is_within(column, view.width)):
                memory = self._frame.tensors[view.tensor].at(offset)
                build.do(Store(width, memory, panel.at(8 * at.number + i)))

    def store_number(self, value: RowValue, view: View) -> None:
        """A row's four threads all have it."""
        build, memory = self._build, self._frame.tensors[view.tensor]
        self.prepare([value])
        with (
            build.loop("half", 2, unroll=True) as half,
            build.when(self.rows.exists[half] & (self._lanes.lane % 4 < 1)),
        ):
            offset = self.rows.offset(view, half)
            build.assign(memory[offset], convert(self.numbers[value][half], memory.dtype))


def fill_tables(frame: Frame) -> None:
    """In the order in which threads read them, four floats at a time."""
    build = frame.build
    for value, table in frame.tables.items():
        with build.loop("column", value.width, build.thread, build.threads) as column:
            element = frame.tensors[value.value][frame.offset(value.view, {}, column)]
            build.assign(table[FRAGMENT.by_lane(column)], convert(element, torch.float32))
