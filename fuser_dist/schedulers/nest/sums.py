"""Sums down the columns in a kernel that reduces rows, as for the weights of a norm.

A block takes many rows in turn, and each thread adds up its own columns in registers. The blocks
then publish their shares, meet, and divide the columns among them to add the shares in one order.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from fuser_dist.ir.graph import Node
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, convert, equal, select
from fuser_dist.kernel.grid import LoadCoherent, MeetBlocks
from fuser_dist.kernel.threads import Prefetch, Store, SyncBlock
from fuser_dist.schedulers.nest.combine import Accumulator, Team
from fuser_dist.schedulers.nest.indexer import Indexer, Vectors
from fuser_dist.schedulers.nest.reducers import reducer_for
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import Tiling
from fuser_dist.schedulers.nest.values import Values

_COLUMNS = 8
"""That a block adds up at a time: a sector of each share."""
_LOADS_IN_FLIGHT = 8
_PREFETCHED = 16
"""Elements: a sector of a half type."""


class ColumnSums:
    """The blocks of one position among the batch axes are neighbours."""

    def __init__(
        self, build: KernelBuilder, space: Space, tiling: Tiling, indexer: Indexer
    ) -> None:
        self._build, self._space, self._tiling, self._indexer = build, space, tiling, indexer
        self._singly = Vectors(space.along, 1)
        self.blocks = tiling.shares * math.prod(space.extents[axis] for axis in space.batch)
        self.shares = build.scalar("shares", tiling.shares)
        self.share = build.let("share", build.block() % self.shares)
        self._batch = build.let("batch", convert(build.block() // self.shares, indexer.type))
        self.batch_indices = indexer.indices(self._batch, space.batch, self._singly)
        self.accumulators = {
            node: Accumulator(reducer_for(build, node), tiling.steps * tiling.width)
            for node in space.domain.column_sums
        }
        self._length = math.prod(space.extents[axis] for axis in tiling.inner)
        self._columns = build.scalar("columns", self._length)

    def add(self, node: Node, elements: Buffer, step: Expression) -> None:
        width = self._tiling.width
        with self._build.loop("i", width, unroll=True) as lane:
            self.accumulators[node].add(step * width + lane, [elements[lane]])

    def prefetch(self, group: Expression, team: Team) -> None:
        """Has L2 fetch a later group's rows. The registers hold too few to keep memory busy."""
        build, space, tiling, indexer = self._build, self._space, self._tiling, self._indexer
        row = convert(group, indexer.type) * tiling.outer_threads + team.number
        row = build.let("later_row", row)
        pieces = Vectors(space.along, _PREFETCHED)
        count = indexer.count(tiling.inner, pieces)
        with (
            build.when(row < indexer.count(tiling.outer, pieces)),
            build.loop("piece", count, team.member, tiling.inner_threads) as piece,
        ):
            at = self.batch_indices | indexer.indices(row, tiling.outer, pieces)
            at |= indexer.indices(piece, tiling.inner, pieces)
            for access in space.reads.values():
                moves = all(axis in access.strides for axis in (*tiling.outer, *tiling.inner))
                if access.tensor and moves and not access.indexed and not access.ranges:
                    build.do(
                        Prefetch(indexer.tensors[access.tensor].at(indexer.offset(access, at)))
                    )

    def finish(self) -> None:
        build = self._build
        build.comment("Sums down the columns: every block's shares, and then their totals")
        shares = self._publish()
        build.do(SyncBlock())
        with build.when(equal(build.thread, 0)):
            build.do(MeetBlocks(build.semaphores("arrived", 1), build.blocks(), build.block()))
        build.do(SyncBlock())
        self._add_up(shares)

    def _publish(self) -> dict[Node, Buffer]:
        build, tiling = self._build, self._tiling
        team = self._down_columns(tiling.inner_threads)
        team.merge(list(self.accumulators.values()))
        shares = {}
        for node, accumulator in self.accumulators.items():
            (registers,) = accumulator.registers
            memory = build.workspace("shares", registers.dtype, self.blocks * self._length)
            with build.loop("step", tiling.steps, unroll=True) as step:
                position = step * tiling.inner_threads + team.number
                column = build.let("column", position * tiling.width)
                with build.when(equal(team.member, 0) & (column < self._columns)):
                    place = memory.at(build.block() * self._columns + column)
                    build.do(Store(tiling.width, place, registers.at(step * tiling.width)))
            shares[node] = memory
        return shares

    def _add_up(self, shares: Mapping[Node, Buffer]) -> None:
        build, indexer, domain = self._build, self._indexer, self._space.domain
        team, members = self._down_columns(_COLUMNS), self._tiling.threads // _COLUMNS
        values = Values(build, self._space, indexer, self._singly)
        start, step = self.share * _COLUMNS, self.shares * _COLUMNS
        with build.loop("first_column", self._columns, start, step) as first:
            column = build.let("column", first + team.number)
            exists = build.let("exists", column < self._columns)
            totals = {node: Accumulator(reducer_for(build, node), 1) for node in shares}
            with (
                build.when(exists),
                build.loop("first", self.shares, team.member, members * _LOADS_IN_FLIGHT) as share,
            ):
                for node, memory in shares.items():
                    self._add_shares(totals[node], memory, share, members, column)
            team.merge(list(totals.values()))
            values.totals = {node.result: total.registers[0] for node, total in totals.items()}
            with build.when(exists & equal(team.member, 0)):
                within = indexer.indices(
                    convert(column, indexer.type), self._tiling.inner, self._singly
                )
                values.store_once(domain.per_column, {**self.batch_indices, **within})

    def _add_shares(
        self, total: Accumulator, memory: Buffer, first: Expression, step: int, column: Expression
    ) -> None:
        build = self._build
        loaded = build.registers("loaded", memory.dtype, _LOADS_IN_FLIGHT)
        with build.loop("i", _LOADS_IN_FLIGHT, unroll=True) as i:
            share = build.let("other_share", first + i * step)
            place = memory.at((build.block() - self.share + share) * self._columns + column)
            build.assign(loaded[i], select(share < self.shares, LoadCoherent(place), 0))
        with build.loop("i", _LOADS_IN_FLIGHT, unroll=True) as i:
            total.add(0, [loaded[i]])

    def _down_columns(self, columns: int) -> Team:
        """The block's threads, as teams that each have one of so many columns."""
        members = self._tiling.threads // columns
        tiling = replace(self._tiling, outer_threads=columns, inner_threads=members)
        return Team(self._build, tiling, reduces_rows=False)
