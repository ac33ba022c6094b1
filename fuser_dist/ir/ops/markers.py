"""Ops that compute nothing and only steer differentiation, which removes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


class Marker(Op):
    """The results are the first operands."""

    def check(self, node: Node) -> None:
        passed = [x.type for x in node.operands[: len(node.results)]]
        require(passed == [x.type for x in node.results], "the results are the first operands")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return operands[: len(types)]


@dataclass(frozen=True)
class Detach(Marker):
    """Stops the gradient."""

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        return [None]

    def __str__(self) -> str:
        return "detach"


@dataclass(frozen=True)
class CustomGradient(Marker):
    """Sends the gradient to the remaining operands by `rule`, past whatever computed the first.

    `rule` takes the builder, the cotangents and all the operands, and returns the cotangents of
    the remaining operands, or of the first few of them.
    """

    rule: Callable[[Builder, Sequence[Value | None], Sequence[Value]], Sequence[Value | None]]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        gradients = [*[None] * len(node.results), *self.rule(build, cotangents, node.operands)]
        return gradients + [None] * (len(node.operands) - len(gradients))

    def __str__(self) -> str:
        return "custom_gradient"
