"""Products by mma.sync. Each warp multiplies its own 16 rows, and loads all of `b` to do so.

Floats are multiplied as TF32, 8 terms at a time. That instruction expects lane t of each four to
hold terms t and t + 4, where a fragment gives it columns 2t and 2t + 1. A sum does not mind the
order of its terms, so the lane takes the same two rows of `b`, and nothing is shuffled.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import ClassVar

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.ampere import MmaSync, RoundToTf32
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression, Operand
from fuser_dist.kernel.fragments import LoadMatrices
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE, Box, retyped
from fuser_dist.kernel.tiles.lanes import SUMS, Lanes
from fuser_dist.kernel.tiles.layout import FRAGMENT, MATRICES_ACROSS, MATRICES_DOWN
from fuser_dist.kernel.tiles.mma import Factor, Matrix, Mma


class WarpMma(Mma):
    """A product is done when `start` returns, so there is nothing to group or to wait for."""

    # 32 of mma.sync. Halves add 20 of ldmatrix; floats are loaded and rounded one or two at a time.
    instructions: ClassVar = {**dict.fromkeys(HALVES, 52), torch.float32: 200}

    def __init__(self, build: KernelBuilder, lanes: Lanes) -> None:
        super().__init__(build, lanes)
        # An instruction takes 16 terms of 8 columns, which must come as neighbouring matrices.
        self._along_lines = build.let("terms_along", lanes.pointing(MATRICES_ACROSS))
        self._down_lines = build.let("terms_down", lanes.pointing(MATRICES_DOWN))
        self._floats: dict[Buffer, Buffer] = {}

    def prepare(self, name: str, boxes: Buffer) -> None:
        self._floats[boxes] = retyped(self._build, f"float_{name}s", boxes, torch.float32)

    def pack(
        self, words: Buffer, dtype: torch.dtype, fragment: Expression, floats: Address
    ) -> None:
        if dtype in HALVES:
            super().pack(words, dtype, fragment, floats)
            return
        with self._build.loop("i", 8, unroll=True) as i:
            source = floats.index + left_tf32_order(i)
            self._build.assign(words[8 * fragment + i], RoundToTf32(floats.buffer[source]))

    def start(self, sums: Buffer, a: Factor, b: Matrix, adds: bool) -> None:
        if not adds:
            self.clear(sums)
        if b.dtype not in HALVES:
            assert isinstance(a, Buffer), "an operand of floats is held in registers"
            self._multiply_floats(sums, a, b)
            return
        with self._build.loop("terms", 4, unroll=True) as terms:
            if isinstance(a, Box):
                left = self._load("left", self._lanes.line(a, terms, False), transposed=False)
            else:
                left = a.at(4 * terms)
            self._multiply(sums, 0, left, b, terms)

    def start_outer(self, sums: Buffer, dtype: torch.dtype, a: Box, b: Box, panels: int) -> None:
        with self._build.loop("terms", 4, unroll=True) as terms:
            left = self._load("left", self._lanes.line(a, terms, True), transposed=True)
            with self._build.loop("other", panels, unroll=True) as panel:
                right = Matrix(Box(b.memory, b.number + panel), dtype, transposed=True)
                self._multiply(sums, panel, left, right, terms)

    def begin(self, operands: Iterable[Factor]) -> None:
        pass

    def commit(self) -> None:
        pass

    def wait(self, pending: int = 0) -> None:
        pass

    def _multiply(
        self, sums: Buffer, panel: Operand, left: Address, b: Matrix, terms: Expression
    ) -> None:
        """Adds 16 terms to all four fragments of a panel of `sums`."""
        build = self._build
        with build.loop("fragment", 4, unroll=True) as fragment:
            if b.transposed:
                line = (self._down_lines ^ 16 * fragment) + 16 * HALVES_IN_LINE * terms
            else:
                line = (self._along_lines ^ 16 * terms) + 16 * HALVES_IN_LINE * fragment
            right = self._load("right", b.box.at(line), b.transposed)
            into = sums.at(SUMS * panel + 8 * fragment)
            multiply_fragment(build, b.dtype, into, left, right)

    def _multiply_floats(self, sums: Buffer, a: Buffer, b: Matrix) -> None:
        """The box has half of the columns if it is transposed, and otherwise half of the terms."""
        build, own, every = self._build, range(2 * b.half, 2 * b.half + 2), range(4)
        rows, columns = (every, own) if b.transposed else (own, every)
        box = Box(self._floats[b.box.memory], b.box.number)
        with (
            build.loop("terms", rows.stop, rows.start, unroll=True) as terms,
            build.loop("fragment", columns.stop, columns.start, unroll=True) as fragment,
        ):
            # As a fragment of b.T, each pair of registers is the operand of one instruction.
            floats = build.registers("right_floats", torch.float32, 8)
            column = 16 * fragment + FRAGMENT.row(self._lanes.lane)
            self._lanes.read_floats_at(floats, box, column, terms, b.transposed)
            right = build.registers("right", torch.uint32, 8)
            with build.loop("i", 8, unroll=True) as i:
                build.assign(right[i], RoundToTf32(floats[i]))
            multiply_fragment(build, b.dtype, sums.at(8 * fragment), a.at(8 * terms), right.at(0))

    def _load(self, name: str, line: Address, transposed: bool) -> Address:
        registers = self._build.registers(name, torch.uint32, 4)
        self._build.do(LoadMatrices(transposed, registers, line))
        return registers.at(0)


def left_tf32_order(word: Expression) -> Expression:
    """The fragment's register that a word of a left operand holds. The instruction's go down the
    rows first, and a fragment's along them."""
    return word // 4 * 4 + word % 2 * 2 + word // 2 % 2


def multiply_fragment(
    build: KernelBuilder, dtype: torch.dtype, sums: Address, left: Address, right: Address
) -> None:
    """Adds 16 terms to a fragment. An instruction takes 8 of its columns, and of TF32 8 terms."""
    with (
        build.loop("half", 1 if dtype in HALVES else 2, unroll=True) as half,
        build.loop("side", 2, unroll=True) as side,
    ):
        into, a = sums.buffer.at(sums.index + 4 * side), left.buffer.at(left.index + 4 * half)
        build.do(MmaSync(dtype, into, a, right.buffer.at(right.index + 4 * half + 2 * side)))
