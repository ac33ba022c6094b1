"""Loads and stores at indices that a kernel has computed, and the checks of those indices.

A kernel with a lookup has no partial vectors, so every lane's indices are those of a real item.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import torch

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Accumulate, Take
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, convert, lift, select
from fuser_dist.kernel.grid import ATOMICS
from fuser_dist.kernel.threads import CheckIndex
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.bounds import Bounds
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors, zero
from fuser_dist.schedulers.nest.ops import Scatter


class Lookups:
    def __init__(
        self,
        build: KernelBuilder,
        indexer: Indexer,
        vectors: Vectors,
        bounds: Mapping[Value, Bounds],
    ) -> None:
        self._build, self._indexer, self._vectors, self._bounds = build, indexer, vectors, bounds

    def is_by_lanes(self, access: Access) -> bool:
        """Unless a vector's lanes have the same indices, in the same part of a concatenation."""
        axis, width = self._vectors.axis, self._vectors.width
        is_whole = all(each.is_uniform(axis, width) for each in access.ranges)
        return bool(access.indexed) and (axis in access.index_axes or not is_whole)

    def vector(
        self,
        node: Node,
        access: Access,
        indices: Sequence[Expression],
        at: Indices,
        registers: Buffer,
        span: tuple[Expression, int],
    ) -> None:
        """Into so many of the registers, from a start on."""
        build, (start, count) = self._build, span
        exists = self._indexer.is_within(access.ranges, at, self._vectors)
        with self._checked(node, [select(exists, index, 0) for index in indices]) as within:
            self._indexer.load([access], registers, start, at, self._vectors, within)
        with build.otherwise(), build.loop("i", count, unroll=True) as lane:
            build.assign(registers[start + lane], zero(registers.dtype))

    def element(
        self,
        node: Node,
        access: Access,
        indices: Sequence[Expression],
        at: Indices,
        lane: Expression,
        is_wanted: Expression,
    ) -> Expression:
        """It is zero where it is not wanted, or lies in another part or tile."""
        assert access.tensor is not None
        build, indexer = self._build, self._indexer
        taken = build.variable(node.result.name, zero(node.result.dtype))
        exists = is_wanted & indexer.is_within(access.ranges, at, self._vectors, lane)
        with build.when(exists), self._checked(node, indices) as within:
            offset = indexer.offset(access, self._vectors.shifted(at, lane), within)
            build.assign(taken, indexer.tensors[access.tensor][offset])
        return taken

    def scatter(
        self, node: Node, access: Access, items: Buffer, indices: Sequence[Buffer], at: Indices
    ) -> None:
        build, vectors = self._build, self._vectors
        if access.is_vector(vectors.axis, vectors.width) and not self.is_by_lanes(access):
            with self._checked(node, [index[0] for index in indices]) as within:
                self._store(node, access, items, at, vectors, within)
            return
        with (
            build.loop("i", vectors.width, unroll=True) as lane,
            self._checked(node, [index[lane] for index in indices]) as within,
        ):
            item = build.registers("item", items.dtype, 1)
            build.assign(item[0], items[lane])
            self._store(node, access, item, vectors.shifted(at, lane), Vectors(None, 1), within)

    def _store(
        self,
        node: Node,
        access: Access,
        items: Buffer,
        at: Indices,
        vectors: Vectors,
        within: Sequence[Expression],
    ) -> None:
        if isinstance(node.op, Accumulate):
            memory = self._indexer.tensors[node.result].at(self._indexer.offset(access, at, within))
            self._build.do(ATOMICS[node.op.operator, items.dtype](vectors.width, memory, items))
        else:
            self._indexer.store(access, items, at, vectors, within)

    @contextmanager
    def _checked(self, node: Node, indices: Sequence[Expression]) -> Iterator[list[Expression]]:
        """Checks the indices, and is entered with them if they fall in this tile of the table."""
        assert isinstance(node.op, Take | Scatter)
        build, scalar, lookup = self._build, self._indexer.scalar, node.op.lookup
        table = node.operands[0] if isinstance(node.op, Take) else node.result
        inside, within = lift(True), []
        values = node.operands[-len(indices) :]
        for value, index, extent, start, dim in zip(
            values, indices, lookup.extents, lookup.starts, lookup.indexed, strict=True
        ):
            wide = convert(index, torch.int64)
            if not self._bounds[value].is_within(Bounds(0, extent - 1)):
                build.do(CheckIndex(wide, scalar(node, f"limit_{dim}", extent)))
            if table.shape[dim] != extent:
                index = build.let("row", wide - scalar(node, f"first_{dim}", start))
                inside &= (index >= 0) & (index < scalar(node, f"rows_{dim}", table.shape[dim]))
            within.append(index)
        with build.when(inside):
            yield within
