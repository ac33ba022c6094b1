"""Threads do TMA's work: they load boxes by cp.async, and store them through their registers."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuser_dist.kernel.ampere import CopyAsync, FreshThread, StorePiece
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import (
    Address,
    Buffer,
    Expression,
    convert,
    equal,
    lift,
    minimum,
    select,
)
from fuser_dist.kernel.tiles.box import LINE_BYTES, LINES, PIECE_BYTES, Box, retyped, swizzled

_PIECES = LINE_BYTES // PIECE_BYTES


@dataclass(frozen=True)
class Region:
    """What lies in global memory from a box's first element on. Lines are aligned to 16 bytes.

    Past its `lines` or `elements` a load gives zeros, and a store does nothing.
    """

    memory: Buffer
    offset: Expression
    pitch: Expression
    lines: Expression
    elements: Expression
    """Of each line."""
    is_ragged: bool
    """Whether lines end within a piece."""

    @property
    def width(self) -> int:
        """The elements of a piece."""
        return PIECE_BYTES // self.memory.dtype.itemsize


@dataclass(frozen=True)
class _Piece:
    shared: Address
    memory: Address
    exists: Expression
    count: Expression
    """Of its elements, those that the region has, if it has any."""


class Copier:
    """Some `threads` that share each box. Eight neighbours take a line, and so a line of L2."""

    def __init__(self, build: KernelBuilder, threads: int) -> None:
        assert threads % (8 * _PIECES) == 0, "a thread's lines must share their swizzle"
        self._build, self._threads = build, threads

    def load(self, box: Box, region: Region) -> None:
        """The caller commits the copies, and waits for them."""
        # ptxas moves no product past a real loop. Without one, it loads the weights of several
        # boxes into registers before it multiplies any, and spills.
        with self._pieces(box, region, unroll=False) as piece:
            nbytes = select(piece.exists, piece.count * region.memory.dtype.itemsize, 0)
            self._build.do(CopyAsync(piece.shared, piece.memory, nbytes))

    def store(self, box: Box, region: Region) -> None:
        build = self._build
        typed = retyped(build, "stored", box.memory, region.memory.dtype)
        with (
            self._pieces(Box(typed, box.number), region, unroll=True) as piece,
            build.when(piece.exists),
        ):
            with build.when(equal(piece.count, region.width)):
                build.do(StorePiece(piece.memory, piece.shared))
            with build.otherwise(), build.loop("i", piece.count) as i:
                build.assign(region.memory[piece.memory.index + i], typed[piece.shared.index + i])

    @contextmanager
    def _pieces(self, box: Box, region: Region, unroll: bool) -> Iterator[_Piece]:
        """Each of this thread's."""
        build, itemsize = self._build, box.memory.dtype.itemsize
        thread = build.let("copier", FreshThread() % self._threads)
        line, piece = build.let("line", thread // _PIECES), build.let("piece", thread % _PIECES)
        left = build.let("left", region.elements - piece * region.width)
        count = minimum(left, region.width) if region.is_ragged else lift(region.width)
        first = region.offset + convert(line, torch.int64) * region.pitch + piece * region.width
        first = build.let("first", first)
        place = swizzled(line, piece * (PIECE_BYTES // itemsize), itemsize)
        with (
            build.loop("down", LINES, step=self._threads // _PIECES, unroll=unroll) as down,
            build.when(line + down < LINES),
        ):
            yield _Piece(
                box.at(place + down * (LINE_BYTES // itemsize)),
                region.memory.at(first + convert(down, torch.int64) * region.pitch),
                (line + down < region.lines) & (left > 0),
                count,
            )
