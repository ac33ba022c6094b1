"""Losses, which are computed and summed in float32 or wider."""

from __future__ import annotations

import math

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.arithmetic import softplus_excess
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.term import Term

_NONE, _MEAN, _SUM = range(3)


def _reduced(losses: Term, reduction: int) -> Term:
    if reduction == _NONE:
        return losses
    total = Term(losses.build, losses.build.reduce("sum", losses.value, range(losses.ndim)))
    return total if reduction == _SUM else total / math.prod(losses.shape)


def _difference(call: Call, x: Term, target: Term) -> Term:
    return x.to(widened(call.dtype)) - target.to(widened(call.dtype))


@translates("mse_loss")
def mse_loss(call: Call, x: Term, target: Term, reduction: int) -> Term:
    return _reduced(_difference(call, x, target).apply("square"), reduction)


def _rounded_off(error: Term, width: float, curvature: float, slope: float) -> Term:
    """A parabola within `width` of zero, and straight lines beyond."""
    # A branch that is not taken must stay finite, or its gradient is zero times infinity.
    is_straight = error.apply("abs") >= width
    near, far = is_straight.where(0, error), is_straight.where(error, 0)
    return is_straight.where((far.apply("abs") - width / 2) * slope, near * (curvature / 2) * near)


@translates("huber_loss")
def huber_loss(call: Call, x: Term, target: Term, reduction: int, delta: float) -> Term:
    return _reduced(_rounded_off(_difference(call, x, target), delta, 1, delta), reduction)


@translates("smooth_l1_loss")
def smooth_l1_loss(call: Call, x: Term, target: Term, reduction: int, beta: float) -> Term:
    error = _difference(call, x, target)
    losses = _rounded_off(error, beta, 1 / beta, 1) if beta else error.apply("abs")
    return _reduced(losses, reduction)


@translates("nll_loss nll_loss_nd nll_loss2d")
def nll_loss(
    call: Call, x: Term, target: Term, weight: Term | None, reduction: int, ignored: int
) -> Term:
    build, wide, target = call.build, widened(call.dtype), target.to(torch.int64)
    counted = target.apply("ne", ignored)
    index = [counted.where(target, 0).value]
    dims = [0, None, *range(1, target.ndim)] if target.ndim else [None]
    scale = (
        call.term(build.take(weight.value, index, [None])).to(wide)
        if weight
        else call.tensor(1, wide)
    )
    losses = counted.where(-call.term(build.take(x.value, index, dims)).to(wide) * scale, 0)
    if reduction == _MEAN:
        return _reduced(losses, _SUM) / _reduced(counted.where(scale, 0), _SUM)
    return _reduced(losses, reduction)


@translates("binary_cross_entropy_with_logits")
def binary_cross_entropy_with_logits(
    call: Call,
    x: Term,
    target: Term,
    weight: Term | None,
    positive_weight: Term | None,
    reduction: int,
) -> Term:
    """A term for each class, so that a gradient near zero is no difference of two near one."""
    wide = widened(call.dtype)
    x, target = x.to(wide), target.to(wide)
    positive, negative = (side.apply("maximum", 0) + softplus_excess(x) for side in (-x, x))
    if positive_weight:
        positive = positive * positive_weight.to(wide)
    losses = target * positive + (1 - target) * negative
    return _reduced(losses * weight.to(wide) if weight else losses, reduction)
