"""Layers of the pair stack."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import torch
from torch import nn

from fuser_dist.alphafold import Transition, TriangleMultiplication
from fuser_dist.alphafold.triangle import PRODUCTS
from fuser_dist.cli.benchmarks import sizes
from fuser_dist.cli.benchmarks.sources import Random, Source
from fuser_dist.cli.benchmarks.workloads.workload import Sample, Stage, Workload


class PairWorkload(Workload):
    @property
    def unit(self) -> tuple[int, ...]:
        return self.batch, self.tokens, self.tokens, self.channels

    def inputs(self) -> Sequence[Source]:
        mask = Random(self.unit[:3], self.dtype, self.seed, 1, lambda uniform: uniform < 0.9)
        return self.normal(self.unit, 0), mask

    def check_sizes(self) -> None:
        super().check_sizes()
        sizes.check_weights(replace(self, blocks=1).module, self.channels, self.blocks)

    def sampled_tokens(self, elements: int) -> torch.Tensor:
        """Evenly spaced rows, the first and the last among them, that hold about `elements`."""
        count = max(2, elements // (self.batch * self.tokens * self.channels))
        return torch.linspace(0, self.tokens - 1, min(count, self.tokens)).round().long()


class Triangle(PairWorkload):
    name = "triangle"
    directed = True
    forward = (Stage(3, 4), Stage(products=1), Stage(3, 2))
    backward = (Stage(5, 6), Stage(products=2), Stage(5, 12))

    def module(self) -> nn.Module:
        return TriangleMultiplication(self.channels, direction=self.direction)

    def cuequivariance(self, module: nn.Module) -> Callable[..., torch.Tensor] | None:
        weights = {key.replace(".", "_"): weight for key, weight in module.named_parameters()}

        def update(z: torch.Tensor, mask: torch.Tensor) -> Any:
            peer = import_module("cuequivariance_torch").triangle_multiplicative_update
            return peer(z, direction=self.direction, mask=mask, **weights)

        return update if type(module) is TriangleMultiplication else None

    def sample(self, module: nn.Module, elements: int) -> Sample:
        """The update between some tokens needs only their rows (or columns, if incoming).

        On those the product is square already, and the output gate is cut to match it.
        """
        some, every = self.sampled_tokens(elements), torch.arange(self.tokens)
        rows, columns, dim = (some, every, 2) if self.direction == "outgoing" else (every, some, 1)
        reference = copy.deepcopy(module).double()
        reference.get_submodule("g_out").register_forward_pre_hook(
            lambda _, x: x[0].index_select(dim, some.to(x[0].device))
        )
        batch = torch.arange(self.batch)
        return Sample(reference, (batch, rows, columns), (batch, some, some))


class GatedMultiplication(TriangleMultiplication):
    """The gate comes before the output projection: a formula with no handwritten kernel."""

    def forward(self, z: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        x = self.norm_in(z)
        edges = self.p_in(x) * self.g_in(x).sigmoid()
        if mask is not None:
            edges = edges * mask.unsqueeze(-1)
        product = torch.einsum(PRODUCTS[self.direction], *edges.chunk(2, dim=-1))
        update: torch.Tensor = self.p_out(self.norm_out(product) * self.g_out(x).sigmoid())
        return update


class GatedTriangle(Triangle):
    name = "gated"

    def module(self) -> nn.Module:
        return GatedMultiplication(self.channels, direction=self.direction)


class SwiGLU(PairWorkload):
    name = "transition"
    forward = (Stage(2, 12),)
    backward = (Stage(3, 32),)

    def module(self) -> nn.Module:
        return Transition(self.channels, factor=4)

    def inputs(self) -> Sequence[Source]:
        return super().inputs()[:1]

    def sample(self, module: nn.Module, elements: int) -> Sample:
        rows = self.sampled_tokens(elements // 4)
        region = (torch.arange(self.batch), rows, torch.arange(self.tokens))
        return Sample(copy.deepcopy(module).double(), region, region)
