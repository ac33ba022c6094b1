"""Sizes, views, concatenation and padding."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from fuser_dist.errors import FuserError
from fuser_dist.ir.builder import rounded
from fuser_dist.nvfuser import checks
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import Size, like, scalar, sizes, type_of
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.strides import memory_order
from fuser_dist.nvfuser.tensor_view import Number, Scalar, TensorView


@op
def size(arg: TensorView, dim: int) -> Scalar:
    return arg.size(dim)


@op
def shape(arg: TensorView) -> list[Scalar]:
    return arg.shape()


@op
def set_(arg: TensorView) -> TensorView:
    return like(arg, torch.clone)


op(set_, "segment_set")


@op
def stride_order(arg: TensorView, stride_order: Sequence[int]) -> TensorView:
    result = set_(arg)
    result.memory_order = memory_order(stride_order, arg.ndim) if stride_order else None
    return result


@op
def permute(arg: TensorView, dims: Sequence[int]) -> TensorView:
    return like(arg, torch.permute, checks.permutation(dims, arg.ndim))


@op
def reshape(arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
    return TensorView(arg.type, len(new_shape), torch.reshape, (arg, sizes(new_shape, least=-1)))


@op
def broadcast(arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
    index = tuple(None if is_new else slice(None) for is_new in is_broadcast_dim)
    if len(index) - index.count(None) != arg.ndim:
        raise FuserError(f"{is_broadcast_dim} does not keep {arg.ndim} dimensions")
    return TensorView(arg.type, len(index), lambda x: x[index], (arg,))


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
    result = TensorView(arg.type, len(shape), torch.Tensor.expand, (arg, sizes(shape, least=-1)))
    result.unexpanded = arg.unexpanded or arg
    return result


@op
def squeeze(arg: TensorView, dims: Sequence[int], squeeze_expanded: bool = False) -> TensorView:
    dims = sorted(checks.dimensions(dims, arg.ndim))

    def squeezed(x: torch.Tensor) -> torch.Tensor:
        for dim in reversed(dims):
            if x.shape[dim] != 1 and not (squeeze_expanded and x.stride(dim) == 0):
                raise FuserError(f"dimension {dim} has the extent {x.shape[dim]}, not 1")
            x = x.select(dim, 0)
        return x

    result = TensorView(arg.type, arg.ndim - len(dims), squeezed, (arg,))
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
    return like(arg, lambda x, *bounds: x[tuple(map(slice, *bounds))], starts, ends, steps)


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
        return functools.reduce(torch.add, parts)

    return like(tensors[0], joined, *tensors[1:])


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
        return torch.constant_pad_nd(x, widths, rounded(fill or 0, x.dtype))

    return like(arg, padded, sizes(pad_widths), value)


@op
def triu(arg: TensorView, diagonal: Size = 0) -> TensorView:
    if arg.ndim < 2:
        raise FuserError(f"it takes a tensor of at least 2 dimensions, not {arg.ndim}")
    return like(arg, torch.triu, *sizes([diagonal]))
