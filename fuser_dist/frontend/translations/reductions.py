"""Reductions. Half types are widened first, so that sums across ranks are wide too."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Scan
from fuser_dist.ir.term import Term
from host_ir.program import Operator

Dims = int | Sequence[int] | None


def listed(x: Term, dims: Dims) -> list[int]:
    """No dimensions means all of them."""
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return sorted(dim % x.ndim for dim in dims) if x.ndim else []


def shaped(call: Call, reduced: Term, dims: Sequence[int]) -> Value:
    """From a reduction that has kept its dimensions, the call's result."""
    return call.build.squeeze(reduced.value, dims if len(call.shape) < reduced.ndim else ())


def _reduce(operator: Operator, call: Call, x: Term, dims: Dims = None, _: bool = False) -> Value:
    dims = listed(x, dims)
    x = x.to(call.dtype)
    wide = x.to(widened(x.dtype)) if operator in ("sum", "prod") else x
    return shaped(call, wide.reduce(operator, dims), dims)


def _quantify(operator: Operator, call: Call, x: Term, dims: Dims = None, _: bool = False) -> Value:
    dims = [] if dims == [] else listed(x, dims)
    return shaped(call, x.to(torch.bool).reduce(operator, dims), dims)


translates("sum")(partial(_reduce, "sum"))
translates("prod")(partial(_reduce, "prod"))
translates("amax max.default")(partial(_reduce, "max"))
translates("amin min.default")(partial(_reduce, "min"))
translates("any")(partial(_quantify, "max"))
translates("all")(partial(_quantify, "min"))


@translates("mean")
def mean(call: Call, x: Term, dims: Dims = None, _: bool = False) -> Value:
    dims = listed(x, dims)
    total = x.to(call.dtype).to(widened(call.dtype)).reduce("sum", dims)
    return shaped(call, total / math.prod(x.shape[dim] for dim in dims), dims)


@translates("cumsum")
def running_sum(call: Call, x: Term, dim: int) -> Term | Value | None:
    if call.dtype == torch.bool:
        return None
    x = x.to(call.dtype).to(widened(call.dtype))
    if x.ndim == 0 or x.shape[dim] <= 1:
        return x
    return call.build.emit(Scan(dim % x.ndim), [x.value], x.value.type, "cumsum")


def position_of(operator: Operator, x: Term, dims: Sequence[int], last_nan: bool = False) -> Term:
    """Where the first of the largest or smallest elements lies. A NaN counts as either."""
    position, x = Term(x.build, x.build.positions(x.shape, dims)), x.detach()
    if math.prod(x.shape[dim] for dim in dims) < 2**31:
        position = position.to(torch.int32)
    return winner_among(position, operator, x, dims, last_nan)


def winner_among(
    position: Term, operator: Operator, x: Term, dims: Sequence[int], last_nan: bool
) -> Term:
    """The same, where the elements have these positions."""
    is_nan = x.apply("ne", x)
    wins = x.apply("eq", x.reduce(operator, dims)) | is_nan
    ranks = is_nan.where(-position, position) if last_nan else position
    first = wins.where(ranks, torch.iinfo(ranks.dtype).max).reduce("min", dims)
    return (first.apply("abs") if last_nan else first).to(torch.int64)


def _argument(operator: Operator, call: Call, x: Term, dim: int | None, _: bool) -> Value:
    dims = listed(x, dim)
    return shaped(call, position_of(operator, x, dims), dims)


def with_argument(
    operator: Operator, call: Call, x: Term, dim: Dims, _: bool, last_nan: bool = False
) -> list[Value]:
    """The gradient goes to the one element that the index names."""
    dims = listed(x, dim)
    extreme, position = x.reduce(operator, dims), position_of(operator, x, dims, last_nan)
    if dims and call.build.needs_gradient(x.value):
        chosen = position.apply("eq", call.term(call.build.positions(x.shape, dims)))
        extreme = extreme.with_gradient_of(chosen.where(x, 0).reduce("sum", dims))
    return [shaped(call, each, dims) for each in (extreme, position)]


translates("argmax")(partial(_argument, "max"))
translates("argmin")(partial(_argument, "min"))
translates("max.dim")(partial(with_argument, "max"))
translates("min.dim")(partial(with_argument, "min"))


@translates("var_mean.correction")
def variance_and_mean(
    call: Call, x: Term, dims: Dims, correction: float | None, keepdim: bool
) -> list[Value]:
    dims, x = listed(x, dims), x.to(widened(x.dtype))
    count = math.prod(x.shape[dim] for dim in dims)
    center = x.reduce("sum", dims) / count
    # The deviations add up to zero, and so does their gradient through the mean.
    squares = (x - center.detach()).apply("square").reduce("sum", dims)
    variance = squares / max(count - (1 if correction is None else correction), 0)
    return [shaped(call, each, dims) for each in (variance, center)]


@translates("var.correction")
def variance(call: Call, *arguments: Any, **options: Any) -> Value:
    return variance_and_mean(call, *arguments, **options)[0]


@translates("std_mean.correction")
def deviation_and_mean(call: Call, *arguments: Any, **options: Any) -> list[Term]:
    spread, center = map(call.term, variance_and_mean(call, *arguments, **options))
    return [_root(spread), center]


@translates("std.correction")
def deviation(call: Call, *arguments: Any, **options: Any) -> Term:
    return deviation_and_mean(call, *arguments, **options)[0]


@translates("linalg_vector_norm")
def vector_norm(call: Call, x: Term, order: float, dims: Dims, _: bool) -> Value | None:
    dims, x = listed(x, dims), x.to(widened(call.dtype))
    if order == 2:
        return shaped(call, _root(x.apply("square").reduce("sum", dims)), dims)
    if order in (1, math.inf):
        return shaped(call, x.apply("abs").reduce("sum" if order == 1 else "max", dims), dims)
    return None


@translates("norm.ScalarOpt_dim")
def norm(call: Call, x: Term, order: float | None, dims: Dims, keepdim: bool) -> Value | None:
    return vector_norm(call, x, 2 if order is None else order, dims, keepdim)


@translates("logsumexp")
def logsumexp(call: Call, x: Term, dims: Dims, _: bool) -> Value:
    dims, x = listed(x, dims), x.to(widened(call.dtype))
    largest = torch.finfo(x.dtype).max
    peak = x.detach().reduce("max", dims).apply("minimum", largest).apply("maximum", -largest)
    return shaped(call, (x - peak).apply("exp").reduce("sum", dims).apply("log") + peak, dims)


def _root(x: Term) -> Term:
    """A square root whose gradient at zero is zero, as that of torch's norms is."""
    zero = x.apply("eq", 0)
    return zero.where(0, zero.where(1, x).apply("sqrt"))
