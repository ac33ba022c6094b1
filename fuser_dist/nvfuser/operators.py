"""`fd.ops`: each op's result type, and the torch calls that compute it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.trace import number_in, outside_trace
from fuser_dist.ir.dtypes import is_inexact, widened
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.pytorch_utils import torch_dtype_to_nvfuser_dtype
from fuser_dist.nvfuser.tensor_view import Scalar, TensorView, Val

Number = bool | int | float | complex
Size = int | Scalar
Dims = int | Sequence[int] | None

_SAME_NAME = """abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_not bitwise_or
bitwise_xor ceil clamp cos cosh eq erf erfc exp exp2 expm1 floor fmod frac ge gt isfinite isinf
isnan le lerp log log10 log1p log2 logical_and logical_not logical_or lt maximum minimum mul ne neg
pow reciprocal relu remainder round rsqrt sigmoid sign signbit sin sinh sqrt sub tan tanh trunc"""


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """As in C."""
    is_whole = not is_inexact(torch.result_type(a, b))
    return torch.div(a, b, rounding_mode="trunc" if is_whole else None)


ELEMENTWISE: dict[str, Callable[..., torch.Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "div": _divide,
    "truediv": torch.true_divide,
    "mod": torch.fmod,
    "silu": F.silu,
    "gelu": F.gelu,
}


class Operators:
    def __getattr__(self, name: str) -> Callable[..., Val]:
        if name not in ELEMENTWISE:
            raise AttributeError(f"fd.ops.{name} is not supported: see docs/nvfuser.md")
        return lambda *operands: _elementwise(ELEMENTWISE[name], operands, widens=True)

    def where(self, condition: Val, chosen: Val | Number, otherwise: Val | Number) -> Val:
        has_tensor = isinstance(chosen, TensorView) or isinstance(otherwise, TensorView)
        if isinstance(condition, TensorView) and not has_tensor:
            # With no tensor to give way to, two scalars keep their own types.
            dtype = DataType(torch.promote_types(_scalar_type(chosen), _scalar_type(otherwise)))
            chosen, otherwise = self.full([], chosen, dtype), self.full([], otherwise, dtype)
        return _elementwise(torch.where, (condition, chosen, otherwise), widens=False)

    def set(self, arg: TensorView) -> TensorView:
        return _like(arg, torch.clone)

    def cast(self, arg: Val, dtype: DataType) -> Val:
        return _elementwise(lambda x: x.to(dtype.value), (arg,), widens=False)

    def size(self, arg: TensorView, dim: int) -> Scalar:
        return Scalar(torch.int64, lambda x: x.shape[dim], (arg,))

    def shape(self, arg: TensorView) -> list[Scalar]:
        return [self.size(arg, dim) for dim in range(arg.ndim)]

    def permute(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        return _like(arg, torch.permute, dims)

    def stride_order(self, arg: TensorView, stride_order: Sequence[int]) -> TensorView:
        result = self.set(arg)
        result.memory_order = sorted(range(arg.ndim), key=lambda dim: -stride_order[dim])
        return result

    def reshape(self, arg: TensorView, new_shape: Sequence[Size]) -> TensorView:
        return TensorView(arg.type, len(new_shape), torch.reshape, (arg, new_shape))

    def broadcast(self, arg: TensorView, is_broadcast_dim: Sequence[bool]) -> TensorView:
        index = tuple(None if is_new else slice(None) for is_new in is_broadcast_dim)
        if len(index) - sum(is_broadcast_dim) != arg.ndim:
            raise ValueError(f"{is_broadcast_dim} does not keep {arg.ndim} dimensions")
        return TensorView(arg.type, len(index), lambda x: x[index], (arg,))

    def broadcast_in_dim(
        self, arg: TensorView, shape: Sequence[Size], broadcast_dims: Sequence[int]
    ) -> TensorView:
        kept = [dim % len(shape) for dim in broadcast_dims]
        if kept != sorted(kept):
            raise ValueError(f"broadcast_dims must ascend, not {broadcast_dims}")
        return self.expand(self.broadcast(arg, [d not in kept for d in range(len(shape))]), shape)

    def expand(self, arg: TensorView, shape: Sequence[Size]) -> TensorView:
        result = TensorView(arg.type, len(shape), torch.Tensor.expand, (arg, shape))
        result.unexpanded = arg
        return result

    def squeeze(self, arg: TensorView, dims: Sequence[int]) -> TensorView:
        def squeezed(x: torch.Tensor) -> torch.Tensor:
            if any(x.shape[dim] != 1 for dim in dims):
                raise ValueError(f"dimensions {dims} of {list(x.shape)} are not all of extent 1")
            return x.squeeze(tuple(dims))

        return TensorView(arg.type, arg.ndim - len(dims), squeezed, (arg,))

    def slice(
        self,
        arg: TensorView,
        start_indices: Sequence[Size],
        end_indices: Sequence[Size],
        strides: Sequence[Size] | None = None,
        manual_normalization: bool = False,
    ) -> TensorView:
        if not len(start_indices) == len(end_indices) == arg.ndim:
            raise ValueError(f"a slice takes a start and an end for each of {arg.ndim} dimensions")
        bounds = start_indices, end_indices, strides or [1] * arg.ndim
        return _like(arg, lambda x, *bounds: x[tuple(map(slice, *bounds))], *bounds)

    def cat(self, tensors: Sequence[TensorView], dim: int = 0) -> TensorView:
        return TensorView(tensors[0].type, tensors[0].ndim, torch.cat, (list(tensors), dim))

    def sum(
        self,
        arg: TensorView,
        dims: Dims = None,
        keepdim: bool = False,
        dtype: DataType = DataType.Null,
    ) -> TensorView:
        natural = widened(arg.type) if is_inexact(arg.type) else torch.int64
        return _reduction(torch.sum, arg, dims, keepdim, dtype.value or natural)

    def max(self, arg: TensorView, dims: Dims = None, keepdim: bool = False) -> TensorView:
        return _reduction(torch.amax, arg, dims, keepdim, arg.type)

    def min(self, arg: TensorView, dims: Dims = None, keepdim: bool = False) -> TensorView:
        return _reduction(torch.amin, arg, dims, keepdim, arg.type)

    def var(
        self, arg: TensorView, dims: Dims = None, correction: int = 1, keepdim: bool = False
    ) -> TensorView:
        variance = functools.partial(torch.var, correction=correction)
        return _reduction(variance, arg, dims, keepdim, widened(arg.type))

    def var_mean(
        self, arg: TensorView, dims: Dims = None, correction: int = 1, keepdim: bool = False
    ) -> tuple[TensorView, TensorView]:
        mean = _reduction(torch.mean, arg, dims, keepdim, widened(arg.type))
        return self.var(arg, dims, correction, keepdim), mean

    def argmax(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        return TensorView(torch.int64, arg.ndim - (not keepdim), torch.argmax, (arg, dim, keepdim))

    def argmin(self, arg: TensorView, dim: int, keepdim: bool = False) -> TensorView:
        return TensorView(torch.int64, arg.ndim - (not keepdim), torch.argmin, (arg, dim, keepdim))

    def matmul(self, arg1: TensorView, arg2: TensorView) -> TensorView:
        ndim = max(arg1.ndim, arg2.ndim) - (1 in (arg1.ndim, arg2.ndim))
        ndim = 0 if arg1.ndim == arg2.ndim == 1 else ndim
        return TensorView(arg1.type, ndim, torch.matmul, (arg1, arg2), reduced=[ndim])

    def linear(
        self, arg1: TensorView, arg2: TensorView, bias: TensorView | None = None
    ) -> TensorView:
        ndim = arg1.ndim + arg2.ndim - 2
        function = _stacked_linear if arg2.ndim == 3 else F.linear
        return TensorView(arg1.type, ndim, function, (arg1, arg2, bias), reduced=[ndim])

    def full(self, shape: Sequence[Size], fill_value: Val | Number, dtype: DataType) -> TensorView:
        filled = functools.partial(torch.full, dtype=dtype.value)
        return TensorView(_type(dtype), len(shape), filled, (shape, fill_value))

    def iota(
        self, length: Size, start: Size = 0, step: Size = 1, dtype: DataType = DataType.Int
    ) -> TensorView:
        def counted(length: int, start: int, step: int) -> torch.Tensor:
            return (torch.arange(length) * step + start).to(dtype.value)

        return TensorView(_type(dtype), 1, counted, (length, start, step))

    def uniform(
        self,
        minval: Scalar | float,
        maxval: Scalar | float,
        shape: Sequence[Size],
        dtype: DataType = DataType.Float,
    ) -> TensorView:
        def drawn(low: float, high: float, shape: Sequence[int]) -> torch.Tensor:
            return low + (high - low) * torch.rand(shape, dtype=dtype.value)

        return TensorView(_type(dtype), len(shape), drawn, (minval, maxval, shape))

    def gather(self, arg1: TensorView, index: TensorView, dim: int) -> TensorView:
        return _like(arg1, lambda x, i: x.gather(dim, i.long()), index)

    def take_along_axis(self, arg1: TensorView, index: TensorView, dim: int) -> TensorView:
        return _like(arg1, lambda x, i: x.take_along_dim(i.long(), dim), index)

    def index_select(self, arg: TensorView, index: TensorView, dim: int) -> TensorView:
        return _like(arg, lambda x, i: x.index_select(dim, i), index)

    def scatter(
        self, arg1: TensorView, index: TensorView, src: Val | Number, dim: int
    ) -> TensorView:
        return _like(arg1, lambda x, i, items: x.scatter(dim, i.long(), items), index, src)


def _type(dtype: DataType) -> torch.dtype:
    if dtype.value is None:
        raise Unsupported("this op needs a dtype")
    return dtype.value


def _like(arg: TensorView, function: Callable[..., torch.Tensor], *others: Any) -> TensorView:
    return TensorView(arg.type, arg.ndim, function, (arg, *others))


def _elementwise(
    function: Callable[..., torch.Tensor], operands: Sequence[Val | Number], widens: bool
) -> Val:
    def compute(*given: Any) -> torch.Tensor:
        dtypes = (x.dtype for x in given if isinstance(x, torch.Tensor))
        kinds = [widened(each) if widens else each for each in dtypes if is_inexact(each)]
        return function(*(_operand(x, kinds, widens) for x in given))

    views = [x for x in operands if isinstance(x, TensorView)]
    if not views:
        return _of_scalars(compute, operands)
    examples = [
        torch.ones([1] * x.ndim, dtype=x.type) if isinstance(x, TensorView) else _number(x)
        for x in operands
    ]
    type = compute(*examples).dtype

    def broadcast(given: Sequence[Any], expanded: Sequence[torch.Tensor]) -> torch.Tensor:
        """An axis that was expanded still gives way to one of another extent."""
        result = compute(*given)
        shape = list(result.shape)
        for x in expanded:
            for dim in range(-x.ndim, 0):
                shape[dim] = x.shape[dim] if shape[dim] == 1 else shape[dim]
        return result.expand(shape)

    expanded = [x for x in views if x.unexpanded]
    compact = [x.unexpanded if x in expanded else x for x in operands]  # type: ignore[union-attr]
    return TensorView(type, max(x.ndim for x in views), broadcast, (compact, expanded))


def _operand(x: Any, kinds: Sequence[torch.dtype], widens: bool) -> torch.Tensor:
    """A number takes the type of the floats beside it."""
    if isinstance(x, torch.Tensor):
        return x.to(widened(x.dtype)) if widens else x
    if not isinstance(x, float | complex):
        return torch.full((), x)
    dtype = functools.reduce(torch.promote_types, kinds or [torch.float32])
    if isinstance(x, complex):
        dtype = torch.promote_types(dtype, torch.complex64)
    return torch.full((), x, dtype=dtype)


def _number(x: Val | Number) -> Number:
    return torch.ones((), dtype=x.type).item() if isinstance(x, Val) else x


def _scalar_type(x: Val | Number) -> torch.dtype:
    """A Python float is a `Double`."""
    return x.type if isinstance(x, Val) else _type(torch_dtype_to_nvfuser_dtype(type(x)))


def _of_scalars(compute: Callable[..., torch.Tensor], operands: Sequence[Val | Number]) -> Scalar:
    """Each computes in its own type. What is not whole, from whole numbers, is a `Double`."""
    types = list(map(_scalar_type, operands))

    def on_numbers(*numbers: Number) -> torch.Tensor:
        with outside_trace():
            pairs = zip(numbers, types, strict=True)
            tensors = [torch.tensor(x, dtype=type) for x, type in pairs]
            result = compute(*tensors)
            if is_inexact(result.dtype) and not any(map(is_inexact, types)):
                return compute(*(x.double() for x in tensors))
            return result

    type = on_numbers(*map(_number, operands)).dtype
    return Scalar(type, lambda *numbers: number_in(on_numbers(*numbers)), tuple(operands))


def _reduction(
    function: Callable[..., torch.Tensor],
    arg: TensorView,
    dims: Dims,
    keepdim: bool,
    type: torch.dtype,
) -> TensorView:
    listed = [dims] if isinstance(dims, int) else dims or range(arg.ndim)
    reduced = [range(arg.ndim)[dim] for dim in listed]

    def compute(x: torch.Tensor) -> torch.Tensor:
        return function(x.to(type), reduced, keepdim=keepdim).to(type)

    if keepdim:
        return TensorView(type, arg.ndim, compute, (arg,))
    return TensorView(type, arg.ndim - len(reduced), compute, (arg,), reduced)


def _stacked_linear(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> torch.Tensor:
    product = torch.einsum("...k,dnk->d...n", x, weight)
    return product if bias is None else product + bias.view(len(bias), *[1] * (x.ndim - 1), -1)
