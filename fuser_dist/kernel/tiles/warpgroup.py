"""The products of `strips` by wgmma, for half types.

The strips of four warps are one instruction's 64 rows. It reads swizzled sheets itself, once for
all four, so they must reach each product together.
"""

from __future__ import annotations

from fuser_dist.kernel.expressions import Buffer, Expression
from fuser_dist.kernel.hopper import (
    MatrixDescriptor,
    Pin,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from fuser_dist.kernel.threads import ShuffleXor
from fuser_dist.kernel.tiles.box import HALVES_IN_LINE, PIECE_BYTES
from fuser_dist.kernel.tiles.sheet import Sheet
from fuser_dist.kernel.tiles.strips import SIDE, Strips, Warp

_MOST_ACROSS = HALVES_IN_LINE // SIDE
"""The fragments across the widest swizzled line, and so across one instruction."""


class Warpgroup(Warp):
    """Its warps have one strip each. A sheet on the left starts at the first warp's."""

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
        self._pin(*(each for each in (a, sums) if isinstance(each, Strips)))
        build.do(WgmmaFence())
        count = a.across if isinstance(a, Strips) else a.shape.elements // SIDE
        with build.loop("terms", count, unroll=True) as terms:
            left = (
                a.at(0, terms) if isinstance(a, Strips) else _descriptor(a.moved(0, SIDE * terms))
            )
            for first in range(0, sums.across, _MOST_ACROSS):
                columns = SIDE * min(sums.across - first, _MOST_ACROSS)
                line, element = (terms, first) if transposed else (first, terms)
                right = _descriptor(b.moved(SIDE * line, SIDE * element))
                operands = sums.at(0, first), left, right, adds or terms > 0
                build.do(Wgmma(dtype, columns, False, transposed, *operands, b.shape.line_bytes))

    def wait(self, *busy: Strips) -> None:
        self._build.do(WgmmaCommit())
        self._build.do(WgmmaWait(0))
        self._pin(*busy)

    def sum_rows(self, sums: Buffer, floats: Strips, packed: Strips) -> None:
        """Each lane adds up its own. A product would have to wait its turn."""
        build = self._build
        with build.loop("own", 2, unroll=True) as own:
            total = build.variable("total", -0.0)
            with self.line(floats, own) as element:
                build.assign(total, total + element)
            build.assign(sums[2 * own], total)

    def whole_sum(self, share: Expression) -> Expression:
        for bit in (1, 2):
            share = self._build.let("total", share + ShuffleXor(share, bit))
        return share

    def _pin(self, *matrices: Strips) -> None:
        for each in matrices:
            self._build.do(Pin(each.across * each.size, each.at(0, 0)))


def _descriptor(sheet: Sheet) -> Expression:
    """It counts in pieces."""
    assert sheet.shape.is_swizzled and sheet.memory.offset % 1024 == 0
    start = MatrixDescriptor(sheet.memory.offset // PIECE_BYTES)
    return start + sheet.corner // sheet.shape.piece
