"""Constants, ranges and random numbers."""

from __future__ import annotations

import math
from typing import Any

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.term import Scalar, Term


@translates("zeros zeros_like new_zeros zero", computes=False)
@translates("empty empty_like new_empty empty_strided new_empty_strided", computes=False)
def zeros(call: Call, *_: Any) -> Term:
    return call.tensor(0, call.dtype)


@translates("ones ones_like new_ones", computes=False)
def ones(call: Call, *_: Any) -> Term:
    return call.tensor(1, call.dtype)


@translates("full full_like new_full fill scalar_tensor", computes=False)
def full(call: Call, *arguments: Any) -> Term:
    return call.tensor(arguments[-1], call.dtype)


@translates("arange")
def arange(call: Call, *limits: Scalar, step: Scalar = 1) -> Term:
    start, step = limits[0] if len(limits) > 1 else 0, limits[2] if len(limits) > 2 else step
    steps = call.term(call.build.iota(call.shape))
    if not isinstance(start + step, int):
        steps = steps.to(torch.float64)
    return steps * step + start


@translates("eye")
def eye(call: Call, *_: int) -> Term:
    row, column = (call.term(call.build.iota(call.shape, dim)) for dim in (0, 1))
    return row.apply("eq", column)


@translates("rand rand_like")
def rand(call: Call, *_: Any, generator: Any = None) -> Term | None:
    if generator is not None:
        return None
    uniform = call.randomness.uniform(call.shape)
    if call.dtype.itemsize < 4:
        # Rounded to nearest, the largest numbers would become 1.
        steps = 2 / torch.finfo(call.dtype).eps
        return (uniform * steps).apply("floor") / steps
    return uniform


@translates("uniform")
def uniform(call: Call, x: Term, low: float, high: float, generator: Any) -> Term | None:
    unit = rand(call, generator=generator)
    return unit and unit.to(widened(call.dtype)) * (high - low) + low


@translates("randn randn_like")
def randn(call: Call, *_: Any, generator: Any = None) -> Term | None:
    """Box and Muller's transform."""
    if generator is not None:
        return None
    first, second = (call.randomness.uniform(call.shape) for _ in range(2))
    return ((1 - first).apply("log") * -2).apply("sqrt") * (second * math.tau).apply("cos")


@translates("bernoulli")
def bernoulli(
    call: Call, x: Term, p: Term | float | None = None, generator: Any = None
) -> Term | None:
    if generator is not None:
        return None
    chance = call.tensor(x if p is None else p, torch.float32)
    return call.randomness.uniform(call.shape) < chance


@translates("dropout")
def dropout(call: Call, x: Term, p: float, train: bool) -> Term:
    if not train or p == 0:
        return x
    kept = call.randomness.uniform(x.shape) >= p
    wide = widened(x.dtype)
    return (x.to(wide) * kept.to(wide) * (1 / (1 - p) if p < 1 else 0)).to(x.dtype)
