"""A small task to learn: completing the noisy, partly hidden distance maps of random chains."""

from __future__ import annotations

import torch
from torch import nn

from fuser_dist.alphafold import TriangleMultiplication

HIDDEN_SHARE = 0.4
NOISE = 0.1
UPDATE_DIRECTIONS = ("outgoing", "incoming")
"""Of the updates of a block."""


def distance_maps(batch: int, tokens: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """What is seen of each pair, [batch, N, N, 3], and its true distance, [batch, N, N]."""
    generator = torch.Generator().manual_seed(seed)
    bonds = nn.functional.normalize(torch.randn(batch, tokens, 3, generator=generator), dim=-1)
    positions = bonds.cumsum(1) / tokens**0.5 * 2
    distances = (positions[:, :, None] - positions[:, None, :]).norm(dim=-1)
    noisy = distances + NOISE * torch.randn(distances.shape, generator=generator)
    seen = (torch.rand(distances.shape, generator=generator) > HIDDEN_SHARE).float()
    order = torch.arange(tokens)
    separation = ((order[:, None] - order).abs() / tokens).sqrt().expand_as(seen)
    return torch.stack([noisy * seen, seen, separation], dim=-1), distances


class DistanceModel(nn.Module):
    """A residual stack of outgoing and incoming updates. It returns its loss."""

    def __init__(self, channels: int, blocks: int) -> None:
        super().__init__()
        self.embed = nn.Linear(3, channels)
        self.updates = nn.ModuleList(
            TriangleMultiplication(channels, direction=direction)
            for direction in UPDATE_DIRECTIONS * blocks
        )
        self.head = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, 1))

    def forward(self, features: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
        z = self.embed(features)
        for update in self.updates:
            z = z + update(z)
        return nn.functional.mse_loss(self.head(z).squeeze(-1), distances)
