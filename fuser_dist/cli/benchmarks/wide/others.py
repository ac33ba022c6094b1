"""Pieces of Gemma, Mixtral, T5, RWKV and other models, and of their training."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser_dist.cli.benchmarks.wide.language import LAYERS, ROWS
from fuser_dist.cli.benchmarks.wide.program import Program, Size, Sizes
from fuser_dist.cli.benchmarks.wide.vision import ImageProgram

LOGITS = Sizes(Size(2, 5, 24), Size(1, 32, 32000), Size(4, 512, 32000), Size(3, 511, 50257))


class SandwichNorm(Program):
    """Gemma's two norms around a residual."""

    name, sizes, differentiable = "sandwich_norm", ROWS, 2

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.after, self.before = (nn.RMSNorm(size.width, 1e-6) for _ in range(2))

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.randn(self.size)]

    def forward(self, x: Tensor, residual: Tensor) -> tuple[Tensor, Tensor]:
        residual = residual + self.after(x)
        return self.before(residual), residual


class CappedLogProbabilities(Program):
    name, sizes = "capped_log_probabilities", LOGITS

    def forward(self, logits: Tensor) -> Tensor:
        return F.log_softmax(30 * torch.tanh(logits.float() / 30), dim=-1)


class Distillation(Program):
    name, sizes = "distillation", LOGITS

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.randn(self.size)]

    def forward(self, student: Tensor, teacher: Tensor) -> Tensor:
        ours, theirs = (F.log_softmax(x.float() / 2, dim=-1) for x in (student, teacher))
        return F.kl_div(ours, theirs, reduction="batchmean", log_target=True)


class CombineExperts(Program):
    """Each token's results from its four experts, weighted by the router."""

    name, sizes, differentiable = "combine_experts", LAYERS, 2

    def inputs(self) -> Sequence[Tensor]:
        batch, length, width = self.size
        return [torch.randn(batch, length, 4, width), torch.randn(batch, length, 4)]

    def forward(self, results: Tensor, scores: Tensor) -> Tensor:
        return (results * scores.softmax(-1).unsqueeze(-1)).sum(-2)


class LowRankAdapter(Program):
    name, sizes = "low_rank_adapter", LAYERS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.base = nn.Linear(size.width, size.width)
        self.down = nn.Linear(size.width, 16, bias=False)
        self.up = nn.Linear(16, size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        adapted: Tensor = self.base(x) + 2 * self.up(self.down(x))
        return adapted


class RelativeAttention(Program):
    """T5's: a learnt bias for each pair of positions, which the batch shares."""

    name, differentiable = "relative_attention", 4
    sizes = Sizes(Size(2, 5, 2), Size(1, 128, 8), Size(16, 512, 16), Size(15, 500, 12))

    def inputs(self) -> Sequence[Tensor]:
        batch, length, heads = self.size
        projected = (torch.randn(batch, heads, length, 64) / 3 for _ in range(3))
        return [*projected, torch.randn(1, heads, length, length)]

    def forward(self, query: Tensor, key: Tensor, value: Tensor, bias: Tensor) -> Tensor:
        return (query @ key.mT + bias).float().softmax(-1).to(value.dtype) @ value


class TokenShift(Program):
    """RWKV's mix of each token with the one before it, and its squared ReLU."""

    name, sizes = "token_shift", ROWS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.mix = nn.Parameter(torch.zeros(size.width))

    def forward(self, x: Tensor) -> Tensor:
        before = F.pad(x, (0, 0, 1, -1))
        return torch.relu(x + (before - x) * self.mix).square()


class MeanPooling(Program):
    """A sentence's embedding."""

    name, sizes = "mean_pooling", LAYERS

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.rand(self.size[:2]) < 0.9]

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        kept = mask.unsqueeze(-1).float()
        return F.normalize((x * kept).sum(1) / kept.sum(1).clamp(min=1), dim=-1)


class ResponseNorm(Program):
    """ConvNeXt V2's global response normalization."""

    name = "response_norm"
    sizes = Sizes(Size(2, 4, 8), Size(1, 14, 384), Size(64, 28, 768), Size(61, 27, 750))

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.gain, self.shift = (nn.Parameter(torch.zeros(size.width)) for _ in range(2))

    def inputs(self) -> Sequence[Tensor]:
        batch, side, channels = self.size
        return [torch.randn(batch, side, side, channels)]

    def forward(self, x: Tensor) -> Tensor:
        norms = torch.linalg.vector_norm(x, dim=(1, 2), keepdim=True)
        return self.gain * (x * (norms / (norms.mean(-1, keepdim=True) + 1e-6))) + self.shift + x


class PixelShuffle(ImageProgram):
    """The upsampling of super-resolution networks."""

    name = "pixel_shuffle"
    sizes = Sizes(Size(2, 4, 8), Size(1, 32, 256), Size(32, 64, 256), Size(31, 63, 252))

    def forward(self, x: Tensor) -> Tensor:
        return F.leaky_relu(F.pixel_shuffle(x, 2), 0.2)


PROGRAMS = (
    SandwichNorm,
    CappedLogProbabilities,
    Distillation,
    CombineExperts,
    LowRankAdapter,
    RelativeAttention,
    TokenShift,
    MeanPooling,
    ResponseNorm,
    PixelShuffle,
)
