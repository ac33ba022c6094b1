"""Elementwise ops, with torch's type promotion."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import rounded
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops.elementwise import COMPARISONS, TABLE
from fuser_dist.ir.term import Scalar, Term

Operand = Term | Scalar

_ROUNDINGS = ("floor", "ceil", "trunc", "round")
_POWERS = {1: "copy", 2: "square", 0.5: "sqrt", -0.5: "rsqrt", -1: "reciprocal"}


def promoted(*operands: Operand) -> torch.dtype:
    """As in torch, a number or a tensor of no dimensions counts only if it is of a higher kind."""
    likes: list[Any] = [
        torch.empty((0,) * min(x.ndim, 1), dtype=x.dtype, device="meta")
        if isinstance(x, Term)
        else x
        for x in operands
    ]
    return (
        reduce(torch.promote_types, (torch.result_type(likes[0], like) for like in likes))
        if len(likes) != 2
        else torch.result_type(*likes)
    )


def unified(call: Call, *operands: Operand) -> list[Term]:
    """The operands in the dtype that the op computes in.

    Torch computes on half types in float32, so a number that they cannot hold widens the op.
    """
    dtype = promoted(*operands)
    if call.dtype.is_floating_point and not dtype.is_floating_point:
        dtype = call.dtype
    if not all(
        x.dtype == dtype or not x.dtype.is_floating_point
        if isinstance(x, Term)
        else rounded(x, dtype) == x
        for x in operands
    ):
        dtype = widened(dtype)
    return [call.tensor(x, dtype) for x in operands]


def _row(name: str, call: Call, *operands: Operand) -> Term:
    first, *rest = unified(call, *operands)
    if name in _ROUNDINGS and not first.dtype.is_floating_point:
        return first
    return first.apply(name, *rest)


def _comparison(name: str, call: Call, a: Operand, b: Operand) -> Term:
    dtype = promoted(a, b)
    if not dtype.is_floating_point and not isinstance(b, Term) and rounded(b, dtype) != b:
        return None  # type: ignore[return-value]
    return call.tensor(a, dtype).apply(name, call.tensor(b, dtype))


def _logical(name: str, call: Call, a: Term, b: Term) -> Term:
    return a.to(torch.bool).apply(name, b.to(torch.bool))


_UNLIKE_ATENS = {"copy", "cast", "where", "uniform", "trunc_divide", "clamp_min", "clamp_max"}
for _name in TABLE.keys() - _UNLIKE_ATENS:
    translates(_name)(partial(_comparison if _name in COMPARISONS else _row, _name))
for _name in ("and", "or", "xor"):
    translates(f"logical_{_name}")(partial(_logical, f"bitwise_{_name}"))
    translates(f"__{_name}__ __i{_name}__")(partial(_row, f"bitwise_{_name}"))
for _name in ("left", "right"):
    translates(f"__{_name[0]}shift__ __i{_name[0]}shift__")(partial(_row, f"bitwise_{_name}_shift"))


@translates("round")
def round_(call: Call, x: Term, decimals: int = 0) -> Term | None:
    return None if decimals else _row("round", call, x)


@translates("logical_not")
def logical_not(call: Call, x: Term) -> Term:
    return ~x.to(torch.bool)


@translates("bitwise_not")
def bitwise_not(call: Call, x: Term) -> Term:
    return ~x if x.dtype == torch.bool else x.apply("bitwise_not")


def _scaled(name: str, call: Call, a: Operand, b: Operand, alpha: Scalar = 1) -> Term:
    if alpha == 1:
        return _row(name, call, a, b)
    left, right = (x.to(widened(x.dtype)) for x in unified(call, a, b))
    return left.apply(name, right * alpha)


translates("add")(partial(_scaled, "add"))
translates("sub")(partial(_scaled, "sub"))
translates("rsub")(lambda call, a, b, alpha: _scaled("sub", call, b, a, alpha))


@translates("div")
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode:
        return _row(f"{rounding_mode}_divide", call, a, b)
    if call.results[0].is_cuda and isinstance(b, int | float) and b:
        # As torch does on a GPU, where a division takes ten times as long.
        return _row("mul", call, call.tensor(a, call.dtype), 1 / b)
    return _row("div", call, a, b)


@translates("pow")
def power(call: Call, base: Operand, exponent: Operand) -> Term:
    if isinstance(exponent, Term) or exponent not in (*_POWERS, 3) or call.dtype == torch.bool:
        return _row("pow", call, base, exponent)
    x = call.tensor(base, call.dtype)
    return x * x * x if exponent == 3 else x.apply(_POWERS[exponent])  # type: ignore[index]


@translates("where", computes=False)
def where(call: Call, condition: Term, a: Operand, b: Operand) -> Term:
    return condition.to(torch.bool).where(call.tensor(a, call.dtype), call.tensor(b, call.dtype))


@translates("masked_fill", computes=False)
def masked_fill(call: Call, x: Term, mask: Term, value: Operand) -> Term:
    return where(call, mask, value, x)


@translates("clamp clip")
def clamp(call: Call, x: Term, low: Operand | None, high: Operand | None = None) -> Term | None:
    if isinstance(low, Term) and isinstance(high, Term):
        return None
    x = x.to(call.dtype)
    for name, bound in (("clamp_min", low), ("clamp_max", high)):
        if bound is not None:
            x = x.apply(name, call.tensor(bound, x.dtype))
    return x


translates("clamp_min")(clamp)
translates("clamp_max")(lambda call, x, high: clamp(call, x, None, high))
translates("isnan")(lambda call, x: x.apply("ne", x))


@translates("isinf")
def isinf(call: Call, x: Term) -> Term | None:
    return x.apply("abs").apply("eq", math.inf) if x.dtype.is_floating_point else None


@translates("nan_to_num")
def nan_to_num(
    call: Call, x: Term, nan: float | None, high: float | None, low: float | None
) -> Term:
    if not x.dtype.is_floating_point:
        return x
    limits = torch.finfo(x.dtype)
    y = x.apply("eq", math.inf).where(limits.max if high is None else high, x)
    y = x.apply("eq", -math.inf).where(limits.min if low is None else low, y)
    return x.apply("ne", x).where(nan or 0, y)


def formula(names: str) -> Callable[[Callable[..., Term]], Callable[..., Term]]:
    """Registers a function of floating tensors, which is computed in float32 or wider."""

    def register(function: Callable[..., Term]) -> Callable[..., Term]:
        @translates(names)
        def translation(call: Call, *arguments: Any, **options: Any) -> Term | None:
            if not call.dtype.is_floating_point:
                return None
            dtype = widened(call.dtype)
            return function(
                *(x.to(dtype) if isinstance(x, Term) else x for x in arguments), **options
            )

        return function

    return register


formula("addcmul")(lambda x, a, b, value: x + a * value * b)
formula("addcdiv")(lambda x, a, b, value: x + a * value / b)


@formula("lerp")
def _lerp(start: Term, end: Term, weight: Term | float) -> Term:
    """From the nearer end, so that both ends are exact."""
    if not isinstance(weight, Term):
        base, step = (start, weight) if abs(weight) < 0.5 else (end, weight - 1)
        return base + (end - start) * step
    is_near = weight.apply("abs") < 0.5
    return is_near.where(start, end) + (end - start) * is_near.where(weight, weight - 1)


formula("frac")(lambda x: x - x.apply("trunc"))


@formula("logaddexp")
def _logaddexp(a: Term, b: Term) -> Term:
    """Two like infinities have no difference."""
    gap = a.apply("eq", b).where(0, a - b)
    return a.apply("maximum", b) + softplus_excess(gap)


def softplus_excess(x: Term) -> Term:
    """What softplus adds to ReLU."""
    return (-x.apply("abs")).apply("exp").apply("log1p")


@formula("xlogy.Tensor")
def _xlogy(x: Term, y: Term) -> Term:
    """Zero wherever x is, unless y is NaN. There x has a slope only if y is positive."""
    has_no_logarithm = (y <= 0) | y.apply("eq", math.inf)
    return x * (x.apply("eq", 0) & has_no_logarithm).where(1, y).apply("log")


@translates("linalg_cross")
def cross(call: Call, a: Term, b: Term, dim: int) -> Value:
    build, dim = call.build, dim % a.ndim

    def part(x: Term, index: int) -> Term:
        return call.term(build.slice(x.value, dim, index, index + 1)).to(widened(x.dtype))

    pairs = (1, 2), (2, 0), (0, 1)
    parts = (part(a, i) * part(b, j) - part(a, j) * part(b, i) for i, j in pairs)
    return build.concat([each.value for each in parts], dim)
