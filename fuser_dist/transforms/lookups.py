"""The rewrites of lookups and scatters."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

from fuser_dist.ir.graph import Shape, Value
from fuser_dist.ir.ops import Accumulate, Elementwise, Rearrange, Reshape, Take
from fuser_dist.ir.ops.indexing import Lookup, indexed_dims
from fuser_dist.transforms.repeats import repeated_dims, with_repeats, without_repeats
from fuser_dist.transforms.rewriter import DEPTH, Rewriter, is_exact, permutes

_MOST_GROWTH = 1.25
"""Of a lookup's items over its table, if each item is to be computed anew."""


class LookupMover(Rewriter):
    def _looked_up_early(self, lookup: Lookup, table: Value, *indices: Value) -> Value | None:
        """A few items of an elementwise result are computed from as few of its operands. So are
        about as many, as in a flip or a pad, if that saves storing the table."""
        items, entries = math.prod(indices[0].shape), math.prod(table.shape)
        is_near = items <= _MOST_GROWTH * entries and not self.is_sharded
        if items < entries or (is_near and self._need_not_be_stored(table, lookup.indexed)):
            return self._taken(table, indices, lookup.dims, DEPTH)
        match self._made_by(table):
            case Elementwise("cast"), (narrow,) if is_exact(narrow.dtype, table.dtype):
                return self._taken(table, indices, lookup.dims, 1)
        return None

    def _need_not_be_stored(self, table: Value, indexed: Collection[int]) -> bool:
        """Whether all its users can compute it, from no more bytes than it has."""
        tables = self._tables_behind(table, indexed, DEPTH)
        read = sum(x.type.nbytes for x in tables if not self._is_broadcast(x))
        ops = [user and user.op for user in self.users[table]]
        can_compute = all(isinstance(op, Elementwise | Take | Accumulate) for op in ops)
        return read <= table.type.nbytes and can_compute

    def _tables_behind(self, table: Value, indexed: Collection[int], depth: int) -> set[Value]:
        """Those that a lookup is in, once it has passed the elementwise ops."""
        if repeated_dims(self.producers, [table]).issuperset(indexed):
            return set()
        match self._made_by(table) if depth else None:
            case Elementwise(), operands:
                return {y for x in operands for y in self._tables_behind(x, indexed, depth - 1)}
            case Rearrange(order), (y,) if permutes(order, y) and y in self.producers:
                return self._tables_behind(y, [order[dim] or 0 for dim in indexed], depth - 1)
        return {table}

    def _is_broadcast(self, x: Value) -> bool:
        return any(x.shape[dim] > 1 for dim in repeated_dims(self.producers, [x]))

    def _taken(
        self, table: Value, indices: Sequence[Value], dims: Sequence[int | None], depth: int
    ) -> Value:
        indexed = indexed_dims(dims)
        match self._made_by(table) if depth else None:
            # With no table left, nothing would check the indices.
            case Elementwise(), operands if self._tables_behind(table, indexed, depth):
                return self._again(
                    table, [self._items(x, indices, dims, depth - 1) for x in operands]
                )
            case Rearrange(order), (y,) if permutes(order, y) and y in self.producers:
                places = [order.index(dim) for dim in range(y.ndim)]
                moved = [indices[indexed.index(place)] for place in places if place in indexed]
                return self._taken(y, moved, [dims[place] for place in places], depth - 1)
            case Reshape(), (y,):
                if items := self._taken_unmerged(y, table.shape, indices, dims, depth - 1):
                    return items
        return self.take(table, indices, dims)

    def _items(
        self, table: Value, indices: Sequence[Value], dims: Sequence[int | None], depth: int
    ) -> Value:
        """Of an operand, which need not be looked up in if all its entries are the same."""
        shape = indices[0].shape
        if not repeated_dims(self.producers, [table]).issuperset(indexed_dims(dims)):
            return self._taken(table, indices, dims, depth)
        places = [dims.index(dim) if dim in dims else None for dim in range(len(shape))]
        view, (distinct,) = self.producers[table].op, self.producers[table].operands
        assert isinstance(view, Rearrange)
        return self.rearrange(distinct, [x if x is None else view.dims[x] for x in places], shape)

    def _taken_unmerged(
        self,
        table: Value,
        merged: Shape,
        indices: Sequence[Value],
        dims: Sequence[int | None],
        depth: int,
    ) -> Value | None:
        """A lookup in the reshape of `table` to `merged`, if that merges only the rows of a matrix
        and there is an item for each, as in a loss over `logits.view(-1, classes)`."""
        node = self.producers.get(table)
        is_computed = node is not None and isinstance(node.op, Elementwise)
        if not is_computed or tuple(dims) != (0, None) or table.shape[-1:] != merged[1:]:
            return None
        shape, rows = indices[0].shape, table.shape[:-1]
        index = self.reshape(indices[0], (*rows, *shape[1:]))
        return self.reshape(self._taken(table, [index], [*range(len(rows)), None], depth), shape)

    def _accumulated_once(self, op: Accumulate, shape: Shape, *operands: Value) -> Value | None:
        """Columns that all get the same items at the same places, as a count does, are one."""
        columns = repeated_dims(self.producers, operands).intersection(op.lookup.dims)
        if all(operands[0].shape[dim] == 1 for dim in columns):
            return None
        items, *indices = (without_repeats(self, x, columns) for x in operands)
        narrow = Narrowed.of(op.lookup, shape, columns)
        totals = self.accumulate(op.operator, items, indices, narrow.dims, narrow.shape)
        return with_repeats(self, totals, narrow.dropped, shape)


class Narrowed(NamedTuple):
    """A table without the dimensions that run with some of the items'."""

    dims: list[int | None]
    """As in `Lookup`, for items that lack those too."""
    shape: Shape
    dropped: list[int]

    @staticmethod
    def of(lookup: Lookup, table: Shape, columns: Collection[int]) -> Narrowed:
        kept = [place for place, dim in enumerate(lookup.dims) if dim not in columns]
        dims = [lookup.dims[place] for place in kept]
        return Narrowed(
            [dim if dim is None else dim - sum(x < dim for x in columns) for dim in dims],
            tuple(table[place] for place in kept),
            [place for place in range(len(table)) if place not in kept],
        )
