"""Values with arithmetic operators, so that gradients and compositions read as formulas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.ir.graph import Shape, Value
from host_ir.program import Operator

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

Scalar = bool | int | float | complex


def _operator(name: str, reflected: bool = False) -> Callable[[Term, Term | Scalar], Term]:
    def apply(self: Term, other: Term | Scalar) -> Term:
        operands = self.value, other.value if isinstance(other, Term) else other
        ordered = operands[::-1] if reflected else operands
        return Term(self.build, self.build.elementwise(name, *ordered))

    return apply


@dataclass(frozen=True)
class Term:
    """A value and the builder to which operations on it are added. Operands broadcast."""

    build: Builder
    value: Value

    @property
    def shape(self) -> Shape:
        return self.value.shape

    @property
    def ndim(self) -> int:
        return self.value.ndim

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    def apply(self, name: str, *others: Term | Scalar) -> Term:
        """The elementwise op `name` of this term and `others`."""
        operands = [other.value if isinstance(other, Term) else other for other in others]
        return Term(self.build, self.build.elementwise(name, self.value, *operands))

    def where(self, then: Term | Scalar, otherwise: Term | Scalar) -> Term:
        return self.apply("where", then, otherwise)

    def to(self, dtype: torch.dtype) -> Term:
        return Term(self.build, self.build.cast(self.value, dtype))

    def reduce(self, operator: Operator, dims: Sequence[int]) -> Term:
        """The reduction over `dims`, which stay, with extent 1."""
        reduced = self.build.reduce(operator, self.value, dims)
        return Term(self.build, self.build.unsqueeze(reduced, dims))

    def mean(self, dims: Sequence[int]) -> Term:
        count = math.prod(self.value.shape[dim] for dim in dims)
        return self.reduce("sum", dims) * (1 / count if count else math.nan)

    def digits(self, extents: Sequence[int]) -> list[Term]:
        """The indices of this row-major position, in a shape."""
        if len(extents) <= 1:
            return [self] if extents else []
        inner = math.prod(extents[1:])
        first = self.apply("floor_divide", inner)
        return [first, *(self - first * inner).digits(extents[1:])]

    def detach(self) -> Term:
        return Term(self.build, self.build.detach(self.value))

    def with_gradient_of(self, other: Term) -> Term:
        """This value, whose cotangent goes to `other` instead."""
        return Term(self.build, self.build.with_gradient_of(self.value, other.value))

    def __neg__(self) -> Term:
        return self.apply("neg")

    def __invert__(self) -> Term:
        return self.apply("logical_not")

    __add__, __radd__ = _operator("add"), _operator("add")
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul")
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __pow__ = _operator("pow")
    __and__, __or__ = _operator("bitwise_and"), _operator("bitwise_or")
    __lt__, __le__ = _operator("lt"), _operator("le")
    __gt__, __ge__ = _operator("gt"), _operator("ge")
