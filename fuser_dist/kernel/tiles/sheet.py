"""A matrix of any size and type in shared memory, for kernels that a box of 64 x 64 does not suit.

Its lines are an odd number of 16-byte pieces apart, so the same piece of eight lines covers all
banks. With no swizzle, each of a thread's addresses is one register plus a constant. Only what
wgmma reads is swizzled: it lies as boxes side by side do, but with as many lines as it has.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch

from fuser_dist.kernel.ampere import CopyAsync
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import (
    Address,
    Buffer,
    Element,
    Expression,
    Operand,
    convert,
    lift,
    minimum,
    select,
)
from fuser_dist.kernel.threads import Store
from fuser_dist.kernel.tiles.box import LINE_BYTES, PIECE_BYTES, swizzled
from fuser_dist.kernel.tiles.copier import Region


@dataclass(frozen=True)
class SheetShape:
    dtype: torch.dtype
    lines: int
    elements: int
    """Of each line."""
    is_swizzled: bool = False

    @property
    def piece(self) -> int:
        """In elements."""
        return PIECE_BYTES // self.dtype.itemsize

    @property
    def pieces(self) -> int:
        return -(-self.elements // self.piece)

    @property
    def pitch(self) -> int:
        if self.is_swizzled:
            return LINE_BYTES // self.dtype.itemsize
        return (self.pieces | 1) * self.piece

    @property
    def size(self) -> int:
        return self.lines * -(-self.elements // self.pitch) * self.pitch

    def place(self, line: Operand, element: Operand) -> Expression:
        """Before any swizzle."""
        line, element = lift(line), lift(element)
        if not self.is_swizzled:
            return line * self.pitch + element
        return (element // self.pitch * self.lines + line) * self.pitch + element % self.pitch

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


@dataclass(frozen=True)
class Sheet:
    """One of an array of sheets, or the part of one from some line and element on."""

    memory: Buffer
    shape: SheetShape
    start: Operand = 0

    def moved(self, lines: Operand = 0, elements: Operand = 0) -> Sheet:
        """A swizzled one moves by multiples of 8 lines, and across only for a descriptor."""
        return replace(self, start=self.start + self.shape.place(lines, elements))

    def at(self, line: Operand, element: Operand) -> Address:
        shape = self.shape
        if not shape.is_swizzled:
            return self.memory.at(self.start + shape.place(line, element))
        box, within = lift(element) // shape.pitch, lift(element) % shape.pitch
        start = self.start + shape.place(0, box * shape.pitch)
        return self.memory.at(start + swizzled(lift(line), within, shape.dtype.itemsize))

    def element(self, line: Operand, element: Operand) -> Element:
        return self.memory[self.at(line, element).index]


def load_sheet(
    build: KernelBuilder,
    thread: Expression,
    sheet: Sheet,
    region: Region,
    stride: Expression | None = None,
) -> None:
    """The whole block fills it, with zeros past the region. The caller commits, waits and meets.

    Without a `stride` between a line's elements, pieces are aligned and come by cp.async. With
    one they may lie anywhere, and pass through the registers.
    """
    shape, is_async = sheet.shape, stride is None
    across = min(1 << (shape.pieces - 1).bit_length(), build.threads)
    line, piece = build.let("line", thread // across), build.let("piece", thread % across)
    with (
        build.loop("along", shape.pieces, step=across, unroll=True) as along,
        build.when(piece + along < shape.pieces),
    ):
        element = build.let("element", (piece + along) * shape.piece)
        left = build.let("left", region.elements - element)
        within = convert(element, torch.int64) * (1 if stride is None else stride)
        within = build.let("within", convert(line, torch.int64) * region.pitch + within)
        first = build.let("first", region.offset + within)
        with (
            build.loop("down", shape.lines, step=build.threads // across, unroll=is_async) as down,
            build.when(line + down < shape.lines),
        ):
            source = region.memory.at(first + convert(down, torch.int64) * region.pitch)
            target, has_line = sheet.at(line + down, element), line + down < region.lines
            if stride is None:
                count = minimum(left, shape.piece) if region.is_ragged else lift(shape.piece)
                nbytes = select(has_line & (left > 0), count * shape.dtype.itemsize, 0)
                build.do(CopyAsync(target, source, nbytes))
            else:
                _gather(build, target, source, stride, select(has_line, left, 0))


def _gather(
    build: KernelBuilder, piece: Address, source: Address, stride: Expression, count: Expression
) -> None:
    """All of a piece's loads are in flight before it is stored."""
    dtype = piece.buffer.dtype
    width, count = PIECE_BYTES // dtype.itemsize, build.let("count", count)
    gathered = build.registers("gathered", dtype, width)
    with build.loop("i", width, unroll=True) as i:
        element = source.buffer[source.index + convert(i, torch.int64) * stride]
        build.assign(gathered[i], select(i < count, element, convert(0.0, dtype)))
    build.do(Store(width, piece, gathered))
