"""Layers of the pair stack."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any, ClassVar

import torch
from torch import nn

from fuser_dist.alphafold import Transition, TriangleAttention, TriangleMultiplication
from fuser_dist.alphafold.triangle import PRODUCTS
from fuser_dist.cli.benchmarks import bionemo, sizes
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

    def whole_if_small(self, module: nn.Module, elements: int) -> Sample | None:
        """The sample of a module in which every pair depends on every other."""
        if self.batch * self.tokens**3 * 16 * self.blocks > elements:
            return None
        whole = tuple(map(torch.arange, self.unit[:3]))
        return Sample(copy.deepcopy(module).double(), whole, whole)


class Triangle(PairWorkload):
    name = "triangle"
    directed = True
    handwritten_peers: ClassVar[tuple[str, ...]] = ("cuequivariance",)
    forward = (Stage(3, 4), Stage(products=1), Stage(3, 2))
    backward = (Stage(5, 6), Stage(products=2), Stage(5, 12))

    def module(self) -> nn.Module:
        return TriangleMultiplication(self.channels, direction=self.direction)

    def handwritten(self, peer: str, module: nn.Module) -> Callable[..., torch.Tensor]:
        weights = {key.replace(".", "_"): weight for key, weight in module.named_parameters()}

        def update(z: torch.Tensor, mask: torch.Tensor) -> Any:
            kernel = import_module("cuequivariance_torch").triangle_multiplicative_update
            return kernel(z, direction=self.direction, mask=mask, **weights)

        return update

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
    handwritten_peers = ()

    def module(self) -> nn.Module:
        return GatedMultiplication(self.channels, direction=self.direction)


class ResidualAttention(TriangleAttention):
    def forward(self, z: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        return z + super().forward(z, mask)


class Attention(PairWorkload):
    """Triangle attention and its residual. Outgoing edges share their starting node."""

    name = "attention"
    directed = True
    handwritten_peers = ("bionemo",)

    @property
    def node(self) -> str:
        return "starting" if self.direction == "outgoing" else "ending"

    def module(self) -> nn.Module:
        return ResidualAttention(self.channels, node=self.node)

    def handwritten(self, peer: str, module: nn.Module) -> Callable[..., torch.Tensor]:
        return bionemo.triangle_attention(self.unit, self.node)

    def sample(self, module: nn.Module, elements: int) -> Sample | None:
        return self.whole_if_small(module, elements)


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
