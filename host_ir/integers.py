"""Integer expressions of a rank's coordinates and of loop indices.

One host program serves every rank because its extents, offsets and peers are such expressions. An
expression is kept as a sum of products, so equal polynomials compare equal, and whatever the
variables' ranges decide is folded away: an even split leaves plain `int`s.
"""

from __future__ import annotations

import math
import operator
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np


class Expression:
    """An integer that is not known until its variables are."""

    @property
    def bounds(self) -> tuple[int, int]:
        """A least and a greatest value; neither need be reached."""
        raise NotImplementedError

    def __add__(self, other: Int) -> Int:
        terms = Counter(_terms(self))
        terms.update(_terms(other))
        return _from_terms(terms)

    def __mul__(self, other: Int) -> Int:
        terms: Counter[_Product] = Counter()
        for left, left_count in _terms(self).items():
            for right, right_count in _terms(other).items():
                terms[tuple(sorted(left + right, key=str))] += left_count * right_count
        return _from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Int:
        return self * -1

    def __sub__(self, other: Int) -> Int:
        return self + -other

    def __rsub__(self, other: Int) -> Int:
        return -self + other

    def __floordiv__(self, divisor: int) -> Int:
        low, high = self.bounds
        if low // divisor == high // divisor:
            return low // divisor
        if is_multiple(self, divisor):
            return _from_terms({atoms: n // divisor for atoms, n in _terms(self).items()})
        return Call("//", self, divisor)

    def __mod__(self, divisor: int) -> Int:
        low, high = self.bounds
        if low // divisor == high // divisor:
            return self - low // divisor * divisor
        return 0 if is_multiple(self, divisor) else Call("%", self, divisor)


Int = int | Expression
_Product = tuple[Expression, ...]


@dataclass(frozen=True)
class Variable(Expression):
    """A mesh coordinate or a loop index, in `range(extent)`."""

    name: str
    extent: int

    @property
    def bounds(self) -> tuple[int, int]:
        return 0, self.extent - 1

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class Call(Expression):
    """`min`, `max`, or floor division or remainder by a positive constant."""

    function: str
    left: Int
    right: Int

    @cached_property
    def bounds(self) -> tuple[int, int]:
        (left_low, left_high), (right_low, right_high) = bounds(self.left), bounds(self.right)
        if self.function == "%":
            return 0, right_high - 1
        apply = _FUNCTIONS[self.function]
        return bounds(apply(left_low, right_low))[0], bounds(apply(left_high, right_high))[1]

    def __str__(self) -> str:
        if self.function.isalpha():
            return f"{self.function}({self.left}, {self.right})"
        left = f"({self.left})" if isinstance(self.left, Sum) else self.left
        return f"({left} {self.function} {self.right})"


@dataclass(frozen=True)
class Sum(Expression):
    """Products of variables and calls, each with its coefficient."""

    terms: tuple[tuple[_Product, int], ...]

    @cached_property
    def bounds(self) -> tuple[int, int]:
        low = high = 0
        for atoms, coefficient in self.terms:
            ends = {coefficient}
            for atom in atoms:
                ends = {end * bound for end in (min(ends), max(ends)) for bound in atom.bounds}
            low, high = low + min(ends), high + max(ends)
        return low, high

    def __str__(self) -> str:
        text = ""
        for atoms, coefficient in sorted(self.terms, key=lambda term: term[1] < 0):
            factors = [abs(coefficient)] * (abs(coefficient) != 1 or not atoms) + list(atoms)
            text += (" - " if coefficient < 0 else " + ") + "*".join(map(str, factors))
        return text[3:] if text.startswith(" + ") else "-" + text[3:]


def bounds(value: Int) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else value.bounds


def minimum(left: Int, right: Int) -> Int:
    if _at_most(left, right):
        return left
    return right if _at_most(right, left) else Call("min", left, right)


def maximum(left: Int, right: Int) -> Int:
    if _at_most(left, right):
        return right
    return left if _at_most(right, left) else Call("max", left, right)


def is_multiple(value: Int, divisor: int) -> bool:
    """Whether `value` is a multiple of `divisor` whatever its variables are."""
    return all(coefficient % divisor == 0 for coefficient in _terms(value).values())


def substitute(value: Int, bindings: Mapping[Variable, Int]) -> Int:
    """`value` with the bound variables replaced; the others stay."""
    match value:
        case Variable():
            return bindings.get(value, value)
        case Call(function, left, right):
            return _FUNCTIONS[function](substitute(left, bindings), substitute(right, bindings))
        case Sum(terms):
            return sum(
                math.prod((substitute(atom, bindings) for atom in atoms), start=coefficient)
                for atoms, coefficient in terms
            )
    return value


def evaluate(value: Int, bindings: Mapping[Variable, int]) -> int:
    return int(tabulate(value, bindings))


def tabulate(value: Int, bindings: Mapping[Variable, Any]) -> Any:
    """Evaluates for a whole array of bindings at once, which is what keeps large groups quick."""
    match value:
        case int():
            return value
        case Variable():
            if value not in bindings:
                raise NameError(f"{value} is used outside its loop or collective")
            return bindings[value]
        case Call(function, left, right):
            return _UFUNCS[function](tabulate(left, bindings), tabulate(right, bindings))
        case Sum(terms):
            return sum(
                math.prod([tabulate(atom, bindings) for atom in atoms], start=coefficient)
                for atoms, coefficient in terms
            )


def variables(value: Int) -> frozenset[Variable]:
    match value:
        case Variable():
            return frozenset([value])
        case Call(_, left, right):
            return variables(left) | variables(right)
        case Sum(terms):
            return frozenset().union(*(variables(atom) for atoms, _ in terms for atom in atoms))
    return frozenset()


def _at_most(left: Int, right: Int) -> bool:
    return bounds(left - right)[1] <= 0


def _terms(value: Int) -> dict[_Product, int]:
    if isinstance(value, Sum):
        return dict(value.terms)
    return {(): value} if isinstance(value, int) else {(value,): 1}


def _from_terms(terms: Mapping[_Product, int]) -> Int:
    kept = [term for term in terms.items() if term[1]]
    kept.sort(key=lambda term: (not term[0], list(map(str, term[0]))))
    match kept:
        case []:
            return 0
        case [((), constant)]:
            return constant
        case [((atom,), 1)]:
            return atom
    return Sum(tuple(kept))


_UFUNCS = {"min": np.minimum, "max": np.maximum, "//": np.floor_divide, "%": np.mod}
_FUNCTIONS: dict[str, Callable[[Int, Int], Int]] = {
    "min": minimum,
    "max": maximum,
    "//": operator.floordiv,
    "%": operator.mod,
}
