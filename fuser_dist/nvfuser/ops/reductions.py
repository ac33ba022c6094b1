"""Reductions, scans and sorts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch

from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.nvfuser.checks import dimension, dimensions, integer, torch_dtype
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import Size, all_but, computed_in, like, several, size
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

Dims = int | Sequence[int] | None
Function = Callable[..., torch.Tensor]


def _product(x: torch.Tensor, dims: Sequence[int], keepdim: bool) -> torch.Tensor:
    for dim in sorted(dims, reverse=True):
        x = x.prod(dim, keepdim)
    return x


def _accumulated(dtype: torch.dtype) -> torch.dtype:
    return dtype if is_inexact(dtype) else torch.int64


def _register(name: str, function: Function, usual: Callable[[torch.dtype], torch.dtype]) -> None:
    def reduce(
        arg: TensorView,
        dims: Dims | DataType = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
        *,
        dim: int | None = None,
    ) -> TensorView:
        """Without dimensions it reduces them all, and the dtype may then come second."""
        if isinstance(dims, DataType):
            dtype = dims
            dims = None
        reduced = _listed(arg, dims if dim is None else dim)
        type = usual(arg.type) if dtype in (None, DataType.Null) else torch_dtype(dtype)
        result = _reduction(function, arg, reduced, keepdim, type, type)
        flags = {"keepdim": True} if keepdim else {}
        result.spell(f"ops.{name}", arg, dims=reduced, **flags, dtype=DataType(type))
        return result

    op(reduce, name)


_register("sum", torch.sum, _accumulated)
_register("prod", _product, _accumulated)
_register("max", torch.amax, lambda dtype: dtype)
_register("min", torch.amin, lambda dtype: dtype)


@op
def var(
    arg: TensorView, dims: Dims = None, correction: int = 1, keepdim: bool = False
) -> TensorView:
    variance, dtype = partial(torch.var, correction=integer(correction)), _statistics_type(arg)
    return _reduction(variance, arg, _listed(arg, dims), keepdim, dtype, dtype.to_real())


@op
def var_mean(
    arg: TensorView, dims: Dims = None, correction: int = 1, keepdim: bool = False
) -> tuple[TensorView, TensorView]:
    variance, dtype = var(arg, dims, correction, keepdim), _statistics_type(arg)
    return variance, _reduction(torch.mean, arg, _listed(arg, dims), keepdim, dtype, dtype)


@op
def welford(arg: TensorView, dims: Dims) -> tuple[TensorView, TensorView, TensorView]:
    """The mean, the sum of the squared deviations from it, and the number of elements."""
    reduced, dtype = _listed(arg, dims), _statistics_type(arg)

    def count(x: torch.Tensor) -> int:
        return math.prod(x.shape[dim] for dim in reduced)

    def squares(x: torch.Tensor, dims: Sequence[int], keepdim: bool) -> torch.Tensor:
        if not count(x):
            return x.abs().sum(list(dims))
        return x.var(list(dims), correction=0) * count(x)

    def counts(x: torch.Tensor, mean: torch.Tensor) -> torch.Tensor:
        return torch.full(mean.shape, count(x))

    mean = _reduction(torch.mean, arg, reduced, False, dtype, dtype)
    deviations = _reduction(squares, arg, reduced, False, dtype, dtype.to_real())
    return mean, deviations, TensorView(torch.int64, mean.ndim, counts, (arg, mean), reduced)


@op
def argmax(arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
    return _position(torch.argmax, arg, dim, keepdim)


@op
def argmin(arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
    return _position(torch.argmin, arg, dim, keepdim)


@op
def cumsum(arg: TensorView, dim: int) -> TensorView:
    return _accumulating_scan(torch.cumsum, arg, dim)


@op
def cumprod(arg: TensorView, dim: int) -> TensorView:
    return _accumulating_scan(torch.cumprod, arg, dim)


@op
def cummax(arg: TensorView, dim: int) -> TensorView:
    return like(arg, lambda x, dim: x.cummax(dim).values, _along(arg, dim))


@op
def cummin(arg: TensorView, dim: int) -> TensorView:
    return like(arg, lambda x, dim: x.cummin(dim).values, _along(arg, dim))


@op
def topk(
    arg: TensorView, k: Size, dim: int = -1, largest: bool = True, sorted: bool = False
) -> tuple[TensorView, ...]:
    dim = _along(arg, dim)

    def best(x: torch.Tensor, count: int) -> Sequence[torch.Tensor]:
        least, most = (0, x.shape[dim]) if x.ndim else (1, 1)
        if not least <= count <= most:
            raise FuserError(f"k must be from {least} to {most}, not {count}")
        return x.topk(count, dim, bool(largest), bool(sorted))

    return several(best, (arg, size(k)), (arg.type, arg.ndim), (torch.int64, arg.ndim))


@op
def argsort(
    arg: TensorView, dim: int = -1, descending: bool = False, stable: bool = False
) -> TensorView:
    order = partial(
        torch.argsort, dim=_along(arg, dim), descending=bool(descending), stable=bool(stable)
    )
    return TensorView(torch.int64, arg.ndim, order, (arg,))


def _listed(arg: TensorView, dims: Dims) -> list[int]:
    if dims is None or dims == []:
        return list(range(arg.ndim))
    found = dimensions([dims] if isinstance(dims, int) else dims, max(arg.ndim, 1))
    return sorted(found) if arg.ndim else []


def _along(arg: TensorView, dim: int) -> int:
    """As in torch, a tensor of no dimensions counts as a vector."""
    return dimension(dim, max(arg.ndim, 1))


def _statistics_type(arg: TensorView) -> torch.dtype:
    return computed_in(arg.type) if is_inexact(arg.type) else torch.float32


def _reduction(
    function: Function,
    arg: TensorView,
    dims: Sequence[int],
    keepdim: bool,
    operand_type: torch.dtype,
    result_type: torch.dtype,
) -> TensorView:
    def compute(x: torch.Tensor) -> torch.Tensor:
        wide = x.to(operand_type).to(computed_in(operand_type))
        return function(wide, dims, keepdim=bool(keepdim)).to(result_type)

    if keepdim:
        result = TensorView(result_type, arg.ndim, compute, (arg,))
        return result.follows(arg, all_but(arg.ndim, *dims))
    kept = [dim for dim in range(arg.ndim) if dim not in dims]
    return TensorView(result_type, len(kept), compute, (arg,), dims).follows(arg, kept)


def _position(function: Function, arg: TensorView, dim: int, keepdim: bool) -> TensorView:
    operands = arg, dimension(dim, arg.ndim), bool(keepdim)
    return TensorView(torch.int64, arg.ndim if keepdim else arg.ndim - 1, function, operands)


def _accumulating_scan(function: Function, arg: TensorView, dim: int) -> TensorView:
    return TensorView(_accumulated(arg.type), arg.ndim, function, (arg, _along(arg, dim)))
