"""Ops with no operands."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op, Origin
from fuser_dist.ir.ops.rules import aligned
from fuser_dist.ir.term import Scalar

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


class Generator(Op):
    def factors(self, node: Node) -> FactorRule:
        return aligned(node)

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        return []


@dataclass(frozen=True)
class Full(Generator):
    """A constant with no dimensions, to be broadcast by `Rearrange`."""

    value: Scalar

    def check(self, node: Node) -> None:
        require(not node.operands and node.result.ndim == 0, "it has no operands or dimensions")

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return [torch.full((), self.value, dtype=types[0].dtype, device=device)]

    # Compared as text: 0.0 is not -0.0, and NaN is NaN.
    def __eq__(self, other: object) -> bool:
        return isinstance(other, Full) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __str__(self) -> str:
        return f"full[{self.value!r}]"


@dataclass(frozen=True)
class Iota(Generator):
    """`start`, `start + 1`, ... as a vector of int64."""

    start: int = 0

    def check(self, node: Node) -> None:
        require(not node.operands, "it has no operands")
        require(node.result.ndim == 1 and node.result.dtype == torch.int64, "it is an int64 vector")

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return [torch.arange(self.start, self.start + types[0].shape[0], device=device)]

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        return Iota(self.start + results[0][0])

    def __str__(self) -> str:
        return f"iota[{self.start}]" if self.start else "iota"
