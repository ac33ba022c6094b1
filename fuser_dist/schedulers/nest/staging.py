"""Turns tensors through shared memory: they move across the tile, and are used along it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Element, Expression, convert
from fuser_dist.kernel.threads import Load, Store, SyncBlock
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tiling import Tiling


class Stage:
    """One block's tile, whose first element has the indices `corner`."""

    def __init__(
        self, build: KernelBuilder, space: Space, tiling: Tiling, indexer: Indexer, corner: Indices
    ) -> None:
        assert space.along is not None and space.across is not None
        self._build, self._space, self._tiling, self._indexer = build, space, tiling, indexer
        self._along, self._across, self._corner = space.along, space.across, corner
        self.tiles = {
            access: build.shared(
                f"{access.tensor.name}_tile", access.tensor.dtype, tiling.rows * tiling.columns
            )
            for access in tiling.staged
            if access.tensor
        }

    def element(self, access: Access, at: Indices, lane: Expression) -> Element:
        row, column = (
            convert(at[axis] - self._corner[axis], torch.int32)
            for axis in (self._across, self._along)
        )
        return self.tiles[access][self._position(self.tiles[access], row, column + lane)]

    def fill(self) -> None:
        for access in self._among(reads=True):
            with self._vectors(access) as (registers, shared, at, vectors):
                self._indexer.load(access, registers, 0, at, vectors)
                self._build.do(Store(vectors.width, shared, registers))
        self._build.do(SyncBlock())

    def drain(self) -> None:
        if self._among(reads=False):
            self._build.do(SyncBlock())
        for access in self._among(reads=False):
            with self._vectors(access) as (registers, shared, at, vectors):
                self._build.do(Load(vectors.width, registers, shared))
                self._indexer.store(access, registers, at, vectors)

    def _among(self, reads: bool) -> list[Access]:
        return [access for access in self.tiles if (access in self._space.reads.values()) == reads]

    @contextmanager
    def _vectors(self, access: Access) -> Iterator[tuple[Buffer, Address, Indices, Vectors]]:
        """Each of this thread's vectors across the tile."""
        build, tiling, tile = self._build, self._tiling, self.tiles[access]
        widths = (
            w
            for w in (8, 4, 2)
            if w * tile.dtype.itemsize <= 16 and access.is_vector(self._across, w)
        )
        width = next(widths, 1)
        per_column = tiling.rows // width
        count = per_column * tiling.columns
        with build.loop("round", -(-count // tiling.threads), unroll=True) as round:
            number = build.let("number", round * tiling.threads + build.thread)
            row, column = (
                build.let("row", number % per_column * width),
                build.let("column", number // per_column),
            )
            at = dict(self._corner)
            for axis, within in ((self._across, row), (self._along, column)):
                at[axis] = build.let("index", at[axis] + within)
            across, along = (
                at[axis] < self._indexer.extents[axis] for axis in (self._across, self._along)
            )
            with build.when((number < count) & across & along):
                registers = build.registers("moved", tile.dtype, width)
                yield (
                    registers,
                    tile.at(self._position(tile, row, column)),
                    at,
                    Vectors(self._across, width),
                )

    def _position(self, tile: Buffer, row: Expression, column: Expression) -> Expression:
        """Each column's 16-byte pieces are permuted, so a warp's columns fall in many banks."""
        piece, rows = 16 // tile.dtype.itemsize, self._tiling.rows
        return column * rows + (row ^ column // self._tiling.width % (rows // piece) * piece)
