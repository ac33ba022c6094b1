"""Indexing and long reductions, on one device. `tokens` counts their rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
from torch import nn

from fuser_dist.cli.benchmarks.sources import Random, Source, Stored
from fuser_dist.cli.benchmarks.workloads.workload import Stage, Workload

EDGES_PER_NODE = 16


def cross_entropy(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
    return -wide.log_softmax(-1).gather(-1, labels.unsqueeze(-1)).mean()


def edge_update(
    x: torch.Tensor, weights: torch.Tensor, sources: torch.Tensor, destinations: torch.Tensor
) -> torch.Tensor:
    return torch.zeros_like(x).index_add(0, destinations, x[sources] * weights)


def variance(x: torch.Tensor) -> torch.Tensor:
    return x.var()


class Function(nn.Module):
    def __init__(self, function: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: torch.Tensor) -> torch.Tensor:
        return self.function(*arguments)


class RowWorkload(Workload):
    forward = (Stage(1),)
    backward = (Stage(2),)

    @property
    def unit(self) -> tuple[int, ...]:
        return self.tokens, self.channels

    def cotangent(self) -> Source:
        return Stored(torch.ones(()), self.dtype)

    def indices(self, extent: int, stream: int) -> Random:
        return Random((self.tokens,), torch.int64, self.seed, stream, lambda u: u.double() * extent)


class CrossEntropy(RowWorkload):
    name = "cross_entropy"
    usual_tokens = 8192
    usual_channels = 128_000

    def module(self) -> nn.Module:
        return Function(cross_entropy)

    def inputs(self) -> Sequence[Source]:
        return self.normal(self.unit, 0), self.indices(self.channels, 1)


class EdgeUpdate(RowWorkload):
    name = "gnn"
    usual_tokens = 4_000_000
    differentiable = 2

    def module(self) -> nn.Module:
        return Function(edge_update)

    def inputs(self) -> Sequence[Source]:
        nodes = -(-self.tokens // EDGES_PER_NODE)
        x = self.normal((nodes, self.channels), 0)
        return x, self.normal(self.unit, 1), self.indices(nodes, 2), self.indices(nodes, 3)

    def cotangent(self) -> Source:
        return self.normal(self.inputs()[0].shape, 9)


class Variance(RowWorkload):
    name = "variance"
    usual_tokens = 32_768
    usual_channels = 16_384

    def module(self) -> nn.Module:
        return Function(variance)

    def inputs(self) -> Sequence[Source]:
        return (self.normal(self.unit, 0),)
