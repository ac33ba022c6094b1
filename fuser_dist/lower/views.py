"""Views whose extents, strides and offsets are expressions of a rank's coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Rearrange, Reshape, Slice
from fuser_dist.sharding.tiles import sharding_of
from host_ir.integers import Int, Variable, bounds, evaluate, is_multiple, substitute, variables
from host_ir.program import Buffer, View

Order = Sequence[int]
"""Dimensions, outermost first."""

ALIGNMENT = 16
"""The bytes in a wide load."""


def first(value: Int) -> int:
    """On the first rank in the first iteration, where tiles are largest."""
    return evaluate(value, dict.fromkeys(variables(value), 0))


def product(extents: Sequence[Int]) -> Int:
    total: Int = 1
    for extent in extents:
        total = total * extent
    return total


@dataclass(frozen=True, eq=False)
class Padded(Buffer):
    """Has room that belongs to no value at the end of some dimensions, up to an aligned extent."""

    dims: tuple[tuple[Int, Int], ...]
    """The extent and stride of each."""
    unit: int
    """Of which the aligned extents are multiples."""


def unit_of(dtype: torch.dtype) -> int:
    """The elements in a wide load."""
    return ALIGNMENT // dtype.itemsize


def dense(
    name: str,
    dtype: torch.dtype,
    shape: Sequence[Int],
    order: Order,
    padded: Order = (),
    unit: int | None = None,
) -> View:
    """A view of a buffer of its own, with room to make the extents of `padded` multiples of `unit`.
    By default that is a wide load."""
    unit = unit or unit_of(dtype)
    strides: list[Int] = [1] * len(shape)
    size: Int = 1
    padded = [dim for dim in padded if first(shape[dim]) > 1]
    for dim in reversed(order):
        # An extent that is 0 or 1 would only make the strides outside it harder to compare.
        extent = shape[dim] if bounds(shape[dim])[1] > 1 else 1
        if dim in padded and not is_multiple(extent, unit):
            # A long row that is padded anyway may as well fill whole cache lines.
            step = 8 * unit if size == 1 and first(extent) >= 32 * unit else unit
            extent = -(-first(extent) // step) * step
        strides[dim], size = size, size * extent
    dims = tuple((shape[dim], strides[dim]) for dim in padded)
    buffer = Padded(name, dtype, size, dims, unit) if dims else Buffer(name, dtype, size)
    return View(buffer, tuple(shape), tuple(strides))


def has_room(view: View, dim: int, unit: int) -> bool:
    """Whether a kernel may run past the end of a dimension, to the next multiple of `unit`."""
    buffer = view.buffer
    if not isinstance(buffer, Padded) or buffer.unit % unit:
        return False
    return (view.shape[dim], view.strides[dim]) in buffer.dims


def fresh(
    value: Value, order: Order | None = None, padded: Order = (), unit: int | None = None
) -> View:
    order = range(value.ndim) if order is None else order
    return dense(value.name, value.dtype, sharding_of(value).tile, order, padded, unit)


def argument(value: Value, strides: Sequence[int] | None) -> View:
    """Where a caller's tensor lies."""
    if strides is None or 0 in value.shape:
        return fresh(value)
    size = 1 + sum((n - 1) * stride for n, stride in zip(value.shape, strides, strict=True))
    return View(Buffer(value.name, value.dtype, size), value.shape, tuple(strides))


def passed_on(value: Value, view: View) -> View:
    """One program's view as an argument of the next, whose buffer starts at its first element."""
    return View(replace(view.buffer, name=value.name), view.shape, view.strides)


def order_of(view: View) -> list[int]:
    """Dimensions that do not move through memory come first."""
    moving = [dim for dim in proper(view) if view.strides[dim] != 0]
    still = [dim for dim in range(len(view.shape)) if dim not in moving]
    return still + sorted(moving, key=lambda dim: -first(view.strides[dim]))


def proper(view: View, dims: Order | None = None) -> list[int]:
    """Those of `dims` that have more than one element on some rank."""
    dims = range(len(view.shape)) if dims is None else dims
    return [dim for dim in dims if bounds(view.shape[dim])[1] > 1]


def merged(view: View, dims: Order) -> tuple[Int, Int] | None:
    """The extent and the stride of `dims` taken as one, if they lie so."""
    moving = proper(view, dims)
    for outer, inner in itertools.pairwise(moving):
        if view.strides[outer] != view.strides[inner] * view.shape[inner]:
            return None
    return product([view.shape[dim] for dim in dims]), view.strides[moving[-1]] if moving else 1


def same(a: View, b: View) -> bool:
    """Whether two views of one shape are the same elements."""
    moves_alike = all(a.strides[dim] == b.strides[dim] for dim in proper(a))
    return a.buffer is b.buffer and a.offset == b.offset and moves_alike


def is_dense(view: View, order: Order) -> bool:
    whole = merged(view, order)
    return whole is not None and whole[1] == 1


def is_distinct(view: View) -> bool:
    """Whether it is plain to see that no two of its elements share memory."""
    reach = 1
    for dim in sorted(proper(view), key=lambda dim: first(view.strides[dim])):
        if first(view.strides[dim]) < reach:
            return False
        reach += first(view.strides[dim]) * (first(view.shape[dim]) - 1)
    return True


def narrowed(view: View, dim: int, start: Int, length: Int, step: int = 1) -> View:
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = length, strides[dim] * step
    return View(view.buffer, tuple(shape), tuple(strides), view.offset + start * view.strides[dim])


def substituted(view: View, bindings: Mapping[Variable, Int]) -> View:
    shape, strides = (
        tuple(substitute(n, bindings) for n in each) for each in (view.shape, view.strides)
    )
    return View(view.buffer, shape, strides, substitute(view.offset, bindings))


def through(node: Node, view: View) -> View | None:
    """The result of a view op on an operand that lies in `view`, unless it needs a copy."""
    shape = sharding_of(node.result).tile
    match node.op:
        case Rearrange(dims):
            strides = tuple(0 if dim is None else view.strides[dim] for dim in dims)
            return replace(view, shape=shape, strides=strides)
        case Slice(dim, start, _, step):
            return narrowed(view, dim, start, shape[dim], step)
    return reshaped(view, shape)


def back_through(node: Node, view: View) -> View | None:
    """Where the operand of a view op must lie for its result to be `view`."""
    (operand,) = node.operands
    shape = sharding_of(operand).tile
    if isinstance(node.op, Rearrange) and all(
        node.op.dims[dim] is not None for dim in proper(view)
    ):
        dims = node.op.dims
        strides = tuple(
            view.strides[dims.index(d)] if d in dims else 1 for d in range(operand.ndim)
        )
        is_whole = product(shape) == product(view.shape)
        return replace(view, shape=shape, strides=strides) if is_whole else None
    return reshaped(view, shape) if isinstance(node.op, Reshape) else None


def reshaped(view: View, shape: Sequence[Int]) -> View | None:
    """Dimensions are matched from the inside, in runs that hold as many elements on either side."""
    strides: list[Int] = [1] * len(shape)
    olds, news = proper(view), [dim for dim, n in enumerate(shape) if bounds(n)[1] > 1]
    if 0 in map(first, shape):
        return replace(view, shape=tuple(shape), strides=tuple(strides))
    while olds and news:
        old, new = [olds.pop()], [news.pop()]
        while (have := _count(view.shape, old)) != (want := _count(shape, new)):
            dims, run = (olds, old) if have < want else (news, new)
            if not dims:
                return _reshaped_whole(view, shape)
            run.insert(0, dims.pop())
        if (whole := merged(view, old)) is None:
            return None
        if whole[0] != product([shape[dim] for dim in new]):
            return _reshaped_whole(view, shape)
        for position, dim in enumerate(new):
            strides[dim] = whole[1] * product([shape[inner] for inner in new[position + 1 :]])
    if olds or news:
        return _reshaped_whole(view, shape)
    return replace(view, shape=tuple(shape), strides=tuple(strides))


def _reshaped_whole(view: View, shape: Sequence[Int]) -> View | None:
    """Uneven extents may be equal on every rank without being the same expression."""
    if not is_dense(view, range(len(view.shape))):
        return None
    strides = tuple(product(shape[dim + 1 :]) for dim in range(len(shape)))
    return replace(view, shape=tuple(shape), strides=strides)


def _count(shape: Sequence[Int], dims: Order) -> int:
    return math.prod(first(shape[dim]) for dim in dims)
