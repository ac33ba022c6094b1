"""Reductions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import labelled
from fuser_dist.ir.term import Scalar, Term
from host_ir.program import Operator

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


COMBINERS: dict[Operator, str] = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}
"""The elementwise op that merges two partial results."""


def identity(operator: Operator, dtype: torch.dtype) -> Scalar:
    """What reducing no elements gives."""
    if operator in ("sum", "prod"):
        return int(operator == "prod")
    if dtype == torch.bool:
        return operator == "min"
    if dtype.is_floating_point:
        return math.inf if operator == "min" else -math.inf
    return torch.iinfo(dtype).max if operator == "min" else torch.iinfo(dtype).min


def reduction_gradient(
    operator: Operator, x: Term, g: Term, among_rivals: Callable[[Operator, Term], Term]
) -> Term:
    """The cotangent of `x`, whose elements each went into a result with the cotangent `g`.

    `among_rivals` gives each element the reduction over all that went into the same result.
    """
    if operator == "sum":
        return g
    if operator == "prod":
        # The product of the other elements, with no division by a zero.
        zero = x.apply("eq", 0)
        own, nonzero = zero.to(torch.int64), zero.where(1, x)
        others = among_rivals("prod", nonzero) / nonzero
        return g * (among_rivals("sum", own) > own).where(0, others)
    wins = x.apply("eq", among_rivals(operator, x)) | x.apply("ne", x)
    wide = widened(x.value.dtype)
    share = g.to(wide) / among_rivals("sum", wins.to(wide))
    return wins.where(share.to(x.value.dtype), 0)


@dataclass(frozen=True)
class Reduce(Op):
    """Drops `dims`, which ascend. Half types accumulate in float32; max and min keep a NaN."""

    operator: Operator
    dims: tuple[int, ...]

    def check(self, node: Node) -> None:
        (x,) = node.operands
        known = tuple(dim for dim in range(x.ndim) if dim in self.dims)
        require(bool(known) and known == self.dims, "the reduced dimensions exist and ascend")
        kept = TensorType(tuple(x.shape[dim] for dim in self._kept(x.ndim)), x.dtype)
        require(node.result.type == kept, f"the result is a {kept}")

    def factors(self, node: Node) -> FactorRule:
        ndim = node.operands[0].ndim
        return labelled(node, [range(ndim)], [self._kept(ndim)], operator=self.operator)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        (x,), shape, dtype = operands, types[0].shape, types[0].dtype
        if x.numel() == 0:
            return [torch.full(shape, identity(self.operator, dtype), dtype=dtype, device=device)]
        if self.operator == "sum":
            return [x.sum(self.dims, dtype=dtype)]
        if self.operator == "prod":
            rows = x.permute(*self._kept(x.ndim), *self.dims).reshape(*shape, -1)
            return [rows.prod(-1, dtype=widened(dtype)).to(dtype)]
        return [x.amax(self.dims) if self.operator == "max" else x.amin(self.dims)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (x,), (g,) = node.operands, cotangents
        assert g is not None
        spread = Term(build, build.unsqueeze(g, self.dims))
        gradient = reduction_gradient(
            self.operator, Term(build, x), spread, lambda op, term: term.reduce(op, self.dims)
        )
        return [build.broadcast(gradient.value, x.shape)]

    def _kept(self, ndim: int) -> list[int]:
        return [dim for dim in range(ndim) if dim not in self.dims]

    def __str__(self) -> str:
        return f"{self.operator}[{','.join(map(str, self.dims))}]"
