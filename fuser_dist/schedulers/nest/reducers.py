"""What a reduction keeps while it runs, and how two such states become one."""

from __future__ import annotations

import functools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import ClassVar

import torch

from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Node
from fuser_dist.ir.ops import Reduce, Summarize
from fuser_dist.ir.ops.reduce import identity
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Expression, Formula, equal, lift, maximum, minimum, select

State = Sequence[Expression]
"""One number for each of the node's results."""

OPERATORS: dict[str, Callable[[Expression, Expression], Expression]] = {
    "sum": operator.add,
    "prod": operator.mul,
    "max": maximum,
    "min": minimum,
}


class Reducer(ABC):
    counts: ClassVar[int] = 0
    """How many of a state's first numbers depend only on how many elements it has taken."""

    def __init__(self, build: KernelBuilder, node: Node) -> None:
        self.build, self.node = build, node
        self.type = widened(node.results[0].dtype)

    @abstractmethod
    def empty(self) -> State: ...

    @abstractmethod
    def take(self, state: State, elements: Sequence[Expression]) -> State: ...

    @abstractmethod
    def merge(self, a: State, b: State) -> State: ...


def reducer_for(build: KernelBuilder, node: Node) -> Reducer:
    if isinstance(node.op, Summarize):
        return {"welford": _Welford, "softmax": _Softmax}[node.op.statistic](build, node)
    return _Fold(build, node)


class _Fold(Reducer):
    def empty(self) -> State:
        return [lift(identity(self._operator, self.type), self.type)]  # type: ignore[arg-type]

    def take(self, state: State, elements: Sequence[Expression]) -> State:
        return self.merge(state, [functools.reduce(OPERATORS[self._operator], elements)])

    def merge(self, a: State, b: State) -> State:
        return [OPERATORS[self._operator](*a, *b)]

    @property
    def _operator(self) -> str:
        assert isinstance(self.node.op, Reduce)
        return self.node.op.operator


class _Welford(Reducer):
    """Chan's merge of counts, means and sums of squares."""

    counts = 1

    def empty(self) -> State:
        return [lift(0, self.type)] * 3

    def take(self, state: State, elements: Sequence[Expression]) -> State:
        total = functools.reduce(operator.add, elements)
        mean = self.build.let("mean", total * (1 / len(elements)))
        deviations = [x - mean for x in elements] if len(elements) > 1 else []
        squares = sum((x * x for x in deviations), lift(0, self.type))
        taken = [lift(len(elements), self.type), mean, self.build.let("squares", squares)]
        if self.type != torch.float32:
            return self.merge(state, taken)
        # It is exact for a power of two, so the first vector's mean is kept as it is.
        count = self.build.let("count", state[0] + taken[0])
        reciprocal = Formula("approximate_reciprocal({0})", (count,), self.type)
        return self._weighted(state, taken, count, taken[0] * reciprocal)

    def merge(self, a: State, b: State) -> State:
        count = self.build.let("count", a[0] + b[0])
        return self._weighted(a, b, count, b[0] / maximum(count, 1))

    def _weighted(self, a: State, b: State, count: Expression, share: Expression) -> State:
        share = self.build.let("share", share)
        # An infinite mean stays so, like the sum that it stands for.
        is_finite = Formula("isfinite({0})", (a[1],), torch.bool)
        shift = self.build.let("shift", select(is_finite, b[1] - a[1], b[1]))
        return [count, a[1] + shift * share, a[2] + b[2] + share * a[0] * shift * shift]


class _Softmax(Reducer):
    """A running maximum, and the sum of powers scaled to it."""

    def empty(self) -> State:
        return [lift(-math.inf, self.type), lift(0, self.type)]

    def take(self, state: State, elements: Sequence[Expression]) -> State:
        peak = self.build.let("peak", functools.reduce(maximum, elements, state[0]))
        base = self._base(peak)
        powers = functools.reduce(operator.add, [self._exp(x - base) for x in elements])
        return [peak, state[1] * self._exp(state[0] - base) + powers]

    def merge(self, a: State, b: State) -> State:
        peak = self.build.let("peak", maximum(a[0], b[0]))
        base = self._base(peak)
        return [peak, a[1] * self._exp(a[0] - base) + b[1] * self._exp(b[0] - base)]

    def _base(self, peak: Expression) -> Expression:
        """Where all is masked so far, the powers are zero and not NaN."""
        return self.build.let("base", select(equal(peak, -math.inf), 0, peak))

    def _exp(self, x: Expression) -> Expression:
        return Formula("exp_below_one({0})", (x,), self.type)
