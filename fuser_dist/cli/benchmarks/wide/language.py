"""Pieces of BERT, GPT-2 and Llama."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser_dist.cli.benchmarks.wide.program import Program, Size, Sizes

ROWS = Sizes(Size(2, 5, 24), Size(1, 128, 768), Size(8, 2048, 4096), Size(7, 2047, 4099))
LAYERS = Sizes(Size(2, 5, 24), Size(1, 128, 768), Size(8, 2048, 1024), Size(7, 1999, 1000))
HEADS = Sizes(Size(2, 5, 64), Size(1, 128, 1024), Size(4, 2048, 4096), Size(3, 2047, 2560))
HEAD_COUNT = 8


def heads_of(width: int) -> int:
    return 32 if width > 1024 else HEAD_COUNT


def rotate_half(x: Tensor) -> Tensor:
    half = x.shape[-1] // 2
    return torch.cat((-x[..., half:], x[..., :half]), dim=-1)


def angles(length: int, width: int) -> list[Tensor]:
    """Their cosines and sines."""
    theta = torch.randn(length, width)
    return [theta.cos(), theta.sin()]


class AddLayerNorm(Program):
    name, sizes, differentiable = "add_layer_norm", ROWS, 2

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.LayerNorm(size.width)

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.randn(self.size)]

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + x
        return self.norm(residual), residual


class RMSNorm(Program):
    name, sizes = "rms_norm", ROWS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.weight = nn.Parameter(torch.ones(size.width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        wide = wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)
        return self.weight * wide.to(x.dtype)


class Rotary(Program):
    name, sizes, differentiable = "rotary", HEADS, 2

    def inputs(self) -> Sequence[Tensor]:
        batch, length, width = self.size
        heads = heads_of(width)
        q, k = (torch.randn(batch, length, n, width // heads) for n in (heads, heads // 4))
        return [q.transpose(1, 2), k.transpose(1, 2), *angles(length, width // heads)]

    def forward(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        return q * cos + rotate_half(q) * sin, k * cos + rotate_half(k) * sin


class MaskedSoftmax(Program):
    name = "masked_softmax"
    sizes = Sizes(Size(2, 7, 3), Size(1, 128, 12), Size(8, 1024, 16), Size(7, 1023, 15))

    def inputs(self) -> Sequence[Tensor]:
        batch, length, heads = self.size
        padding = torch.rand(batch, 1, 1, length) < 0.1
        return [torch.randn(batch, heads, length, length), padding]

    def forward(self, scores: Tensor, padding: Tensor) -> Tensor:
        scores = (scores * 0.125).masked_fill(padding, -1e4)
        return F.softmax(scores, dim=-1, dtype=torch.float32).to(scores.dtype)


class FeedForward(Program):
    name, sizes = "feed_forward", LAYERS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)
        self.norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(x + self.down(F.gelu(self.up(x))))


class GatedMLP(Program):
    name, sizes = "gated_mlp", LAYERS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.gate = nn.Linear(size.width, 3 * size.width, bias=False)
        self.up = nn.Linear(size.width, 3 * size.width, bias=False)
        self.down = nn.Linear(3 * size.width, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class SelfAttention(Program):
    """GPT-2's, with its norm and its residual."""

    name = "self_attention"
    sizes = LAYERS._replace(odd=Size(7, 1999, 640))

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.LayerNorm(size.width)
        self.qkv = nn.Linear(size.width, 3 * size.width)
        self.out = nn.Linear(size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        batch, length, width = x.shape
        q, k, v = (
            each.view(batch, length, HEAD_COUNT, -1).transpose(1, 2)
            for each in self.qkv(self.norm(x)).split(width, dim=2)
        )
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).contiguous().view(batch, length, width))


class Embeddings(Program):
    name, sizes, differentiable = "embeddings", LAYERS, 0

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.words = nn.Embedding(30 * size.width, size.width)
        self.positions = nn.Embedding(size.length, size.width)
        self.norm = nn.LayerNorm(size.width)

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randint(self.words.num_embeddings, self.size[:2])]

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        return self.norm(self.words(tokens) + self.positions(places))


class NextTokenLoss(Program):
    name = "next_token_loss"
    sizes = Sizes(Size(2, 5, 24), Size(1, 32, 32000), Size(4, 1024, 32000), Size(3, 1023, 50257))

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.randint(self.size.width, self.size[:2])]

    def forward(self, logits: Tensor, tokens: Tensor) -> Tensor:
        shifted = logits[:, :-1].float().contiguous()
        return F.cross_entropy(shifted.view(-1, shifted.shape[-1]), tokens[:, 1:].reshape(-1))


PROGRAMS = (
    AddLayerNorm,
    RMSNorm,
    Rotary,
    MaskedSoftmax,
    FeedForward,
    GatedMLP,
    SelfAttention,
    Embeddings,
    NextTokenLoss,
)
