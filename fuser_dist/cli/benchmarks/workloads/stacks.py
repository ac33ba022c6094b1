"""Stacks of Pairformer blocks: our own, and Boltz's."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module, util
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import fuser_dist
from fuser_dist.alphafold import Architecture, PairformerBlock, parallelize
from fuser_dist.cli.benchmarks import bionemo
from fuser_dist.cli.benchmarks.tiles import TILES
from fuser_dist.cli.benchmarks.workloads.pairs import PairWorkload
from fuser_dist.cli.benchmarks.workloads.workload import Part, Sample
from fuser_dist.errors import FuserError
from fuser_dist.explain import Explanation

SINGLE_CHANNELS = Architecture().single_channels
STRIPS = (Shard(0), Shard(1), Shard(1))
"""How z lies between the blocks of a stack."""


class Stack(nn.Module):
    """Takes and returns z. The single track starts from a parameter."""

    def __init__(self, blocks: list[nn.Module], single: nn.Parameter) -> None:
        super().__init__()
        self.blocks, self.single = nn.ModuleList(blocks), single

    def forward(self, z: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        s, pairs, mask = self._first(z), _placed(z, STRIPS), _placed(mask, STRIPS)
        for block in self.blocks:
            s, pairs = block(s, pairs, None, mask)
        return _placed(pairs, TILES)

    def explain(self, z: torch.Tensor, mask: torch.Tensor) -> Explanation:
        """Of the first block, if the blocks are compiled."""
        first: Any = self.blocks[0]
        return first.explain(self._first(z), _placed(z, STRIPS), None, _placed(mask, STRIPS))

    def _first(self, z: torch.Tensor) -> torch.Tensor:
        return self.single.expand(*z.shape[:2], -1).contiguous()


def _placed(x: torch.Tensor, placements: Sequence[Shard]) -> torch.Tensor:
    return fuser_dist.shard(x, x.device_mesh, placements) if isinstance(x, DTensor) else x


class Pairformer(PairWorkload):
    name = "pairformer"
    stacked = True
    handwritten_peers = ("bionemo",)

    def module(self) -> nn.Module:
        blocks = [PairformerBlock(Architecture(self.channels)) for _ in range(self.blocks)]
        return Stack([*blocks], nn.Parameter(torch.empty(SINGLE_CHANNELS)))

    def compile(self, module: Any, **options: Any) -> Any:
        """Block by block, so that all share a compilation."""
        return Stack(
            [fuser_dist.compile(block, **options) for block in module.blocks], module.single
        )

    def handwritten(self, peer: str, module: nn.Module) -> Callable[..., torch.Tensor]:
        return bionemo.stack(self.unit, self.blocks)

    def part(self, module: Any) -> Part:
        z, mask = super().part(module).arguments
        s = torch.empty(self.batch, self.tokens, SINGLE_CHANNELS, dtype=self.dtype, device="meta")
        return Part(module.blocks[0], [s, z, None, mask], [None, STRIPS, None, STRIPS])

    def sample(self, module: nn.Module, elements: int) -> Sample | None:
        return self.whole_if_small(module, elements)


class _BoltzLayers(nn.Module):
    """As Boltz runs them: float32 weights and z, under autocast."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        if util.find_spec("boltz") is None:
            raise FuserError("the boltz workload needs Boltz: pip install --no-deps boltz==2.2.1")
        stack = import_module("boltz.model.layers.pairformer").PairformerModule
        self.stack = stack(SINGLE_CHANNELS, channels, blocks, dropout=0.0, v2=True)
        self.single = nn.Parameter(torch.empty(SINGLE_CHANNELS))

    def forward(
        self, z: torch.Tensor, mask: torch.Tensor, use_kernels: bool = False
    ) -> torch.Tensor:
        s = self.single.expand(*z.shape[:2], -1).contiguous()
        with torch.autocast(z.device.type, torch.bfloat16):
            s, z = self.stack.train(torch.is_grad_enabled())(s, z, mask[:, 0], mask, use_kernels)
        return z


class Boltz(PairWorkload):
    name = "boltz"
    stacked = True
    only_dtype = torch.float32
    handwritten_peers = ("cuequivariance",)

    def module(self) -> nn.Module:
        return _BoltzLayers(self.channels, self.blocks)

    def compile(self, module: nn.Module, **options: Any) -> Any:
        patched = copy.deepcopy(module, {id(x): x for x in module.parameters()})
        parallelize(patched, None, **options)
        return patched

    def handwritten(self, peer: str, module: nn.Module) -> Callable[..., torch.Tensor]:
        return partial(module, use_kernels=True)

    def sample(self, module: nn.Module, elements: int) -> None:
        """Boltz casts to float32 inside, so it has no float64 reference."""
