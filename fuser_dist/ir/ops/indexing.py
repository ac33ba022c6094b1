"""Loads and stores at computed positions.

Each op relates a table to items, and takes int64 indices of the items' shape. Table dimension `d`
either runs with the items' dimension `dims[d]`, or, where that is None, is looked up in the next
index. So `embedding` is `dims=(None, 2)` and `take_along_dim(x, index, 1)` is `dims=(0, None)`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import Op, Origin
from fuser_dist.ir.ops.reduce import identity, reduction_gradient
from fuser_dist.ir.ops.rules import labelled
from fuser_dist.ir.term import Term
from host_ir.program import Operator

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def indexed_dims(dims: Sequence[int | None]) -> list[int]:
    return [d for d, dim in enumerate(dims) if dim is None]


@dataclass(frozen=True)
class Lookup:
    """Where in a table, or in one tile of it, each item belongs."""

    dims: tuple[int | None, ...]
    extents: tuple[int, ...]
    """For each index, the whole table's extent. An index outside `range(extent)` is an error."""
    starts: tuple[int, ...]
    """For each index, where this tile starts. Items that belong to other tiles are skipped."""

    @classmethod
    def whole(cls, dims: Sequence[int | None], table: Shape) -> Lookup:
        extents = tuple(extent for extent, dim in zip(table, dims, strict=True) if dim is None)
        return cls(tuple(dims), extents, (0,) * len(extents))

    @property
    def indexed(self) -> list[int]:
        """The table's dimensions that are looked up, one for each index."""
        return indexed_dims(self.dims)

    @property
    def labels(self) -> list[Hashable]:
        return [("indexed", d) if dim is None else dim for d, dim in enumerate(self.dims)]

    def covers(self, table: Shape) -> bool:
        """Whether no item is skipped."""
        return self == Lookup.whole(self.dims, table)

    def at(self, origin: Origin) -> Lookup:
        starts = zip(self.starts, self.indexed, strict=True)
        return replace(self, starts=tuple(start + origin[d] for start, d in starts))

    def check(self, table: Value, items: Value, indices: Sequence[Value]) -> None:
        require(table.dtype == items.dtype, "table and items have one dtype")
        expected = [TensorType(items.shape, torch.int64)] * len(self.indexed)
        require([x.type for x in indices] == expected, "each index is int64, of the items' shape")
        require(len(self.dims) == table.ndim, "each dimension of the table has an entry")
        shared = {dim: table.shape[d] for d, dim in enumerate(self.dims) if dim is not None}
        require(len(shared) + len(indices) == table.ndim, "no dimension is shared twice")
        require(all(items.shape[dim] == n for dim, n in shared.items()), "shared extents agree")

    def offsets(self, tile: Shape, indices: Sequence[torch.Tensor]) -> torch.Tensor:
        """Each item's row-major offset in the tile, or the tile's size if it is elsewhere."""
        shape, device = indices[0].shape, indices[0].device
        offsets = torch.zeros((), dtype=torch.int64, device=device)
        inside = torch.ones((), dtype=torch.bool, device=device)
        lookups = zip(indices, self.extents, self.starts, strict=True)
        for dim, size in zip(self.dims, tile, strict=True):
            if dim is None:
                index, extent, start = next(lookups)
                # An index that is broadcast is worked on once, and not for each item.
                index = index[tuple(slice(None if stride else 1) for stride in index.stride())]
                if (wrong := index[(index < 0) | (index >= extent)]).numel():
                    raise IndexError(f"index {int(wrong[0])} is out of range for size {extent}")
                position = index - start
                inside = inside & (position >= 0) & (position < size)
            else:
                position = torch.arange(size, device=device).view(
                    size, *[1] * len(shape[dim + 1 :])
                )
            offsets = offsets * size + position
        return offsets.masked_fill_(~inside, math.prod(tile)).expand(shape)

    def __str__(self) -> str:
        return ",".join("index" if dim is None else str(dim) for dim in self.dims)


@dataclass(frozen=True)
class Take(Op):
    """`(table, *indices) -> items`. On a tile, items that belong to other tiles are zero."""

    lookup: Lookup

    def check(self, node: Node) -> None:
        self.lookup.check(node.operands[0], node.result, node.operands[1:])

    def factors(self, node: Node) -> FactorRule:
        items = [range(node.result.ndim)]
        operator: Operator = "max" if node.result.dtype == torch.bool else "sum"
        operands = [self.lookup.labels, *items * len(self.lookup.extents)]
        return labelled(node, operands, items, operator=operator)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        table, *indices = operands
        return [_with_spare(table)[self.lookup.offsets(table.shape, indices)].view(table.dtype)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (table, *indices), (g,), dims = node.operands, cotangents, self.lookup.dims
        assert g is not None
        if any(extent != 1 for dim, extent in enumerate(g.shape) if dim not in dims):
            wide = build.cast(g, widened(g.dtype))
            gradient = build.accumulate("sum", wide, indices, dims, table.shape)
            return [build.cast(gradient, g.dtype), *[None] * len(indices)]
        # One item for each row of the table: a comparison finds its place, in any kernel.
        spread = Term(build, build.rearrange(g, dims))
        for d, index in zip(self.lookup.indexed, indices, strict=True):
            here = build.elementwise("eq", build.iota(table.shape, d), build.rearrange(index, dims))
            spread = Term(build, here).where(spread, 0)
        return [spread.value, *[None] * len(indices)]

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        return Take(self.lookup.at(operands[0]))

    def __str__(self) -> str:
        return f"take[{self.lookup}]"


@dataclass(frozen=True)
class Put(Op):
    """`(table, items, *indices) -> table`, by plain stores. Of items with one place, one wins."""

    lookup: Lookup

    def check(self, node: Node) -> None:
        require(node.operands[0].type == node.result.type, "the result has the table's type")
        self.lookup.check(node.result, node.operands[1], node.operands[2:])

    def factors(self, node: Node) -> FactorRule:
        table, items = self.lookup.labels, range(node.operands[1].ndim)
        operands = [table, *[items] * (len(node.operands) - 1)]
        return labelled(node, operands, [table], [dim for dim in items if dim not in table])

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        table, items, *indices = operands
        flat = _with_spare(table)
        flat[self.lookup.offsets(table.shape, indices)] = items.view(flat.dtype)
        return [flat[:-1].view(table.dtype).view(table.shape)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (_, items, *indices), (g,) = node.operands, cotangents
        assert g is not None
        cleared = build.put(g, build.full(0, g.dtype, items.shape), indices, self.lookup.dims)
        return [cleared, build.take(g, indices, self.lookup.dims), *[None] * len(indices)]

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        return Put(self.lookup.at(results[0]))

    def __str__(self) -> str:
        return f"put[{self.lookup}]"


@dataclass(frozen=True)
class Accumulate(Op):
    """`(items, *indices) -> table`: each place gets the reduction of its items, or the identity."""

    operator: Operator
    lookup: Lookup

    def check(self, node: Node) -> None:
        self.lookup.check(node.result, node.operands[0], node.operands[1:])

    def factors(self, node: Node) -> FactorRule:
        items = [range(node.operands[0].ndim)] * len(node.operands)
        return labelled(node, items, [self.lookup.labels], operator=self.operator)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        (items, *indices), shape, dtype = operands, types[0].shape, types[0].dtype
        start, wide = identity(self.operator, dtype), widened(dtype)
        flat = torch.full((math.prod(shape) + 1,), start, dtype=wide, device=device)
        offsets = self.lookup.offsets(shape, indices).flatten()
        operator = {"max": "amax", "min": "amin"}.get(self.operator, self.operator)
        flat.scatter_reduce_(0, offsets, items.flatten().to(wide), operator)
        return [flat[:-1].view(shape).to(dtype)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (items, *indices), (g,), dims = node.operands, cotangents, self.lookup.dims
        assert g is not None

        def among_rivals(operator: Operator, x: Term) -> Term:
            table = build.accumulate(operator, x.value, indices, dims, node.result.shape)
            return Term(build, build.take(table, indices, dims))

        spread = Term(build, build.take(g, indices, dims))
        gradient = reduction_gradient(self.operator, Term(build, items), spread, among_rivals)
        return [gradient.value, *[None] * len(indices)]

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        return Accumulate(self.operator, self.lookup.at(results[0]))

    def __str__(self) -> str:
        return f"accumulate[{self.operator};{self.lookup}]"


def _with_spare(table: torch.Tensor) -> torch.Tensor:
    """A flat copy with one more zero, in a dtype that ATen can index."""
    flat = table.view(_SIGNED.get(table.dtype, table.dtype)).flatten()
    return torch.cat([flat, flat.new_zeros(1)])
