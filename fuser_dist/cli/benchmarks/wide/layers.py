"""Whole layers, with their convolutions, masks and positions as libraries write them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser_dist.cli.benchmarks.wide.diffusion import GroupNormSiLU
from fuser_dist.cli.benchmarks.wide.language import HEADS, heads_of, rotate_half
from fuser_dist.cli.benchmarks.wide.program import Program, Size, Sizes
from fuser_dist.cli.benchmarks.wide.vision import ImageProgram


def angles_of(x: Tensor) -> Tensor:
    """For each position and each pair of a head's channels."""
    length, width = x.shape[-2:]
    exponents = torch.arange(0, width, 2, device=x.device) / width
    return torch.arange(length, device=x.device)[:, None] * 10000**-exponents


class PaddedDecoderAttention(Program):
    """As transformers has it: angles from the positions, and one mask for order and padding."""

    name, sizes, differentiable = "padded_decoder_attention", HEADS, 3

    def inputs(self) -> Sequence[Tensor]:
        batch, length, width = self.size
        heads = heads_of(width)
        projected = (torch.randn(batch, length, heads, width // heads) for _ in range(3))
        lengths = torch.randint(length // 2, length + 1, (batch, 1))
        return [*(x.transpose(1, 2) for x in projected), torch.arange(length) < lengths]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, is_token: Tensor) -> Tensor:
        angles = torch.cat([angles_of(query)] * 2, dim=-1)
        cos, sin = angles.cos().to(query.dtype), angles.sin().to(query.dtype)
        query, key = (x * cos + rotate_half(x) * sin for x in (query, key))
        positions = torch.arange(query.shape[-2], device=query.device)
        mask = (positions <= positions[:, None]) & is_token[:, None, None]
        return F.scaled_dot_product_attention(query, key, value, mask)


class ComplexRotary(Program):
    """As Llama's own code has it."""

    name, sizes = "complex_rotary", HEADS

    def inputs(self) -> Sequence[Tensor]:
        batch, length, width = self.size
        x = torch.randn(batch, heads_of(width), length, width // heads_of(width))
        angles = angles_of(x)
        return [x, torch.polar(torch.ones_like(angles), angles)]

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns).flatten(-2).type_as(x)


class EncoderLayer(Program):
    name = "encoder_layer"
    sizes = Sizes(Size(2, 5, 32), Size(1, 128, 768), Size(32, 512, 1024), Size(31, 499, 960))

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.layer = nn.TransformerEncoderLayer(size.width, 8, 4 * size.width, dropout=0)

    def forward(self, x: Tensor) -> Tensor:
        encoded: Tensor = self.layer(x.transpose(0, 1))
        return encoded


class ResidualBlock(ImageProgram):
    """A U-Net's."""

    name, sizes, differentiable = "residual_block", GroupNormSiLU.sizes, 2

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.projection = nn.Linear(1280, size.width)
        self.first, self.second = (
            nn.Sequential(
                nn.GroupNorm(32, size.width), nn.SiLU(), nn.Conv2d(size.width, size.width, 3, 1, 1)
            )
            for _ in range(2)
        )

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), torch.randn(self.size.batch, 1280)]

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        hidden = self.first(x) + self.projection(F.silu(time))[:, :, None, None]
        updated: Tensor = x + self.second(hidden)
        return updated


class FocalLoss(ImageProgram):
    name = "focal_loss"

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), (self.image() > 1).float()]

    def forward(self, logits: Tensor, targets: Tensor) -> Tensor:
        losses = F.binary_cross_entropy_with_logits(logits, targets, reduction="none")
        chances = logits.sigmoid()
        missed = chances * (1 - targets) + (1 - chances) * targets
        return (losses * missed**2).mean()


PROGRAMS = (PaddedDecoderAttention, ComplexRotary, EncoderLayer, ResidualBlock, FocalLoss)
