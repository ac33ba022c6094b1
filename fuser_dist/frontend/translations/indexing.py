"""Lookups and scatters, all as `Take`, `Put` and `Accumulate`.

Only `x[index]` counts a negative index from the end; in the others it is out of range, as in torch.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch._prims_common import is_expandable_to

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import broadcast_shapes
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Shape, Value
from fuser_dist.ir.ops import Slice
from fuser_dist.ir.ops.reduce import COMBINERS
from fuser_dist.ir.term import Scalar, Term
from host_ir.program import Operator

_OPERATORS: dict[str, Operator] = {"sum": "sum", "add": "sum", "mean": "sum", "prod": "prod"}
_OPERATORS |= {"multiply": "prod", "amax": "max", "amin": "min"}


@dataclass(frozen=True)
class Places:
    """Where in a table the items of some shape belong."""

    table: Term
    shape: Shape
    indices: Sequence[Value]
    dims: Sequence[int | None]

    @staticmethod
    def at(table: Term, indices: dict[int, Term]) -> Places:
        """NumPy's rule: the indices' dimensions replace the indexed ones if those are adjacent,
        and otherwise come first."""
        build, first = table.build, min(indices)
        inner = broadcast_shapes(index.shape for index in indices.values())
        others = [dim for dim in range(table.ndim) if dim not in indices]
        start = first if max(indices) - first < len(indices) else 0
        extents = [table.shape[dim] for dim in others]
        shape = (*extents[:start], *inner, *extents[start:])
        free = [*range(start), *range(start + len(inner), len(shape))]
        spread = [
            build.unsqueeze(build.broadcast(index.to(torch.int64).value, inner), free)
            for index in indices.values()
        ]
        dims = [None if dim in indices else free[others.index(dim)] for dim in range(table.ndim)]
        return Places(table, shape, [build.broadcast(index, shape) for index in spread], dims)

    @staticmethod
    def along(table: Term, dim: int, index: Term) -> Places:
        dims = [None if each == dim else each for each in range(table.ndim)]
        return Places(table, index.shape, [index.to(torch.int64).value], dims)

    def take(self) -> Term:
        build = self.table.build
        return Term(build, build.take(self.table.value, self.indices, self.dims))

    def put(self, items: Term) -> Term:
        build = self.table.build
        spread = build.broadcast(items.to(self.table.dtype).value, self.shape)
        return Term(build, build.put(self.table.value, spread, self.indices, self.dims))

    def accumulate(self, operator: Operator, items: Term) -> Term:
        build = self.table.build
        spread = build.broadcast(items.value, self.shape)
        return Term(
            build, build.accumulate(operator, spread, self.indices, self.dims, self.table.shape)
        )

    def reduce(self, name: str, items: Term, include_self: bool = True) -> Term | None:
        operator, wide, build = _OPERATORS[name], widened(self.table.dtype), self.table.build
        if wide.is_complex or (
            operator in ("max", "min") and wide.is_floating_point and include_self
        ):
            # The table's element shares a tie's gradient with all the items, not half and half.
            return None if wide.is_complex else self._reduce_with_table(operator, items)
        table, total = self.table.to(wide), self.accumulate(operator, items.to(wide))
        count = self.accumulate("sum", Term(build, build.full(1, torch.int32)))
        if include_self:
            total = table.apply(COMBINERS[operator], total)
        if name == "mean":
            divisor = (count + 1 if include_self else count.apply("maximum", 1)).to(wide)
            total = total.apply("div" if wide.is_floating_point else "floor_divide", divisor)
        return total if include_self else (count > 0).where(total, table)

    def _reduce_with_table(self, operator: Operator, items: Term) -> Term:
        build, wide = self.table.build, widened(self.table.dtype)
        table, spread = (
            self.table.to(wide),
            Term(build, build.broadcast(items.to(wide).value, self.shape)),
        )
        best = table.apply(COMBINERS[operator], self.accumulate(operator, spread)).detach()
        own = table.apply("eq", best)
        wins = spread.apply("eq", Places(best, self.shape, self.indices, self.dims).take())
        # Zero, with the gradient of the winners' mean.
        pull = own.where(_slope(table), 0) + self.accumulate("sum", wins.where(_slope(spread), 0))
        return best + pull / (own.to(wide) + self.accumulate("sum", wins.to(wide))).apply(
            "maximum", 1
        )


def _slope(x: Term) -> Term:
    """Zero, whose gradient by `x` is one."""
    return Term(x.build, x.build.full(0, x.dtype, x.shape)).with_gradient_of(x)


def _vector(x: Term) -> Term:
    """Torch indexes a tensor of no dimensions as one of a single element."""
    return x if x.ndim else Term(x.build, x.build.unsqueeze(x.value, [0]))


def _corner(x: Term, shape: Shape, but: int | None = None) -> Term:
    value = x.value
    for dim, extent in enumerate(shape):
        value = value if dim == but else x.build.slice(value, dim, 0, extent)
    return Term(x.build, value)


def _along(x: Term, dim: int, index: Term) -> Places:
    """The index may be smaller than the table in the other dimensions, and then reads a slice."""
    x, index = _vector(x), _vector(index)
    return Places.along(_corner(x, index.shape, but=dim % x.ndim), dim % x.ndim, index)


def _selected(x: Term, dim: int, index: Term) -> Places:
    return Places.at(_vector(x), {dim % max(x.ndim, 1): _vector(index)})


def _result(call: Call, x: Term | None) -> Value | None:
    return None if x is None else call.build.reshape(x.value, call.shape)


@translates("gather", computes=False)
def gather(call: Call, x: Term, dim: int, index: Term) -> Value | Term | None:
    return _result(call, _along(x, dim, index).take()) if 0 not in index.shape else None


@translates("take_along_dim", computes=False)
def take_along_dim(call: Call, x: Term, index: Term, dim: int | None) -> Term | None:
    if dim is None:
        return None
    build, dim = call.build, dim % x.ndim
    table = build.broadcast(x.value, (*call.shape[:dim], x.shape[dim], *call.shape[dim + 1 :]))
    index = _from_the_start(index, x.shape[dim])
    return Places.along(
        call.term(table), dim, call.term(build.broadcast(index.value, call.shape))
    ).take()


@translates("index_select", computes=False)
def index_select(call: Call, x: Term, dim: int, index: Term) -> Value | None:
    return _result(call, _selected(x, dim, index).take())


@translates("embedding")
def embedding(
    call: Call, weight: Term, index: Term, padding: int, by_count: bool, _: bool
) -> Term | None:
    if by_count:
        return None
    rows = Places.at(weight, {0: index}).take()
    if padding < 0:
        return rows
    padded = call.build.unsqueeze(index.apply("eq", padding).value, [index.ndim])
    return call.term(padded).where(rows.detach(), rows)


def _from_the_start(index: Term, extent: int) -> Term:
    index = index.to(torch.int64)
    return (index < 0).where(index + extent, index)


def _indexed(x: Term, indices: Sequence[Term | None]) -> Places:
    given = {dim: index for dim, index in enumerate(indices) if index}
    if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
        raise Unsupported("a boolean mask decides how many elements are meant")
    return Places.at(x, {dim: _from_the_start(index, x.shape[dim]) for dim, index in given.items()})


@translates("index _unsafe_index", computes=False)
def index(call: Call, x: Term, indices: Sequence[Term | None]) -> Term:
    return _indexed(x, indices).take()


@translates("index_put _unsafe_index_put", computes=False)
def index_put(
    call: Call, x: Term, indices: Sequence[Term | None], items: Term, adds: bool
) -> Term | None:
    *before, mask = indices
    if (
        mask
        and mask.dtype == torch.bool
        and not any(before)
        and set(items.shape) <= {1}
        and not adds
    ):
        after = range(mask.ndim, x.ndim - len(before))
        item = call.term(call.build.reshape(items.to(x.dtype).value, ()))
        return call.term(call.build.unsqueeze(mask.value, after)).where(item, x)
    places = _indexed(x, indices)
    # Fake tensors do not check this. ATen raises eager's error.
    if not is_expandable_to(items.shape, (*[1] * (items.ndim - len(places.shape)), *places.shape)):
        return None
    items = call.term(
        call.build.squeeze(items.value, range(max(items.ndim - len(places.shape), 0)))
    )
    return places.reduce("sum", items) if adds else places.put(items)


@translates("scatter scatter_reduce", computes=False)
def scatter(
    call: Call,
    x: Term,
    dim: int,
    index: Term,
    source: Term | Scalar,
    reduce: str | None = None,
    include_self: bool = True,
) -> Value | Term | None:
    if 0 in index.shape:
        return x
    places = _along(x, dim, index)
    items = (
        _corner(_vector(source), places.shape)
        if isinstance(source, Term)
        else call.tensor(source, x.dtype)
    )
    corner = places.reduce(reduce, items, include_self) if reduce else places.put(items)
    return _result(call, corner and _with_corner(_vector(x), corner.to(x.dtype)))


@translates("scatter_add")
def scatter_add(call: Call, x: Term, dim: int, index: Term, source: Term) -> Value | Term | None:
    return scatter(call, x, dim, index, source, "sum")


def _with_corner(whole: Term, corner: Term) -> Term:
    build = whole.build
    for dim, extent in enumerate(corner.shape):
        if extent < whole.shape[dim]:
            band = _with_corner(Term(build, build.slice(whole.value, dim, 0, extent)), corner)
            return Term(build, Slice(dim, 0, extent).put(build, whole.value, band.value))
    return corner


@translates("index_add")
def index_add(
    call: Call, x: Term, dim: int, index: Term, source: Term, alpha: Scalar
) -> Value | None:
    items = source if alpha == 1 else source.to(widened(x.dtype)) * alpha
    return _result(call, _selected(x, dim, index).reduce("sum", items))


@translates("index_copy", computes=False)
def index_copy(call: Call, x: Term, dim: int, index: Term, source: Term) -> Value | None:
    return _result(call, _selected(x, dim, index).put(source))


@translates("one_hot")
def one_hot(call: Call, index: Term, classes: int) -> Term:
    """Looked up among the classes' numbers, so that one out of range is an error."""
    numbers = call.term(call.build.iota(call.shape[-1:]))
    found = Places.at(numbers, {0: index}).take()
    return call.term(call.build.unsqueeze(found.value, [index.ndim])).apply("eq", numbers)
