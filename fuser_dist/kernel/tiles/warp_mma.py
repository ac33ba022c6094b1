"""Products by mma.sync. Each warp multiplies its own 16 rows, and loads all of `b` to do so."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fuser_dist.kernel.ampere import MmaSync
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression, Location, Operand
from fuser_dist.kernel.fragments import LoadMatrices
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE, Box
from fuser_dist.kernel.tiles.lanes import SUMS, Lanes
from fuser_dist.kernel.tiles.layout import MATRICES_ACROSS, MATRICES_DOWN
from fuser_dist.kernel.tiles.mma import Factor, Mma


class WarpMma(Mma):
    """A product is done when `start` returns, so there is nothing to group or to wait for."""

    instructions = 52  # 32 of mma.sync, and 20 of ldmatrix.

    def __init__(self, build: KernelBuilder, lanes: Lanes) -> None:
        super().__init__(build, lanes)
        # An instruction takes 16 terms of 8 columns, which must come as neighbouring matrices.
        self._along_lines = build.let("terms_along", lanes.pointing(MATRICES_ACROSS))
        self._down_lines = build.let("terms_down", lanes.pointing(MATRICES_DOWN))

    def start(
        self, sums: Buffer, dtype: torch.dtype, a: Factor, b: Box, transposed: bool, adds: bool
    ) -> None:
        if not adds:
            self.clear(sums)
        with self._build.loop("terms", 4, unroll=True) as terms:
            left: Location
            if isinstance(a, Box):
                left = self._load("left", self._lanes.line(a, terms, False), transposed=False)
            else:
                left = a.at(4 * terms)
            self._multiply(sums, 0, dtype, left, b, terms, transposed)

    def start_outer(self, sums: Buffer, dtype: torch.dtype, a: Box, b: Box, panels: int) -> None:
        with self._build.loop("terms", 4, unroll=True) as terms:
            left = self._load("left", self._lanes.line(a, terms, True), transposed=True)
            with self._build.loop("other", panels, unroll=True) as panel:
                box = Box(b.memory, b.number + panel)
                self._multiply(sums, panel, dtype, left, box, terms, transposed=True)

    def prepare(self, name: str, boxes: Buffer) -> None:
        pass

    def begin(self, operands: Iterable[Factor]) -> None:
        pass

    def commit(self) -> None:
        pass

    def wait(self, pending: int = 0) -> None:
        pass

    def _multiply(
        self,
        sums: Buffer,
        panel: Operand,
        dtype: torch.dtype,
        left: Location,
        b: Box,
        terms: Expression,
        transposed: bool,
    ) -> None:
        """Adds 16 terms to all four fragments of a panel of `sums`."""
        build = self._build
        with build.loop("fragment", 4, unroll=True) as fragment:
            if transposed:
                line = (self._down_lines ^ 16 * fragment) + 16 * HALVES_IN_LINE * terms
            else:
                line = (self._along_lines ^ 16 * terms) + 16 * HALVES_IN_LINE * fragment
            right = self._load("right", b.at(line), transposed)
            with build.loop("side", 2, unroll=True) as side:
                into = sums.at(SUMS * panel + 8 * fragment + 4 * side)
                build.do(MmaSync(dtype, into, left, right.at(2 * side)))

    def _load(self, name: str, line: Address, transposed: bool) -> Buffer:
        registers = self._build.registers(name, torch.uint32, 4)
        self._build.do(LoadMatrices(transposed, registers, line))
        return registers
