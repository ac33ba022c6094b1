"""Turns tensors through shared memory: they move across the tile, and are used along it."""

from __future__ import annotations

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Element, Expression, convert
from fuser_dist.kernel.threads import Load, Store, SyncBlock
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import Tiling

_LOADS_IN_FLIGHT = 8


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
        """A batch's loads are in flight together. Past an end they repeat the last vector."""
        build = self._build
        for access in self._among(reads=True):
            vectors, rounds = self._vectors(access)
            tile, batch = self.tiles[access], min(rounds, _LOADS_IN_FLIGHT)
            registers = build.registers("moved", tile.dtype, batch * vectors.width)
            with build.loop("first", rounds, step=batch, unroll=True) as first:
                with build.loop("round", batch, unroll=True) as round:
                    _, at = self._place(tile, vectors, first + round)
                    at = self._indexer.nearest(at, (self._across, self._along), vectors)
                    self._indexer.load([access], registers, round * vectors.width, at, vectors)
                with build.loop("round", batch, unroll=True) as round:
                    shared, at = self._place(tile, vectors, first + round)
                    with build.when(self._is_in_tile(at)):
                        build.do(Store(vectors.width, shared, registers.at(round * vectors.width)))
        build.do(SyncBlock())

    def drain(self) -> None:
        build, extents = self._build, self._indexer.extents
        if self._among(reads=False):
            build.do(SyncBlock())
        for access in self._among(reads=False):
            vectors, rounds = self._vectors(access)
            with build.loop("round", rounds, unroll=True) as round:
                shared, at = self._place(self.tiles[access], vectors, round)
                across, along = (at[axis] < extents[axis] for axis in (self._across, self._along))
                with build.when(self._is_in_tile(at) & across & along):
                    registers = build.registers("moved", shared.buffer.dtype, vectors.width)
                    build.do(Load(vectors.width, registers, shared))
                    self._indexer.store(access, registers, at, vectors)

    def _is_in_tile(self, at: Indices) -> Expression:
        return at[self._along] - self._corner[self._along] < self._tiling.columns

    def _among(self, reads: bool) -> list[Access]:
        return [access for access in self.tiles if (access in self._space.reads.values()) == reads]

    def _vectors(self, access: Access) -> tuple[Vectors, int]:
        """Across the tile, and in how many rounds the block moves them all."""
        tiling, itemsize = self._tiling, self.tiles[access].dtype.itemsize
        widths = (w for w in (8, 4, 2) if w * itemsize <= 16 and access.is_vector(self._across, w))
        width = next(widths, 1)
        rounds = -(-tiling.rows * tiling.columns // (width * tiling.threads))
        return Vectors(self._across, width), rounds

    def _place(self, tile: Buffer, vectors: Vectors, round: Expression) -> tuple[Address, Indices]:
        """Of this thread's vector in a round."""
        build, per_column = self._build, self._tiling.rows // vectors.width
        number = build.let("number", round * self._tiling.threads + build.thread)
        row = build.let("row", number % per_column * vectors.width)
        column = build.let("column", number // per_column)
        at = dict(self._corner)
        for axis, within in ((self._across, row), (self._along, column)):
            at[axis] = build.let("index", at[axis] + within)
        return tile.at(self._position(tile, row, column)), at

    def _position(self, tile: Buffer, row: Expression, column: Expression) -> Expression:
        """Each column's 16-byte pieces are permuted, so a warp's columns fall in many banks."""
        piece, rows = 16 // tile.dtype.itemsize, self._tiling.rows
        return column * rows + (row ^ column // self._tiling.width % (rows // piece) * piece)
