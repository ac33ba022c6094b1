"""A builder that looks at what it has built, for the rewrites of `simplify`."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.ops import (
    Full,
    Rearrange,
)

DEPTH = 8
"""How many nodes a view or a lookup is moved past."""


class Rewriter(Builder):
    def __init__(self, is_sharded: bool) -> None:
        super().__init__()
        self.is_sharded = is_sharded
        self.users: dict[Value, list[Node | None]] = {}
        """In the original graph. None stands for the caller."""

    def _again(self, x: Value, operands: Sequence[Value], shape: Shape | None = None) -> Value:
        """The node of `x` on other operands, under the line that it came from."""
        node, source = self.producers[x], self.source
        self.source = node.source
        y = self.emit(node.op, operands, TensorType(shape or operands[0].shape, x.dtype), x.name)
        self.source = source
        return y

    def _made_by(self, x: Value) -> tuple[object, tuple[Value, ...]] | None:
        node = self.producers.get(x)
        return (node.op, node.operands) if node else None

    def _is_private(self, x: Value) -> bool:
        """Whether no other node keeps `x` alive, or it costs nothing to make again."""
        node = self.producers.get(x)
        return len(self.users.get(x, ())) <= 1 or bool(node and isinstance(node.op, Rearrange))

    def _without(self, neutral: int, a: Value, b: Value) -> Value | None:
        return a if self._is_filled(b, neutral) else b if self._is_filled(a, neutral) else None

    def _is_filled(self, x: Value, number: int) -> bool:
        match self._made_by(self._filling(x) or x):
            case Full(value), ():
                return value == number
        return False

    def _filling(self, x: Value) -> Value | None:
        """The constant that `x` is a broadcast of."""
        match self._made_by(x):
            case Rearrange(), (y,):
                return self._filling(y)
            case Full(), ():
                return x
        return None


def permutes(dims: Sequence[int | None], x: Value) -> bool:
    return len(dims) == x.ndim and None not in dims


def is_exact(narrow: torch.dtype, wide: torch.dtype) -> bool:
    floats = narrow.is_floating_point and wide.is_floating_point
    return narrow == torch.bool or (floats and narrow.itemsize < wide.itemsize)
