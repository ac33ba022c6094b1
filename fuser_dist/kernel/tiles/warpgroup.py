"""The products of `strips` by wgmma, for half types.

The same strip of four warps is one instruction's 64 rows. It reads the right operand from a
swizzled sheet itself, once for all four, so they must reach each product together.
"""

from __future__ import annotations

from fuser_dist.kernel.expressions import Expression
from fuser_dist.kernel.hopper import (
    MatrixDescriptor,
    Pin,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE
from fuser_dist.kernel.tiles.sheet import Sheet
from fuser_dist.kernel.tiles.strips import SIDE, Strips, Warp

_IN_LINE = HALVES_IN_LINE // SIDE
"""The fragments across a swizzled line, and so across one instruction."""


class Warpgroup(Warp):
    """A product is waited for at once, and the block's other warpgroup works meanwhile."""

    def multiply(
        self,
        sums: Strips,
        a: Strips | Sheet,
        b: Sheet,
        transposed: bool,
        adds: bool = True,
        swapped: bool = False,
    ) -> None:
        build, dtype = self._build, self._precision.dtype
        if isinstance(a, Sheet):
            sheet, a = a, self.operand("left", a.shape.elements // SIDE)
            self.read_operand(a, sheet)
        self._pin(a, sums)
        build.do(WgmmaFence())
        with (
            build.loop("terms", a.across, unroll=True) as terms,
            build.loop("strip", self.strips, unroll=True) as strip,
        ):
            for first in range(0, sums.across, _IN_LINE):
                columns = SIDE * min(sums.across - first, _IN_LINE)
                line, element = (terms, first) if transposed else (first, terms)
                right = _descriptor(b.moved(SIDE * line, SIDE * element))
                into, left = sums.at(strip, first), a.at(strip, terms)
                accumulate = adds or terms > 0
                build.do(Wgmma(dtype, columns, False, transposed, into, left, right, accumulate))
        build.do(WgmmaCommit())
        build.do(WgmmaWait(0))
        self._pin(a, sums)

    def _pin(self, *matrices: Strips) -> None:
        for each in matrices:
            self._build.do(Pin(each.down * each.across * each.size, each.at(0, 0)))


def _descriptor(sheet: Sheet) -> Expression:
    """It counts in pieces."""
    assert sheet.shape.is_swizzled and sheet.memory.offset % 1024 == 0
    return MatrixDescriptor(sheet.memory.offset // 16) + sheet.start // sheet.shape.piece
