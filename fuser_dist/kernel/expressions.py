"""Typed scalar expressions.

Python's operators build them, and lift Python numbers to the other operand's type. Integer
arithmetic is kept as a sum of terms and simplified from the variables' bounds as it is built, so
with `lane` in `range(32)`, `(warp * 32 + lane) // 32` is `warp`. `//` and `%` are for operands that
are not negative. `==` compares structure; the run-time comparison is `equal`.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch

from fuser_dist.ir.dtypes import HALVES, QUARTERS
from fuser_dist.kernel.types import Pointer, Space, Type, is_integer

Bounds = tuple[float, float]
"""A least and a greatest value; neither need be reached."""

UNBOUNDED: Bounds = (-math.inf, math.inf)


class Expression:
    """Subclasses are frozen dataclasses with a `type`."""

    type: Any

    @property
    def bounds(self) -> Bounds:
        return UNBOUNDED

    @property
    def operands(self) -> tuple[Expression, ...]:
        values = (getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]
        flat = (item for each in values for item in (each if isinstance(each, tuple) else [each]))
        return tuple(item for item in flat if isinstance(item, Expression))

    def walk(self) -> tuple[Expression, ...]:
        """This expression and all that it is made of."""
        return self, *self._parts

    @cached_property
    def _parts(self) -> tuple[Expression, ...]:
        return tuple(part for operand in self.operands for part in operand.walk())

    def __bool__(self) -> bool:
        raise TypeError("an expression is known only when the kernel runs: use `when` or `select`")

    def __add__(self, other: Operand) -> Expression:
        return binary("+", self, other)

    def __radd__(self, other: Operand) -> Expression:
        return binary("+", other, self)

    def __sub__(self, other: Operand) -> Expression:
        return binary("-", self, other)

    def __rsub__(self, other: Operand) -> Expression:
        return binary("-", other, self)

    def __mul__(self, other: Operand) -> Expression:
        return binary("*", self, other)

    def __rmul__(self, other: Operand) -> Expression:
        return binary("*", other, self)

    def __floordiv__(self, other: Operand) -> Expression:
        return binary("/", self, other)

    __truediv__ = __floordiv__

    def __mod__(self, other: Operand) -> Expression:
        return binary("%", self, other)

    def __lshift__(self, other: Operand) -> Expression:
        return binary("<<", self, other)

    def __rshift__(self, other: Operand) -> Expression:
        return binary(">>", self, other)

    def __and__(self, other: Operand) -> Expression:
        return binary("&&" if self.type == torch.bool else "&", self, other)

    def __or__(self, other: Operand) -> Expression:
        return binary("||" if self.type == torch.bool else "|", self, other)

    def __xor__(self, other: Operand) -> Expression:
        return binary("^", self, other)

    def __invert__(self) -> Expression:
        return Formula("!{0}" if self.type == torch.bool else "~{0}", (self,), self.type)

    def __lt__(self, other: Operand) -> Expression:
        return binary("<", self, other)

    def __le__(self, other: Operand) -> Expression:
        return binary("<=", self, other)

    def __gt__(self, other: Operand) -> Expression:
        return binary(">", self, other)

    def __ge__(self, other: Operand) -> Expression:
        return binary(">=", self, other)


Operand = Expression | bool | int | float


@dataclass(frozen=True)
class Literal(Expression):
    value: bool | int | float
    type: torch.dtype

    @property
    def bounds(self) -> Bounds:
        return (self.value, self.value) if is_integer(self.type) else UNBOUNDED


@dataclass(frozen=True, eq=False)
class Variable(Expression):
    """A parameter, a loop's index or a local, known by identity."""

    name: str
    type: Type
    range: Bounds = UNBOUNDED
    mutable: bool = False

    @property
    def bounds(self) -> Bounds:
        return self.range


@dataclass(frozen=True)
class Builtin(Expression):
    """A number that CUDA gives each thread, such as `threadIdx.x`."""

    name: str
    range: Bounds
    type = torch.int32

    @property
    def bounds(self) -> Bounds:
        return self.range


@dataclass(frozen=True, eq=False)
class Buffer(Expression):
    """A flat array, known by identity. As an expression, it is its first element's address."""

    name: str
    dtype: torch.dtype
    space: Space
    size: int | None = None
    """In elements; None for global memory."""
    offset: int = 0
    """In bytes, from the start of the block's shared memory."""
    writable: bool = True

    @property
    def type(self) -> Pointer:
        return Pointer(self.dtype, self.space)

    def __getitem__(self, index: Operand) -> Element:
        return Element(self, lift(index))

    def at(self, index: Operand) -> Address:
        return Address(self, lift(index))


@dataclass(frozen=True)
class Element(Expression):
    """`buffer[index]`, to read or to assign."""

    buffer: Buffer
    index: Expression

    @property
    def type(self) -> torch.dtype:
        return self.buffer.dtype


@dataclass(frozen=True)
class Address(Expression):
    """`&buffer[index]`."""

    buffer: Buffer
    index: Expression

    @property
    def type(self) -> Pointer:
        return self.buffer.type


Location = Address | Buffer


def buffer_of(location: Location) -> Buffer:
    return location.buffer if isinstance(location, Address) else location


@dataclass(frozen=True)
class Sum(Expression):
    """Integer terms, each times its coefficient, plus a constant."""

    terms: tuple[Expression, ...]
    coefficients: tuple[int, ...]
    constant: int
    type: torch.dtype

    @cached_property
    def bounds(self) -> Bounds:
        ends = [
            sorted(end * coefficient for end in term.bounds)
            for term, coefficient in zip(self.terms, self.coefficients, strict=True)
        ]
        lows, highs = zip(*ends, strict=True)
        return sum(lows) + self.constant, sum(highs) + self.constant


@dataclass(frozen=True)
class Binary(Expression):
    """One of C's operators, or `min` or `max`, on operands of one type."""

    operator: str
    left: Expression
    right: Expression
    type: torch.dtype

    @cached_property
    def bounds(self) -> Bounds:
        (low, high), (right_low, right_high) = self.left.bounds, self.right.bounds
        if self.operator in ("min", "max"):
            return _FOLDS[self.operator](low, right_low), _FOLDS[self.operator](high, right_high)
        if low < 0 or right_low < 0 or not is_integer(self.type):
            return UNBOUNDED
        match self.operator:
            case "*":
                return low * right_low, high * right_high if high and right_high else 0
            case "/":
                return 0, high if high == math.inf else high // max(right_low, 1)
            case "%":
                return 0, min(high, right_high - 1)
            case "&":
                return 0, min(high, right_high)
            case "^" | "|" if max(high, right_high) < math.inf:
                return 0, (1 << int(max(high, right_high)).bit_length()) - 1
        return (0, high) if self.operator == ">>" else UNBOUNDED


@dataclass(frozen=True)
class Convert(Expression):
    operand: Expression
    type: torch.dtype

    @property
    def bounds(self) -> Bounds:
        low, high = self.operand.bounds
        return (low, high) if low >= 0 and self.type.itemsize >= 4 else UNBOUNDED


@dataclass(frozen=True)
class Formula(Expression):
    """C text over `{0}`, `{1}`, ...: a row of the elementwise table, or a conditional."""

    template: str
    arguments: tuple[Expression, ...]
    type: Type


def lift(value: Operand, type: torch.dtype | None = None) -> Expression:
    """A Python number as a literal: of `type`, or else a bool, int or float."""
    if isinstance(value, Expression):
        return value
    if type is None or isinstance(value, bool):
        type = {bool: torch.bool, int: torch.int32, float: torch.float32}[value.__class__]
    if type == torch.bool:
        return Literal(bool(value), type)
    return Literal(int(value) if is_integer(type) else float(value), type)


def convert(value: Operand, type: torch.dtype) -> Expression:
    """`value` as another type. As in torch, a narrow float is reached and left through float."""
    value = lift(value)
    if value.type == type:
        return value
    exact = type.itemsize >= 4 and not type.is_complex and is_integer(value.type)
    if exact and isinstance(value, Literal) and 0 <= value.value < 2**24:
        return lift(value.value, type)
    ends = type, value.type
    if any(each in HALVES + QUARTERS for each in ends) and torch.float32 not in ends:
        value = Convert(value, torch.float32)
    return Convert(value, type)


def select(condition: Expression, chosen: Operand, otherwise: Operand) -> Expression:
    """Evaluates only the operand that it takes."""
    chosen, otherwise = _unify(chosen, otherwise)
    if isinstance(condition, Literal):
        return chosen if condition.value else otherwise
    return Formula("{0} ? {1} : {2}", (condition, chosen, otherwise), chosen.type)


def equal(left: Operand, right: Operand) -> Expression:
    return binary("==", left, right)


def minimum(left: Operand, right: Operand) -> Expression:
    return binary("min", left, right)


def maximum(left: Operand, right: Operand) -> Expression:
    return binary("max", left, right)


def binary(symbol: str, left: Operand, right: Operand) -> Expression:
    left, right = _unify(left, right)
    if symbol in ("&&", "||"):
        for known, other in ((left, right), (right, left)):
            if isinstance(known, Literal):
                return other if known.value == (symbol == "&&") else known
    if is_integer(left.type) and (simple := _simplify(symbol, left, right)) is not None:
        return simple
    return Binary(symbol, left, right, torch.bool if symbol in _COMPARISONS else left.type)


def _unify(left: Operand, right: Operand) -> tuple[Expression, Expression]:
    """Numbers take the other operand's type, and of two integer types the wider wins."""
    left = lift(left, right.type if isinstance(right, Expression) else None)
    right = lift(right, left.type)
    if is_integer(left.type) and is_integer(right.type):
        type = max(left.type, right.type, key=lambda type: (type.itemsize, not type.is_signed))
        return convert(left, type), convert(right, type)
    return left, right


def _simplify(symbol: str, left: Expression, right: Expression) -> Expression | None:
    type = left.type
    if isinstance(left, Literal) and isinstance(right, Literal):
        return lift(_FOLDS[symbol](left.value, right.value), type)
    if symbol in ("+", "-"):
        return _combine(type, (left, 1), (right, 1 if symbol == "+" else -1))
    if symbol in ("min", "max", *_COMPARISONS):
        return _compare(symbol, left, right)
    if isinstance(left, Literal) and symbol in ("*", "^", "|", "&"):
        left, right = right, left
    if not isinstance(right, Literal):
        return left if left == Literal(0, type) else None
    constant = int(right.value)
    if symbol == "*":
        return _combine(type, (left, constant))
    if symbol in ("/", "%"):
        return _divide(symbol, left, constant)
    if constant:
        return None
    return right if symbol == "&" else left


def _compare(symbol: str, left: Expression, right: Expression) -> Expression | None:
    low, high = _combine(left.type, (left, 1), (right, -1)).bounds
    if symbol in ("min", "max"):
        if low < 0 < high:
            return None
        smaller, larger = (left, right) if high <= 0 else (right, left)
        return smaller if symbol == "min" else larger
    outcomes = {_FOLDS[symbol](difference, 0) for difference in (low, min(max(0, low), high), high)}
    return lift(outcomes.pop()) if len(outcomes) == 1 else None


def _divide(symbol: str, dividend: Expression, divisor: int) -> Expression | None:
    """With q and r not negative, `(q * d + r) / d` is `q + r / d`, and the remainder `r % d`."""
    type = dividend.type
    terms, constant = _terms(dividend)
    whole = [(term, count // divisor) for term, count in terms.items() if count % divisor == 0]
    quotient = _combine(type, *whole, (Literal(constant // divisor, type), 1))
    rest = _combine(type, (dividend, 1), (quotient, -divisor))
    if rest.bounds[0] >= 0 and rest.bounds[1] < divisor:
        return quotient if symbol == "/" else rest
    if min(quotient.bounds[0], rest.bounds[0]) < 0:
        return None
    part = Binary(symbol, rest, Literal(divisor, type), type)
    return quotient + part if symbol == "/" else part


def _terms(value: Expression) -> tuple[dict[Expression, int], int]:
    if isinstance(value, Sum):
        return dict(zip(value.terms, value.coefficients, strict=True)), value.constant
    return ({}, int(value.value)) if isinstance(value, Literal) else ({value: 1}, 0)


def _combine(type: torch.dtype, *parts: tuple[Expression, int]) -> Expression:
    total: dict[Expression, int] = {}
    constant = 0
    for part, factor in parts:
        terms, offset = _terms(part)
        constant += offset * factor
        for term, count in terms.items():
            total[term] = total.get(term, 0) + count * factor
    kept = {term: count for term, count in total.items() if count}
    if not kept:
        return Literal(constant, type)
    if not constant and list(kept.values()) == [1]:
        return next(iter(kept))
    return Sum(tuple(kept), tuple(kept.values()), constant, type)


_COMPARISONS = ("<", "<=", ">", ">=", "==")
_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.floordiv,
    "%": operator.mod,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "min": min,
    "max": max,
}
