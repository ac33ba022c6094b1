"""Statistics of long rows in one pass, where a plain reduction would need two."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import labelled


@dataclass(frozen=True)
class Summarize(Op):
    """Over `dims` of a tile, `welford` gives the count, the mean and the sum of squares about it.
    `softmax` gives the maximum and the sum of `exp(x - maximum)`. Of no elements, sums are zero."""

    statistic: Literal["welford", "softmax"]
    dims: tuple[int, ...]

    def check(self, node: Node) -> None:
        require(len(node.results) == 2 + (self.statistic == "welford"), "it has all its results")

    def factors(self, node: Node) -> FactorRule:
        dims = range(node.operands[0].ndim)
        kept = [dim for dim in dims if dim not in self.dims]
        return labelled(node, [dims], [kept] * len(node.results), whole=self.dims)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        (x,), shape = operands, types[0].shape
        count = math.prod(x.shape[dim] for dim in self.dims)
        if self.statistic == "welford":
            mean = x.sum(self.dims, keepdim=True) / max(count, 1)
            return [
                x.new_full(shape, count),
                mean.reshape(shape),
                (x - mean).square().sum(self.dims),
            ]
        if count == 0:
            return [x.new_full(shape, -math.inf), x.new_zeros(shape)]
        peak = x.amax(self.dims, keepdim=True)
        return [peak.reshape(shape), (x - peak).masked_fill_(x == peak, 0).exp_().sum(self.dims)]

    def __str__(self) -> str:
        return f"{self.statistic}[{','.join(map(str, self.dims))}]"
