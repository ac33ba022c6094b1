"""Elementwise ops, on tensors and on scalars. Narrow floats are computed in `Float`, which most ops
then give."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from fuser_dist.errors import FuserError
from fuser_dist.frontend.trace import outside_trace
from fuser_dist.ir.builder import broadcast_shapes, rounded
from fuser_dist.ir.dtypes import format_dtype, is_inexact
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.checks import torch_dtype
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import (
    Operand,
    as_tensor,
    computed_in,
    constant,
    promoted,
    type_of,
)
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import Number, Scalar, TensorView, Val

Function = Callable[..., torch.Tensor]

_UNARY = """abs acos acosh asin asinh atan atanh bitwise_not ceil cos cosh erf erfc erfinv exp exp2
expm1 floor imag isfinite isinf isnan isneginf isposinf isreal lgamma log log10 log1p log2
logical_not neg real reciprocal relu round rsqrt sigmoid sign signbit sin sinh sqrt tan tanh
trunc"""
_BINARY = """add atan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
complex eq fmod gcd ge gt le logical_and logical_or lt maximum minimum mul ne nextafter remainder
sub"""


def _divide(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """As in C."""
    return torch.div(a, b, rounding_mode=None if is_inexact(a.dtype) else "trunc")


def _logical_right_shift(x: torch.Tensor, count: torch.Tensor) -> torch.Tensor:
    """Clears the copies of the sign bit that an arithmetic shift brings in."""
    limits, shift = torch.iinfo(x.dtype), torch.bitwise_right_shift
    copies = shift(torch.full_like(count, limits.min), count) * 2
    return torch.where(count < limits.bits, shift(x, count) & ~copies, 0)


_FORMULAS: dict[str, Function] = {
    "frac": lambda x: x - x.trunc(),
    "erfcinv": lambda x: torch.special.ndtri(x / 2) * -(0.5**0.5),
    "silu": lambda x: F.silu(x),
    "gelu": lambda x: F.gelu(x),
    "div": _divide,
    "truediv": lambda a, b: torch.true_divide(a, b),
    "ceildiv": lambda a, b: -torch.floor_divide(-a, b),
    "mod": lambda a, b: torch.fmod(a, b),
    "logical_right_shift": _logical_right_shift,
    "lerp": lambda start, end, weight: torch.lerp(start, end, weight),
    "add_alpha": lambda a, b, alpha: a + b * alpha,
    "sub_alpha": lambda a, b, alpha: a - b * alpha,
    "addcmul": lambda x, a, b, value: x + a * value * b,
}


_ONLY_ON_FLOATS = {"gelu", "lerp", "nextafter", "silu"}
"""Torch refuses integers for these, where nvFuser promotes them."""

_KEEP_NARROW = {"abs", "ceil", "floor", "frac", "real", "relu", "round", "sign", "silu", "trunc"}


def _register(name: str, function: Function, arity: int) -> None:
    def apply(*operands: Operand) -> Val:
        if len(operands) != arity:
            raise TypeError(f"it takes {arity} operands, not {len(operands)}")
        dtype = promoted(operands)
        if name in _ONLY_ON_FLOATS and not is_inexact(dtype):
            dtype = _float_for(operands)
        result = _elementwise(function, operands, [dtype] * arity)
        return _as_narrow_as(operands[0], result) if name in _KEEP_NARROW else result

    op(apply, name)


for _arity, _names in enumerate((_UNARY, _BINARY), start=1):
    for _name in _names.split():
        _register(_name, getattr(torch, _name), _arity)
for _name, _formula in _FORMULAS.items():
    _register(_name, _formula, len(inspect.signature(_formula).parameters))


@op
def pow_(lhs: Operand, rhs: Operand) -> Val:
    """An exponent that is known lets a square be a product."""
    exponent = constant(rhs)
    if isinstance(lhs, TensorView) and isinstance(exponent, int | float) and exponent > 0:
        return _in_common_type(lambda base, _: torch.pow(base, exponent), (lhs, rhs))
    return _in_common_type(torch.pow, (lhs, rhs))


@op
def clamp(arg: Operand, min: Operand | None = None, max: Operand | None = None) -> Val:
    result = _in_common_type(torch.clone, [arg])
    for extreme, bound in ((torch.maximum, min), (torch.minimum, max)):
        if bound is not None:
            result = _in_common_type(extreme, (result, bound))
    return _as_narrow_as(arg, result)


@op
def threshold(arg: Operand, threshold: Operand, value: Operand) -> Val:
    def replaced(x: torch.Tensor, threshold: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
        return torch.where(x <= threshold, value, x)

    dtypes = [promoted([arg])] * 3
    return _as_narrow_as(arg, _elementwise(replaced, (arg, threshold, value), dtypes))


@op
def where(condition: Operand, x: Operand, y: Operand) -> Val:
    """It keeps a half type."""
    if type_of(condition) != torch.bool:
        raise FuserError(f"the condition must be Bool, not {DataType(type_of(condition)).name}")
    dtype = promoted((x, y), widens=False)
    result = _elementwise(torch.where, (condition, x, y), (torch.bool, dtype, dtype))
    if isinstance(result, TensorView):
        result.holds_integers = all(as_tensor(each, dtype).holds_integers for each in (x, y))
    return result


@op
def cast(arg: Operand, dtype: DataType) -> Val:
    if isinstance(arg, TensorView) and arg.type == float4.CODE:
        arg = _of_tensors(float4.decoded, torch.float32, [arg])
    if isinstance(arg, TensorView) and dtype is DataType.Float4_e2m1fn:
        return _of_tensors(float4.encoded, float4.CODE, [arg])
    target = torch_dtype(dtype)
    if isinstance(arg, TensorView):
        result = _of_tensors(lambda x: x.to(target), target, [arg])
        result.holds_integers |= arg.holds_integers
        return result
    return Scalar(target, lambda number: rounded(number, target), (arg,))


def _as_narrow_as(arg: Operand, result: Val) -> Val:
    """Rounds back what was only widened to be computed."""
    dtype = type_of(arg)
    was_widened = dtype != result.type and computed_in(dtype) == result.type
    return cast(result, DataType(dtype)) if was_widened else result


def _in_common_type(function: Function, operands: Sequence[Operand]) -> Val:
    return _elementwise(function, operands, [promoted(operands)] * len(operands))


def _float_for(integers: Sequence[Operand]) -> torch.dtype:
    """The type in which a fraction is computed from them."""
    return torch.float32 if any(isinstance(x, TensorView) for x in integers) else torch.float64


def _elementwise(
    function: Function, operands: Sequence[Operand], dtypes: Sequence[torch.dtype]
) -> Val:
    """Each operand is first cast to its entry of `dtypes`."""

    def compute(*tensors: torch.Tensor) -> torch.Tensor:
        return function(*map(torch.Tensor.to, tensors, dtypes))

    try:
        result = compute(*(torch.ones(1, dtype=dtype, device="cpu") for dtype in dtypes)).dtype
    except (RuntimeError, TypeError) as error:
        raise FuserError(f"it is not defined for {format_dtype(dtypes[-1])}: {error}") from None
    if is_inexact(result) and not is_inexact(dtypes[-1]):
        result = _float_for(operands)
        dtypes = [result] * len(dtypes)
    if any(isinstance(x, TensorView) for x in operands):
        return _of_tensors(compute, result, list(map(as_tensor, operands, dtypes)))

    def on_numbers(*numbers: Number) -> Any:
        with outside_trace():
            pairs = zip(numbers, dtypes, strict=True)
            return function(*(torch.tensor(x, dtype=dtype) for x, dtype in pairs)).item()

    return Scalar(result, on_numbers, tuple(operands))


def _of_tensors(function: Function, dtype: torch.dtype, views: Sequence[TensorView]) -> TensorView:
    """An axis that was expanded is computed once, and still gives way to one of another extent."""
    ndim, expanded = max(x.ndim for x in views), [x for x in views if x.unexpanded]
    if not expanded:
        return _broadcasting(TensorView(dtype, ndim, function, tuple(views)), views)
    compact = _of_tensors(function, dtype, [x.unexpanded or x for x in views])

    def spread(result: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
        shape = broadcast_shapes(tuple(x.shape) for x in (result, *operands))
        agree = all(broadcast_shapes([tuple(x.shape), shape]) == shape for x in operands)
        if agree and any(x.is_annotated for x in expanded):
            return function(*operands)
        return result.expand(shape)

    result = TensorView(dtype, ndim, spread, (compact, *views))
    if all(x.unexpanded or x.ndim == 0 for x in views):
        result.unexpanded = compact
    return _broadcasting(result, views)


def _broadcasting(result: TensorView, operands: Sequence[TensorView]) -> TensorView:
    for x in operands:
        result.follows(x, [*[None] * (result.ndim - x.ndim), *range(x.ndim)])
    return result
