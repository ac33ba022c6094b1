"""Pieces of Stable Diffusion, DiT and Flux."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser_dist.cli.benchmarks.wide.language import HEADS, LAYERS, angles, heads_of
from fuser_dist.cli.benchmarks.wide.program import Program, Size, Sizes
from fuser_dist.cli.benchmarks.wide.vision import ImageProgram


class GroupNormSiLU(ImageProgram):
    """The middle of a U-Net's residual block, where the time's embedding comes in."""

    name, differentiable = "group_norm_silu", 2
    sizes = Sizes(Size(2, 4, 64), Size(2, 16, 640), Size(32, 64, 320), Size(31, 63, 352))

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.GroupNorm(32, size.width)

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), torch.randn(self.size.batch, self.size.width)]

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return F.silu(self.norm(x + time[:, :, None, None]))


class AdaptiveNorm(Program):
    """A DiT block between its attention and its MLP."""

    name, differentiable = "adaptive_norm", 3
    sizes = Sizes(Size(2, 5, 24), Size(2, 256, 1152), Size(32, 1024, 1152), Size(31, 1023, 1150))

    def inputs(self) -> Sequence[Tensor]:
        modulation = torch.randn(self.size.batch, 3 * self.size.width)
        return [torch.randn(self.size), torch.randn(self.size), modulation]

    def forward(self, x: Tensor, attended: Tensor, modulation: Tensor) -> tuple[Tensor, Tensor]:
        gate, shift, scale = modulation.unsqueeze(1).chunk(3, dim=-1)
        x = x + gate * attended
        return F.layer_norm(x, x.shape[-1:], eps=1e-6) * (1 + scale) + shift, x


class GEGLU(Program):
    name, sizes = "geglu", LAYERS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.up = nn.Linear(size.width, 8 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)

    def forward(self, x: Tensor) -> Tensor:
        hidden, gate = self.up(x).chunk(2, dim=-1)
        return x + self.down(hidden * F.gelu(gate))


class NormedRotary(Program):
    """Flux's queries: a norm of each head, and a rotation of neighbouring pairs."""

    name, sizes = "normed_rotary", HEADS

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.heads = heads_of(size.width)
        self.norm = nn.RMSNorm(size.width // self.heads, eps=1e-6)

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), *angles(self.size.length, self.size.width // self.heads)]

    def forward(self, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q = self.norm(q.unflatten(-1, (self.heads, -1)))
        real, imaginary = q.reshape(*q.shape[:-1], -1, 2).unbind(-1)
        rotated = torch.stack([-imaginary, real], dim=-1).flatten(3)
        return (q.float() * cos[:, None] + rotated.float() * sin[:, None]).to(q.dtype)


class GuidedStep(ImageProgram):
    """Classifier-free guidance with its rescaling, and a step of DDIM."""

    name, differentiable = "guided_step", 2
    sizes = Sizes(Size(2, 4, 4), Size(1, 64, 4), Size(64, 128, 16), Size(61, 127, 16))

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), torch.cat([self.image(), self.image()])]

    def forward(self, latents: Tensor, predictions: Tensor) -> Tensor:
        plain, prompted = predictions.chunk(2)
        noise = plain + 7.5 * (prompted - plain)
        dims = [1, 2, 3]
        rescaled = noise * (prompted.std(dims, keepdim=True) / noise.std(dims, keepdim=True))
        noise = 0.7 * rescaled + 0.3 * noise
        original = (latents - 0.6 * noise) / 0.8
        return 0.96 * original + 0.28 * noise


PROGRAMS = (GroupNormSiLU, AdaptiveNorm, GEGLU, NormedRotary, GuidedStep)
