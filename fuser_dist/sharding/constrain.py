"""The op by which a front end pins a value's sharding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser_dist.errors import require
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ops.rules import aligned
from fuser_dist.sharding.sharding import Sharding


@dataclass(frozen=True)
class Constrain(Op):
    """The identity, whose result has exactly this sharding. Planning removes it."""

    sharding: Sharding

    def check(self, node: Node) -> None:
        require(node.result.type == node.operands[0].type, "the type is kept")
        require(node.result.shape == self.sharding.shape, "the sharding has the value's shape")

    def factors(self, node: Node) -> FactorRule:
        return aligned(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return operands

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        return cotangents

    def __str__(self) -> str:
        return f"constrain{self.sharding}"
