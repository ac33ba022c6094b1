"""Products of float32 as products of bf16, which the tensor cores take.

Each number is the sum of three in bf16, and six of the nine products of such parts keep all of its
digits:

    x * w = low * HIGH + high * LOW + middle * MIDDLE + middle * HIGH + high * MIDDLE + high * HIGH

The last three keep 16 bits, which is more than TF32's 11.

The tensor cores cut their sums short at each step, so their error grows with the number of terms,
and that of float32's units only with its root. Long sums are therefore taken in a few runs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Contract
from fuser_dist.ir.term import Term

_HIGH, _MIDDLE, _LOW = range(3)
FLOAT32_PAIRS = (
    (_LOW, _HIGH),
    (_HIGH, _LOW),
    (_MIDDLE, _MIDDLE),
    (_MIDDLE, _HIGH),
    (_HIGH, _MIDDLE),
    (_HIGH, _HIGH),
)
"""The smallest products come first."""
TF32_PAIRS = FLOAT32_PAIRS[3:]

SHORTEST_RUN = 128
_RUN_FOR_ROOT = 10
"""A run of this many terms, times the root of all, errs as cuBLAS's best float32 kernels do."""


def parts_of(build: Builder, x: Value, pairs: Sequence[tuple[int, int]]) -> list[Value]:
    """Those that `pairs` multiply, from the high one down.

    An infinity goes into the last part, which meets only high parts: any other may be zero or of
    either sign, and would make a NaN of it. Its high part is a small number of its sign.
    """
    whole, largest = Term(build, x), torch.finfo(torch.bfloat16).max
    is_infinite = whole.apply("abs").apply("eq", math.inf)
    # The largest floats would round to infinity.
    clamped = whole.apply("maximum", -largest).apply("minimum", largest)
    parts = [is_infinite.where(clamped * 2.0**-126, clamped).to(torch.bfloat16)]
    rest = whole - parts[-1].to(torch.float32)
    if (_LOW, _HIGH) in pairs:
        parts.append(is_infinite.where(0.0, rest).to(torch.bfloat16))
        rest -= parts[-1].to(torch.float32)
    return [part.value for part in (*parts, rest.to(torch.bfloat16))]


def runs_for(terms: int) -> int:
    longest = max(_RUN_FOR_ROOT * math.sqrt(terms), SHORTEST_RUN)
    return next(n for n in range(1, terms + 1) if terms % n == 0 and terms // n <= longest)


def in_runs(build: Builder, op: Contract, left: Value, right: Value) -> Value:
    """A contraction over one label as one product of bf16. The sums of each run are along a new
    first dimension."""
    (summed,) = set(op.left) - set(op.result)
    runs = runs_for(left.shape[op.left.index(summed)])

    def laid(x: Value, labels: Sequence[int], side: int) -> tuple[Value, list[int | str]]:
        dim, order = labels.index(summed), [pair[side] for pair in FLOAT32_PAIRS]
        return _laid_in_runs(build, x, dim, runs, order), [*labels[:dim], "run", *labels[dim:]]

    operands = *laid(left, op.left, 0), *laid(right, op.right, 1)
    return build.contract(*operands, ["run", *op.result], torch.float32)


def sum_of_runs(build: Builder, runs: Value) -> Value:
    """As elementwise work, which the kernel that reads it does."""
    sums = (build.slice(runs, 0, run, run + 1) for run in range(runs.shape[0]))
    return build.squeeze(reduce(partial(build.elementwise, "add"), sums), [0])


def _laid_in_runs(build: Builder, x: Value, dim: int, runs: int, order: Sequence[int]) -> Value:
    """With `dim` as runs and their terms. A run has its terms of each part in turn."""
    shape = (*x.shape[:dim], runs, x.shape[dim] // runs, *x.shape[dim + 1 :])
    parts = parts_of(build, build.reshape(x, shape), FLOAT32_PAIRS)
    return build.concat([parts[part] for part in order], dim + 1)
