"""Shared memory is handed out in boxes: 64 lines of 128 bytes, each line eight pieces of 16.

Piece p of line l lies at p ^ l % 8, so that the same piece of eight lines covers all banks. That is
TMA's widest swizzle, which wgmma reads too.
"""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression, Operand

LINES, LINE_BYTES, PIECE_BYTES = 64, 128, 16
BOX = LINES * LINE_BYTES
HALVES_IN_LINE = LINE_BYTES // 2


@dataclass(frozen=True)
class Box:
    """One of an array of boxes."""

    memory: Buffer
    number: Operand = 0

    def at(self, element: Operand = 0) -> Address:
        return self.memory.at(self.number * (BOX // self.memory.dtype.itemsize) + element)


def boxes_for(dtype: torch.dtype) -> int:
    """Those of 64 x 64 elements. Floats have two, each with half of every line."""
    return dtype.itemsize // 2


def allocate_boxes(build: KernelBuilder, name: str, count: int) -> Buffer:
    """As 16-bit words. The swizzle is of addresses, and repeats every 1024 bytes."""
    return build.shared(name, torch.uint16, count * BOX // 2, alignment=1024)


def retyped(build: KernelBuilder, name: str, boxes: Buffer, dtype: torch.dtype) -> Buffer:
    """The same memory."""
    nbytes = (boxes.size or 0) * boxes.dtype.itemsize
    return build.shared(name, dtype, nbytes // dtype.itemsize, at=boxes.offset)


def swizzled(
    line: Expression, element: Expression, itemsize: int, line_bytes: int = LINE_BYTES
) -> Expression:
    """Where in a box a line's element lies, counted in elements. Shorter lines have fewer pieces to
    swap, and take their number from the same bits of the address."""
    swapped = line // (LINE_BYTES // line_bytes) % (line_bytes // PIECE_BYTES)
    return line * (line_bytes // itemsize) + (element ^ swapped * (PIECE_BYTES // itemsize))
