"""A matrix of any size and type in shared memory, for kernels that a box of 64 x 64 does not suit.

Where threads fill it, its lines are an odd number of 16-byte pieces apart, so the same piece of
eight lines covers all banks. With no swizzle, each of a thread's addresses is one register plus a
constant. Where TMA fills it, it lies as boxes side by side do, with as many lines as it has, and
lines of 32, 64 or 128 bytes. A sheet of one line stands for any number of equal ones.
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
    is_boxed: bool = False

    @property
    def is_swizzled(self) -> bool:
        return self.is_boxed and self.lines > 1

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
            return min(max(1 << (self.pieces - 1).bit_length(), 2), 8) * self.piece
        return (self.pieces if self.is_boxed else self.pieces | 1) * self.piece

    @property
    def line_bytes(self) -> int:
        return self.pitch * self.dtype.itemsize

    @property
    def boxed_bytes(self) -> int:
        """Those that TMA delivers."""
        return self.lines * -(-self.elements // self.pitch) * self.line_bytes

    @property
    def nbytes(self) -> int:
        """TMA writes from multiples of 128 on."""
        unit = LINE_BYTES if self.is_boxed else PIECE_BYTES
        return -(-self.boxed_bytes // unit) * unit

    @property
    def size(self) -> int:
        return self.nbytes // self.dtype.itemsize


@dataclass(frozen=True)
class Sheet:
    """One of an array of sheets, or the part of one from some line and element on."""

    memory: Buffer
    shape: SheetShape
    start: Operand = 0
    """Of its first line."""
    first_element: Operand = 0

    def moved(self, lines: Operand = 0, elements: Operand = 0) -> Sheet:
        """A swizzled one moves by multiples of 8 lines."""
        start = self.start + (lines * self.shape.pitch if self.shape.lines > 1 else 0)
        return replace(self, start=start, first_element=self.first_element + elements)

    @property
    def corner(self) -> Expression:
        """Where its first element would lie with no swizzle, which is how TMA and wgmma take it."""
        box, within = self._box_of(0)
        return box + within

    def at(self, line: Operand, element: Operand) -> Address:
        shape = self.shape
        if not shape.is_swizzled:
            moved = self.moved(line, element)
            return self.memory.at(moved.start + moved.first_element)
        box, within = self._box_of(element)
        place = swizzled(lift(line), within, shape.dtype.itemsize, shape.line_bytes)
        return self.memory.at(box + place)

    def element(self, line: Operand, element: Operand) -> Element:
        return self.memory[self.at(line, element).index]

    def _box_of(self, element: Operand) -> tuple[Expression, Expression]:
        """Where the first line starts in an element's box, and its place within that line."""
        shape, element = self.shape, lift(self.first_element + element)
        if shape.elements <= shape.pitch:
            return lift(self.start), element
        box = element // shape.pitch * shape.lines * shape.pitch
        return self.start + box, element % shape.pitch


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
