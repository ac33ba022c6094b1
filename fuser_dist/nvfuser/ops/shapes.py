"""Sizes, views, concatenation and padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fuser_dist.errors import FuserError
from fuser_dist.ir.builder import rounded
from fuser_dist.nvfuser import checks
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.fusion import in_order
from fuser_dist.nvfuser.ops.operands import (
    Operand,
    Size,
    all_but,
    computed_in,
    like,
    scalar,
    sizes,
    type_of,
)
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.strides import memory_order
from fuser_dist.nvfuser.tensor_view import Dimension, Number, Scalar, TensorView, Val


@op
def size(arg: TensorView, dim: int) -> Scalar:
    return arg.size(dim)


@op
def shape(arg: TensorView) -> list[Scalar]:
    return arg.shape()


@op
def set_(arg: Operand) -> Val:
    if isinstance(arg, TensorView):
        return _copy(arg)
    return Scalar(type_of(arg), lambda number: number, (arg,))


op(set_, "segment_set")


@op
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    result = _copy(arg)
    result.memory_order = memory_order(stride_order, arg.ndim) if stride_order else None
    return result


@op
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    dims = checks.permutation(dims, arg.ndim)
    return like(arg, torch.permute, dims).follows(arg, dims)


@op
def reshape(arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
    return TensorView(arg.type, len(new_shape), torch.reshape, (arg, sizes(new_shape, least=-1)))


@op
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    index = tuple(None if is_new else slice(None) for is_new in is_broadcast_dim)
    if len(index) - index.count(None) != arg.ndim:
        raise FuserError(f"{is_broadcast_dim} does not keep {arg.ndim} dimensions")
    old = iter(range(arg.ndim))
    result = TensorView(arg.type, len(index), lambda x: x[index], (arg,))
    result.holds_integers = arg.holds_integers
    return result.follows(arg, [None if is_new else next(old) for is_new in is_broadcast_dim])


@op
def broadcast_in_dim(
    arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
) -> TensorView:
    kept = checks.dimensions(broadcast_dims, len(shape))
    if kept != sorted(kept) or len(kept) != arg.ndim:
        raise FuserError(f"broadcast_dims must be {arg.ndim} ascending places, not {kept}")
    if len(shape) > arg.ndim:
        arg = broadcast(arg, [dim not in kept for dim in range(len(shape))])
    return expand(arg, shape)


@op
def expand(arg: TensorView, shape: Sequence[Size]) -> TensorView:
    extents = sizes(shape, least=-1)
    if len(extents) < arg.ndim:
        raise FuserError(f"it takes at least {arg.ndim} sizes, not {len(extents)}")
    if len(extents) > arg.ndim:
        arg = broadcast(arg, [True] * (len(extents) - arg.ndim) + [False] * arg.ndim)
    result = like(arg, torch.Tensor.expand, extents)
    result.unexpanded, result.holds_integers = arg.unexpanded or arg, arg.holds_integers
    return result.follows(arg, range(arg.ndim))


@op
def squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    """nvFuser prints a reduction of an expanded axis as a squeeze with `squeeze_expanded`."""
    dims = sorted(checks.dimensions(dims, arg.ndim))

    def squeezed(x: torch.Tensor, repeats: Sequence[bool]) -> torch.Tensor:
        for dim, is_repeated in reversed(list(zip(dims, repeats, strict=True))):
            if x.shape[dim] != 1 and not is_repeated:
                raise FuserError(f"dimension {dim} has the extent {x.shape[dim]}, not 1")
            x = x.select(dim, 0)
        return x

    repeats = [squeeze_expanded and _repeats(arg, dim) for dim in dims]
    result = TensorView(arg.type, arg.ndim - len(dims), squeezed, (arg, repeats))
    result.follows(arg, [dim for dim in range(arg.ndim) if dim not in dims])
    flags = {"squeeze_expanded": True} if squeeze_expanded else {}
    result.spell("ops.squeeze", arg, dims=dims, **flags)
    return result


@op
def slice_(
    arg: TensorView,
    start_indices: Sequence[Size],
    end_indices: Sequence[Size],
    strides: Sequence[Size] | None = None,
    manual_normalization: bool = False,
) -> TensorView:
    """Bounds are clamped whether or not the user has promised that they need not be."""
    starts, ends = sizes(start_indices, least=0), sizes(end_indices)
    steps = sizes([1] * arg.ndim if strides is None else strides, least=1)
    if not len(starts) == len(ends) == len(steps) == arg.ndim:
        raise FuserError(f"it takes a start, an end and a stride for each of {arg.ndim} dimensions")
    for start, end in zip(starts, ends, strict=True):
        if isinstance(start, int) and isinstance(end, int) and end < start:
            raise FuserError(f"a slice that starts at {start} cannot end at {end}")
    result = like(arg, lambda x, *bounds: x[tuple(map(slice, *bounds))], starts, ends, steps)
    return result.follows(arg, range(arg.ndim))


@op
def cat(tensors: Sequence[TensorView], dim: int = 0, manual_padding: bool = False) -> TensorView:
    """With `manual_padding` each part is already in its place among zeros."""
    if not isinstance(tensors, list) or not all(isinstance(x, TensorView) for x in tensors):
        raise TypeError("it takes a list of tensors")
    if len({(x.type, x.ndim) for x in tensors}) != 1:
        raise FuserError("it takes at least one tensor, all of one type and number of dimensions")
    dim = checks.dimension(dim, tensors[0].ndim)

    def joined(*parts: torch.Tensor) -> torch.Tensor:
        if not manual_padding:
            return torch.cat(parts, dim)
        if len({x.shape for x in parts}) > 1:
            raise FuserError("with manual_padding each part has the shape of the result")
        dtype = parts[0].dtype
        return functools.reduce(torch.add, (x.to(computed_in(dtype)) for x in parts)).to(dtype)

    result = like(tensors[0], joined, *tensors[1:])
    for x in tensors:
        result.follows(x, all_but(x.ndim, dim))
    return result


@op
def pad(
    arg: TensorView, pad_widths: Sequence[Size], value: Scalar | Number | None = None
) -> TensorView:
    """The widths come in pairs from the last dimension on, and negative ones cut."""
    if len(pad_widths) % 2 or len(pad_widths) > 2 * arg.ndim:
        raise FuserError(f"it takes up to {arg.ndim} pairs of widths, not {len(pad_widths)} widths")
    if value is not None:
        kind = type_of(scalar(value))
        is_fraction = kind.is_floating_point and not arg.type.is_floating_point
        if kind.is_complex != arg.type.is_complex or is_fraction:
            raise FuserError(f"{arg.dtype()} cannot be padded with {DataType(kind)}")

    def padded(x: torch.Tensor, widths: Sequence[int], fill: Number | None) -> torch.Tensor:
        for extent, before, after in zip(x.shape[::-1], widths[::2], widths[1::2], strict=False):
            if extent + min(before, 0) + min(after, 0) < 0:
                raise FuserError(f"the widths {before} and {after} cut more than {extent} elements")
        return torch.constant_pad_nd(x, widths, rounded(0 if fill is None else fill, x.dtype))

    widths = sizes(pad_widths)
    changed = (arg.ndim - 1 - place // 2 for place, width in enumerate(widths) if width != 0)
    return like(arg, padded, widths, value).follows(arg, all_but(arg.ndim, *changed))


@op
def triu(arg: TensorView, diagonal: Size = 0) -> TensorView:
    if arg.ndim < 2:
        raise FuserError(f"it takes a tensor of at least 2 dimensions, not {arg.ndim}")
    return like(arg, torch.triu, *sizes([diagonal]))


def _copy(arg: TensorView) -> TensorView:
    return like(arg, torch.clone).follows(arg, range(arg.ndim))


def _repeats(arg: TensorView, dim: int) -> Scalar:
    """Whether the tensor is the same all along this dimension, by its shape and its strides or by
    those of what it is computed from."""

    def sources(dimension: Dimension) -> list[Dimension]:
        view, dim = dimension
        return view.sources[dim]

    dimensions = in_order([(arg, dim)], needs=sources)

    def repeats(tensors: Sequence[torch.Tensor]) -> bool:
        known: dict[Dimension, bool] = {}
        for (view, dim), x in zip(dimensions, tensors, strict=True):
            inherits = bool(view.sources[dim]) and all(known[each] for each in view.sources[dim])
            known[view, dim] = inherits or x.shape[dim] == 1 or x.stride(dim) == 0
        return known[dimensions[-1]]

    return Scalar(torch.bool, repeats, ([view for view, _ in dimensions],))
