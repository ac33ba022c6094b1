"""A warp's matrices in registers, and their products with sheets by mma.sync.

A strip is 16 rows, as fragments side by side. A warp with two strips uses each fragment of a right
operand twice, which halves what it reads from shared memory.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.ampere import MmaSync, RoundToTf32
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Element, Expression, Formula, Operand
from fuser_dist.kernel.fragments import (
    AddFragment,
    LoadFragment,
    LoadMatrices,
    PackFragment,
    UnpackFragment,
)
from fuser_dist.kernel.threads import Load
from fuser_dist.kernel.tiles.layout import FRAGMENT, MATRICES_ACROSS, MATRICES_DOWN, WARP, Layout
from fuser_dist.kernel.tiles.sheet import Sheet
from fuser_dist.kernel.tiles.warp_mma import multiply_fragment

SIDE = 16
"""Of a fragment."""
_ONES = {torch.bfloat16: 0x3F80_3F80, torch.float16: 0x3C00_3C00, torch.float32: 0x3F80_0000}


@dataclass(frozen=True)
class Strips:
    """One of an array of matrices: of floats, or of words that are packed as a left operand."""

    registers: Buffer
    down: int
    across: int
    size: int
    """The registers of a fragment."""
    number: Operand = 0

    def __getitem__(self, number: Operand) -> Strips:
        return replace(self, number=number)

    def at(self, strip: Operand, fragment: Operand, register: Operand = 0) -> Address:
        place = (self.number * self.down + strip) * self.across + fragment
        return self.registers.at(place * self.size + register)

    def element(self, strip: Operand, fragment: Operand, register: Operand) -> Element:
        return self.registers[self.at(strip, fragment, register).index]


@dataclass(frozen=True)
class Precision:
    """How operands reach the tensor cores."""

    dtype: torch.dtype
    is_split: bool = False
    """Whether a float is two TF32 numbers: itself rounded, and what that left out. Three of the
    four products of such parts keep about all of a float's digits."""

    @property
    def words(self) -> int:
        """A thread's, for a fragment."""
        return 2 * self.dtype.itemsize * (2 if self.is_split else 1)


class Warp:
    """Works on matrices of so many `strips`. It reads a sheet from its first line and element."""

    def __init__(self, build: KernelBuilder, precision: Precision, strips: int) -> None:
        self._build, self._precision, self.strips = build, precision, strips
        self.lane = build.let("lane", build.thread % WARP)
        self._row = build.let("own_row", FRAGMENT.row(self.lane))
        self._column = build.let("own_column", FRAGMENT.column(self.lane))

    def row(self, strip: Operand, register: Operand) -> Expression:
        return self._row + SIDE * strip + FRAGMENT.row(register=register)

    def column(self, fragment: Operand, register: Operand) -> Expression:
        return self._column + SIDE * fragment + FRAGMENT.column(register=register)

    def matrix(
        self, name: str, across: int, count: int = 1, dtype: torch.dtype = torch.float32
    ) -> Strips:
        return self._allocate(name, dtype, across, FRAGMENT.registers, count)

    def zeros(self, name: str, across: int, count: int = 1) -> Strips:
        matrix = self.matrix(name, across, count)
        fill(self._build, matrix.registers, 0.0)
        return matrix

    def operand(self, name: str, across: int, count: int = 1) -> Strips:
        return self._allocate(name, torch.uint32, across, self._precision.words, count)

    @contextmanager
    def fragments(self, across: int) -> Iterator[tuple[Expression, Expression]]:
        """Each strip, and each fragment of it."""
        with (
            self._build.loop("strip", self.strips, unroll=True) as strip,
            self._build.loop("fragment", across, unroll=True) as fragment,
        ):
            yield strip, fragment

    @contextmanager
    def elements(self, across: int) -> Iterator[tuple[Expression, Expression, Expression]]:
        """Each register of those, too."""
        with (
            self.fragments(across) as (strip, fragment),
            self._build.loop("i", FRAGMENT.registers, unroll=True) as i,
        ):
            yield strip, fragment, i

    @contextmanager
    def line(self, matrix: Strips, own: Expression) -> Iterator[Element]:
        """Each of a thread's elements in one of its `own` rows, of which a strip has two."""
        with (
            self._build.loop("fragment", matrix.across, unroll=True) as fragment,
            self._build.loop("i", 4, unroll=True) as i,
        ):
            yield matrix.element(own // 2, fragment, i // 2 * 4 + own % 2 * 2 + i % 2)

    def read(self, into: Strips, sheet: Sheet, transposed: bool) -> None:
        """Widens half types. In a transposed sheet, a line is one of the matrix's columns."""
        with self.fragments(into.across) as (strip, fragment):
            part = _square(sheet, strip, fragment, transposed)
            self._read_fragment(into.at(strip, fragment), part, transposed)

    def read_pairs(self, into: Strips, sheet: Sheet, transposed: bool) -> None:
        """A half type as it is, packed like an operand."""
        with self.fragments(into.across) as (strip, fragment):
            part = _square(sheet, strip, fragment, transposed)
            line = self._pointing(part, MATRICES_ACROSS if transposed else MATRICES_DOWN)
            self._build.do(LoadMatrices(transposed, into.at(strip, fragment), line))

    def add_pairs(self, into: Strips, more: Strips) -> None:
        with self.fragments(into.across) as place:
            self._build.do(AddFragment(self._precision.dtype, into.at(*place), more.at(*place)))

    def unpack(self, into: Strips, pairs: Strips) -> None:
        with self.fragments(into.across) as place:
            self._build.do(UnpackFragment(self._precision.dtype, into.at(*place), pairs.at(*place)))

    def read_operand(self, into: Strips, sheet: Sheet) -> None:
        with self.fragments(into.across) as (strip, fragment):
            words, part = into.at(strip, fragment), _square(sheet, strip, fragment, False)
            if self._precision.dtype in HALVES:
                self._build.do(LoadMatrices(False, words, self._pointing(part, MATRICES_DOWN)))
            else:
                floats = self._build.registers("left_floats", torch.float32, FRAGMENT.registers)
                self._read_fragment(floats.at(0), part, transposed=False)
                self._round(words, floats.at(0), is_left=True)

    def pack(self, into: Strips, floats: Strips) -> None:
        dtype = self._precision.dtype
        with self.fragments(into.across) as place:
            if dtype in HALVES:
                self._build.do(PackFragment(dtype, into.at(*place), floats.at(*place)))
            else:
                self._round(into.at(*place), floats.at(*place), is_left=True)

    def multiply(
        self,
        sums: Strips,
        a: Strips | Sheet,
        b: Sheet,
        transposed: bool,
        adds: bool = True,
        swapped: bool = False,
    ) -> None:
        """Starts `sums += a @ b`, or `=`. A line of `b` is one of its rows if it is `transposed`.

        A `swapped` product adds its parts in the order in which `b.T @ a.T` does, for equal bits.
        """
        build = self._build
        if not adds:
            with self.elements(sums.across) as each:
                build.assign(sums.element(*each), 0.0)
        count = a.across if isinstance(a, Strips) else a.shape.elements // SIDE
        with build.loop("terms", count, unroll=True) as terms:
            place: Operand = terms
            if isinstance(a, Sheet):
                left, place = self.operand("left", 1), 0
                self.read_operand(left, a.moved(elements=SIDE * terms))
            else:
                left = a
            with build.loop("fragment", sums.across, unroll=True) as fragment:
                right = self._read_right(_square(b, fragment, terms, transposed), transposed)
                with build.loop("strip", self.strips, unroll=True) as strip:
                    into = sums.at(strip, fragment)
                    for first, second in self._parts(swapped):
                        operands = left.at(strip, place, first), right.at(second)
                        multiply_fragment(build, self._precision.dtype, into, *operands)

    def wait(self, *busy: Strips) -> None:
        """For the products that were started, which use these registers. mma.sync needs no wait."""

    def sum_rows(self, sums: Buffer, floats: Strips, packed: Strips) -> None:
        """Of a matrix that is also `packed`. A lane's share of its own row i is `sums[2 * i]`.

        A product with ones gives each lane the whole sum, with no shuffle.
        """
        build, precision = self._build, self._precision
        ones = build.registers("ones", torch.uint32, 2)
        fill(build, ones, _ONES[precision.dtype])
        fill(build, sums, 0.0)
        with (
            self.fragments(packed.across) as (strip, fragment),
            build.loop("word", precision.words, step=4, unroll=True) as word,
        ):
            left = packed.at(strip, fragment, word)
            build.do(MmaSync(precision.dtype, sums.at(4 * strip), left, ones))

    def whole_sum(self, share: Expression) -> Expression:
        """Of a row, from a lane's share of it."""
        return share

    def _allocate(
        self, name: str, dtype: torch.dtype, across: int, size: int, count: int
    ) -> Strips:
        registers = self._build.registers(name, dtype, count * self.strips * across * size)
        return Strips(registers, self.strips, across, size)

    def _parts(self, swapped: bool) -> list[tuple[int, int]]:
        """Where each product's two operands start among their words. The small ones come first."""
        if not self._precision.is_split:
            return [(0, 0)]
        small = [(FRAGMENT.registers, 0), (0, FRAGMENT.registers)]
        return [*(reversed(small) if swapped else small), (0, 0)]

    def _read_right(self, sheet: Sheet, transposed: bool) -> Buffer:
        build = self._build
        words = build.registers("right", torch.uint32, self._precision.words)
        if self._precision.dtype in HALVES:
            # An instruction takes 16 terms of 8 columns, which must come as neighbouring matrices.
            line = self._pointing(sheet, MATRICES_DOWN if transposed else MATRICES_ACROSS)
            build.do(LoadMatrices(transposed, words, line))
        else:
            floats = build.registers("right_floats", torch.float32, FRAGMENT.registers)
            self._read_fragment(floats.at(0), sheet, transposed)
            self._round(words.at(0), floats.at(0), is_left=False)
        return words

    def _read_fragment(self, into: Address, sheet: Sheet, transposed: bool) -> None:
        build, dtype = self._build, sheet.shape.dtype
        if dtype in HALVES:
            line = self._pointing(sheet, MATRICES_ACROSS if transposed else MATRICES_DOWN)
            build.do(LoadFragment(dtype, transposed, into, line))
            return
        width = 1 if transposed else 2
        with build.loop("i", FRAGMENT.registers, step=width, unroll=True) as i:
            row, column = self.row(0, i), self.column(0, i)
            source = sheet.at(column, row) if transposed else sheet.at(row, column)
            build.do(Load(width, into.buffer.at(into.index + i), source))

    def _round(self, words: Address, floats: Address, is_left: bool) -> None:
        build = self._build
        with build.loop("i", FRAGMENT.registers, unroll=True) as i:
            value = floats.buffer[floats.index + (_left_tf32_order(i) if is_left else i)]
            high = words.buffer[words.index + i]
            build.assign(high, RoundToTf32(value))
            if self._precision.is_split:
                rest = value - Formula("__uint_as_float({0})", (high,), torch.float32)
                build.assign(words.buffer[high.index + FRAGMENT.registers], RoundToTf32(rest))

    def _pointing(self, sheet: Sheet, matrices: Layout) -> Address:
        return sheet.at(matrices.row(self.lane), matrices.column(self.lane) * sheet.shape.piece)


def fill(build: KernelBuilder, registers: Buffer, value: Operand) -> None:
    with build.loop("i", registers.size or 0, unroll=True) as i:
        build.assign(registers[i], value)


def _square(sheet: Sheet, down: Operand, across: Operand, transposed: bool) -> Sheet:
    """From one of the matrix's squares of 16 x 16 on."""
    lines, elements = (across, down) if transposed else (down, across)
    return sheet.moved(SIDE * lines, SIDE * elements)


def _left_tf32_order(word: Expression) -> Expression:
    """The fragment's register that a word of a left operand holds.

    The instruction's words go down the rows first, and a fragment's along them. It also expects
    lane t of each four to hold terms t and t + 4, where a fragment gives it columns 2t and 2t + 1.
    A sum does not mind the order of its terms, so the lane takes the same two on the right.
    """
    return word // 4 * 4 + word % 2 * 2 + word // 2 % 2
