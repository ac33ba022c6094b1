"""A thread's share of a panel: 64 rows by 64 columns, in the registers of a warpgroup.

A warp has 16 of the rows, as four fragments side by side, and a thread two of those, eight apart.
In shared memory a panel of a half type is one box, and a panel of floats is two.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression, Operand, select
from fuser_dist.kernel.fragments import LoadFragment, PackFragment, StoreFragment, StoreMatrix
from fuser_dist.kernel.threads import Load
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE, Box, swizzled
from fuser_dist.kernel.tiles.layout import (
    FRAGMENT,
    MATRICES_ACROSS,
    MATRICES_DOWN,
    WARP,
    Layout,
    half_of,
)

SUMS = 32
"""A thread's registers for a panel of floats."""
WORDS = SUMS // 2
"""And for one that is packed as an operand."""


class Lanes:
    """In a transposed box, a line is one of the panel's columns."""

    def __init__(self, build: KernelBuilder, has_stmatrix: bool) -> None:
        self._build, self._has_stmatrix = build, has_stmatrix
        self.lane = build.let("lane", build.thread % WARP)
        self.warp = build.let("warp", build.thread // WARP % 4)
        self.row = build.let("own_row", 16 * self.warp + FRAGMENT.row(self.lane))
        """The upper of its two."""
        self._column = build.let("own_column", FRAGMENT.column(self.lane))
        self._plain = build.let("plain", self.pointing(MATRICES_DOWN, down=self.warp))
        self._transposed = build.let("transposed", self.pointing(MATRICES_ACROSS, across=self.warp))

    def column(self, fragment: Operand, register: Operand) -> Expression:
        """Within the panel."""
        return self._column + 16 * fragment + FRAGMENT.column(register=register)

    def pointing(self, matrices: Layout, down: Operand = 0, across: Operand = 0) -> Expression:
        """Where in a box this lane points ldmatrix, for the 16 x 16 halves that lie so many such
        squares `down` and `across`. Either layout gives a lane a line equal to it modulo 8."""
        line = 16 * down + matrices.row(self.lane)
        piece = 2 * across + matrices.column(self.lane)
        return line * HALVES_IN_LINE + (piece ^ self.lane % 8) * 8

    def line(self, box: Box, fragment: Expression, transposed: bool) -> Address:
        """Where it points for one of its warp's fragments."""
        if transposed:
            return box.at(self._transposed + 16 * HALVES_IN_LINE * fragment)
        return box.at(self._plain ^ 16 * fragment)

    def read(
        self, into: Buffer, dtype: torch.dtype, box: Box, fragment: Expression, transposed: bool
    ) -> None:
        """Widens a fragment of a half type to eight floats."""
        self._build.do(LoadFragment(dtype, transposed, into, self.line(box, fragment, transposed)))

    def read_floats(
        self,
        into: Buffer,
        memory: Buffer,
        boxes: Sequence[Operand],
        fragment: Expression,
        transposed: bool,
    ) -> None:
        """Each of the two `boxes` has half of every line."""
        box = Box(memory, select(self.warp < 2 if transposed else fragment < 2, *boxes))
        with self._build.loop("i", 8, step=1 if transposed else 2, unroll=True) as i:
            own, column = self.row + 8 * half_of(i), self.column(fragment, i)
            line, element = (column, own) if transposed else (own, column)
            address = box.at(swizzled(line, element % 32, itemsize=4))
            self._build.do(Load(1 if transposed else 2, into.at(i), address))

    def write(
        self,
        elements: Address,
        dtype: torch.dtype,
        box: Box,
        fragment: Expression,
        transposed: bool = False,
    ) -> None:
        """Rounds eight floats to a fragment of a half type."""
        build = self._build
        if self._has_stmatrix:
            line = self.line(box, fragment, transposed)
            build.do(StoreFragment(dtype, transposed, line, elements))
            return
        pairs = build.registers("pairs", torch.uint32, 4)
        build.do(PackFragment(dtype, pairs, elements))
        with build.loop("matrix", 4, unroll=True) as matrix:
            top = 16 * self.warp + FRAGMENT.row(register=2 * matrix)
            left = 16 * fragment + FRAGMENT.column(register=2 * matrix)
            down, along = (left, top) if transposed else (top, left)
            word = swizzled(down + FRAGMENT.row(self.lane), along + self._column, itemsize=2)
            build.do(StoreMatrix(transposed, box.at(word), pairs[matrix]))
