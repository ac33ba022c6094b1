"""Elementwise ops: one table row each."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops import philox
from fuser_dist.ir.ops.rules import aligned
from fuser_dist.ir.term import Term

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


@dataclass(frozen=True)
class Row:
    arity: int
    evaluate: Callable[..., torch.Tensor]
    cuda: str
    """An expression of the variables {0}, {1}, ..., to be converted to the result's type."""
    gradient: Callable[..., Sequence[Term | None]] | None = None
    """From the cotangent `g`, the result `y` and the operands. Without a rule it is zero."""
    dtype: torch.dtype | None = None
    """The result's dtype, where it is not the last operand's."""
    quick: str | None = None
    """In place of `cuda` for floats, where 16 bits will do."""


def _share(g: Term, wins: Term, ties: Term) -> Term:
    return ties.where(g * 0.5, wins.where(g, 0))


def _div_gradient(g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    """One quotient serves both operands. If only `b` needs one, `g / b` might overflow alone."""
    return g / b, -(g / b) * y if g.build.needs_gradient(a.value) else -g * (y / b)


def _pow_gradient(g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    flat = a.apply("eq", 0) & (b >= 0)
    return b.apply("eq", 0).where(0, g * b * a ** (b - 1)), flat.where(0, g * y * a.apply("log"))


def _atan2_gradient(g: Term, y: Term, a: Term, b: Term) -> Sequence[Term]:
    squares = a * a + b * b
    origin = squares.apply("eq", 0)
    return origin.where(0, g * b / squares), origin.where(0, -g * a / squares)


_ERF_SLOPE = 2 / math.sqrt(math.pi)
_trunc_divide = partial(torch.div, rounding_mode="trunc")

# fmt: off
TABLE: dict[str, Row] = {
    "copy": Row(1, lambda x: x, "{0}", lambda g, y, x: [g]),
    "cast": Row(1, lambda x: x, "{0}", lambda g, y, x: [g.to(x.value.dtype)]),
    "where": Row(3, torch.where, "({0} ? {1} : {2})",
                 lambda g, y, c, a, b: [None, c.where(g, 0), c.where(0, g)]),
    "uniform": Row(3, philox.uniform, "philox_uniform({0}, {1}, {2})", dtype=torch.float32),

    "neg": Row(1, torch.neg, "(-{0})", lambda g, y, x: [-g]),
    "abs": Row(1, torch.abs, "magnitude({0})", lambda g, y, x: [g * x.apply("sign")]),
    "sign": Row(1, torch.sign, "(({0} > 0) - ({0} < 0))"),
    "floor": Row(1, torch.floor, "floor({0})"),
    "ceil": Row(1, torch.ceil, "ceil({0})"),
    "trunc": Row(1, torch.trunc, "trunc({0})"),
    "round": Row(1, torch.round, "rint({0})"),
    "relu": Row(1, torch.relu, "rectified({0})", lambda g, y, x: [(y <= 0).where(0, g)]),
    "square": Row(1, torch.square, "({0} * {0})", lambda g, y, x: [g * 2 * x]),
    "reciprocal": Row(1, torch.reciprocal, "(1 / {0})", lambda g, y, x: [-g * y * y],
                      quick="quick_quotient(1, {0})"),
    "sqrt": Row(1, torch.sqrt, "sqrt({0})", lambda g, y, x: [g / (y * 2)]),
    "rsqrt": Row(1, torch.rsqrt, "rsqrt({0})", lambda g, y, x: [g * -0.5 * (y * y * y)]),
    "exp": Row(1, torch.exp, "exp({0})", lambda g, y, x: [g * y], quick="quick_exp({0})"),
    "exp2": Row(1, torch.exp2, "exp2({0})", lambda g, y, x: [g * y * math.log(2)]),
    "expm1": Row(1, torch.expm1, "expm1({0})", lambda g, y, x: [g * (y + 1)],
                 quick="quick_expm1({0})"),
    "log": Row(1, torch.log, "log({0})", lambda g, y, x: [g / x], quick="quick_log({0})"),
    "log2": Row(1, torch.log2, "log2({0})", lambda g, y, x: [g / (x * math.log(2))]),
    "log10": Row(1, torch.log10, "log10({0})", lambda g, y, x: [g / (x * math.log(10))]),
    "log1p": Row(1, torch.log1p, "log1p({0})", lambda g, y, x: [g / (x + 1)],
                 quick="quick_log1p({0})"),
    "sigmoid": Row(1, torch.sigmoid, "sigmoid({0})", lambda g, y, x: [g * y - g * y * y],
                   quick="quick_sigmoid({0})"),
    "erf": Row(1, torch.erf, "erf({0})",
               lambda g, y, x: [g * _ERF_SLOPE * (-x * x).apply("exp")], quick="quick_erf({0})"),
    "erfc": Row(1, torch.erfc, "erfc({0})",
                lambda g, y, x: [g * -_ERF_SLOPE * (-x * x).apply("exp")]),
    "sin": Row(1, torch.sin, "sin({0})", lambda g, y, x: [g * x.apply("cos")],
               quick="quick_sin({0})"),
    "cos": Row(1, torch.cos, "cos({0})", lambda g, y, x: [-g * x.apply("sin")],
               quick="quick_cos({0})"),
    "tan": Row(1, torch.tan, "tan({0})", lambda g, y, x: [g * (1 + y * y)]),
    "asin": Row(1, torch.asin, "asin({0})", lambda g, y, x: [g * (1 - x * x).apply("rsqrt")]),
    "acos": Row(1, torch.acos, "acos({0})", lambda g, y, x: [-g * (1 - x * x).apply("rsqrt")]),
    "atan": Row(1, torch.atan, "atan({0})", lambda g, y, x: [g / (1 + x * x)]),
    "sinh": Row(1, torch.sinh, "sinh({0})", lambda g, y, x: [g * x.apply("cosh")]),
    "cosh": Row(1, torch.cosh, "cosh({0})", lambda g, y, x: [g * x.apply("sinh")]),
    "tanh": Row(1, torch.tanh, "tanh({0})", lambda g, y, x: [g * (1 - y * y)],
                quick="quick_tanh({0})"),
    "asinh": Row(1, torch.asinh, "asinh({0})", lambda g, y, x: [g * (x * x + 1).apply("rsqrt")]),
    "acosh": Row(1, torch.acosh, "acosh({0})", lambda g, y, x: [g * (x * x - 1).apply("rsqrt")]),
    "atanh": Row(1, torch.atanh, "atanh({0})", lambda g, y, x: [g / (1 - x * x)]),

    "add": Row(2, torch.add, "({0} + {1})", lambda g, y, a, b: [g, g]),
    "sub": Row(2, torch.sub, "({0} - {1})", lambda g, y, a, b: [g, -g]),
    "mul": Row(2, torch.mul, "({0} * {1})", lambda g, y, a, b: [g * b, g * a]),
    "div": Row(2, torch.div, "({0} / {1})", _div_gradient, quick="quick_quotient({0}, {1})"),
    "pow": Row(2, torch.pow, "power({0}, {1})", _pow_gradient),
    "atan2": Row(2, torch.atan2, "atan2({0}, {1})", _atan2_gradient),
    "floor_divide": Row(2, torch.floor_divide, "floor_divide({0}, {1})"),
    "trunc_divide": Row(2, _trunc_divide, "trunc_divide({0}, {1})"),
    "remainder": Row(2, torch.remainder, "floor_remainder({0}, {1})",
                     lambda g, y, a, b: [g, -g * a.apply("floor_divide", b)]),
    "fmod": Row(2, torch.fmod, "trunc_remainder({0}, {1})",
                lambda g, y, a, b: [g, -g * a.apply("trunc_divide", b)]),
    "maximum": Row(2, torch.maximum, "maximum({0}, {1})",
                   lambda g, y, a, b: [_share(g, wins, a.apply("eq", b))
                                       for wins in (~(a < b), ~(b < a))]),
    "minimum": Row(2, torch.minimum, "minimum({0}, {1})",
                   lambda g, y, a, b: [_share(g, wins, a.apply("eq", b))
                                       for wins in (~(b < a), ~(a < b))]),
    # Unlike theirs, these gradients pass whole at a bound, and not at all at a NaN.
    "clamp_min": Row(2, torch.maximum, "maximum({0}, {1})",
                     lambda g, y, x, low: [(x >= low).where(g, 0), (x < low).where(g, 0)]),
    "clamp_max": Row(2, torch.minimum, "minimum({0}, {1})",
                     lambda g, y, x, high: [(x <= high).where(g, 0), (x > high).where(g, 0)]),

    "eq": Row(2, torch.eq, "({0} == {1})", dtype=torch.bool),
    "ne": Row(2, torch.ne, "({0} != {1})", dtype=torch.bool),
    "lt": Row(2, torch.lt, "({0} < {1})", dtype=torch.bool),
    "le": Row(2, torch.le, "({0} <= {1})", dtype=torch.bool),
    "gt": Row(2, torch.gt, "({0} > {1})", dtype=torch.bool),
    "ge": Row(2, torch.ge, "({0} >= {1})", dtype=torch.bool),

    "logical_not": Row(1, torch.logical_not, "(!{0})", dtype=torch.bool),
    "bitwise_not": Row(1, torch.bitwise_not, "(~{0})"),
    "bitwise_and": Row(2, torch.bitwise_and, "({0} & {1})"),
    "bitwise_or": Row(2, torch.bitwise_or, "({0} | {1})"),
    "bitwise_xor": Row(2, torch.bitwise_xor, "({0} ^ {1})"),
    "bitwise_left_shift": Row(2, torch.bitwise_left_shift, "shift_left({0}, {1})"),
    "bitwise_right_shift": Row(2, torch.bitwise_right_shift, "shift_right({0}, {1})"),
}
# fmt: on

COMPARISONS = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
PICKING = ("copy", "where", "neg", "abs", "relu", "maximum", "minimum", "clamp_min", "clamp_max")
"""The rows that round nothing."""


@dataclass(frozen=True)
class Elementwise(Op):
    """A row of `TABLE`. Broadcasts and casts are explicit: every operand has the result's shape
    and, but for the condition of `where`, the same dtype. `cast` gives its result's dtype."""

    name: str
    is_quick: bool = False
    """Whether a kernel may take the row's `quick` formula."""

    def check(self, node: Node) -> None:
        row, result, operands = TABLE[self.name], node.result, node.operands
        require(len(operands) == row.arity, f"it takes {row.arity} operands")
        require(all(x.shape == result.shape for x in operands), "all have the result's shape")
        if self.name == "where":
            require(operands[0].dtype == torch.bool, "the condition is a bool")
            operands = operands[1:]
        require(len({x.dtype for x in operands}) == 1, "the operands have one dtype")
        dtype = row.dtype or operands[0].dtype
        require(self.name == "cast" or result.dtype == dtype, f"the result is a {dtype}")

    def factors(self, node: Node) -> FactorRule:
        return aligned(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        # Each distinct element is computed once, and a broadcast stays a broadcast.
        distinct = [x[tuple(slice(None if step else 1) for step in x.stride())] for x in operands]
        return [TABLE[self.name].evaluate(*distinct).to(types[0].dtype).expand(types[0].shape)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        rule = TABLE[self.name].gradient
        if rule is None:
            return [build.full(0, x.dtype, x.shape) for x in node.operands]
        values = [*cotangents, node.result, *node.operands]
        return [
            None if term is None else term.value
            for term in rule(*(Term(build, x) for x in values if x))
        ]

    def __str__(self) -> str:
        return f"{self.name}[quick]" if self.is_quick else self.name
