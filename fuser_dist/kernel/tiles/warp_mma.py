"""Products by mma.sync. Each warp multiplies its own 16 rows, and loads all of `b` to do so."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.ampere import MmaSync
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression
from fuser_dist.kernel.fragments import LoadMatrices
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE, Box
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.layout import MATRICES_ACROSS, MATRICES_DOWN
from fuser_dist.kernel.tiles.mma import Factor, Matrix, Mma, PanelProduct


class WarpMma(Mma):
    """A product is done when `start` returns, so there is nothing to group or to wait for."""

    instructions = 52  # 32 of mma.sync, and 20 of ldmatrix.

    def __init__(self, build: KernelBuilder, lanes: Lanes) -> None:
        super().__init__(build, lanes)
        # An instruction takes 16 terms of 8 columns, which must come as neighbouring matrices.
        self._along_lines = build.let("terms_along", lanes.pointing(MATRICES_ACROSS))
        self._down_lines = build.let("terms_down", lanes.pointing(MATRICES_DOWN))

    def prepare(self, name: str, boxes: Buffer) -> None:
        pass

    def start(self, products: Sequence[PanelProduct]) -> None:
        for product in products:
            if not product.adds:
                self.clear(product.sums)
            with self._build.loop("terms", 4, unroll=True) as terms:
                self._multiply(product.sums, self._left(product.a, terms), product.b, terms)

    def begin(self, operands: Iterable[Factor]) -> None:
        pass

    def commit(self) -> None:
        pass

    def wait(self, pending: int = 0) -> None:
        pass

    def _left(self, a: Factor, terms: Expression) -> Address:
        if isinstance(a, Box):
            return self._load("left", self._lanes.line(a, terms, False), transposed=False)
        return a.at(4 * terms)

    def _multiply(self, sums: Buffer, left: Address, b: Matrix, terms: Expression) -> None:
        """Adds 16 terms to all four fragments of `sums`."""
        build = self._build
        with build.loop("fragment", 4, unroll=True) as fragment:
            if b.transposed:
                line = (self._down_lines ^ 16 * fragment) + 16 * HALVES_IN_LINE * terms
            else:
                line = (self._along_lines ^ 16 * terms) + 16 * HALVES_IN_LINE * fragment
            right = self._load("right", b.box.at(line), b.transposed)
            multiply_fragment(build, b.dtype, sums.at(8 * fragment), left, right)

    def _load(self, name: str, line: Address, transposed: bool) -> Address:
        registers = self._build.registers(name, torch.uint32, 4)
        self._build.do(LoadMatrices(transposed, registers, line))
        return registers.at(0)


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
