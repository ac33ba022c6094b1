"""Ops that keep a value, and say where its elements are to lie."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import aligned, opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


class Identity(Op):
    def check(self, node: Node) -> None:
        require(node.result.type == node.operands[0].type, "the type is kept")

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


@dataclass(frozen=True)
class Place(Identity):
    """A user's `shard`, for a mesh of any extents."""

    dims: tuple[int | None, ...]
    """The dimension that each axis of the mesh splits."""

    def __str__(self) -> str:
        return f"place{list(self.dims)}"


@dataclass(frozen=True)
class Retile(Op):
    """DTensor's `to_local` or `from_local`: each rank's tile as a tensor of its own, or back."""

    dims: tuple[int | None, ...]
    """The dimension of the DTensor that each axis of the mesh splits."""
    to_local: bool

    def check(self, node: Node) -> None:
        require(node.result.dtype == node.operands[0].dtype, "the dtype is kept")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        """On one rank."""
        return operands

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (cotangent,), back = cotangents, Retile(self.dims, not self.to_local)
        assert cotangent is not None
        return [build.emit(back, [cotangent], node.operands[0].type, cotangent.name)]

    def __str__(self) -> str:
        return f"{'to' if self.to_local else 'from'}_local{list(self.dims)}"
