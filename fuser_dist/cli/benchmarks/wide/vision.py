"""Pieces of ResNet, EfficientNet, ConvNeXt, ViT and Swin, without their convolutions."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fuser_dist.cli.benchmarks.wide.program import Program, Size, Sizes

IMAGES = Sizes(Size(2, 4, 8), Size(1, 14, 256), Size(64, 56, 256), Size(61, 55, 250))


class ImageProgram(Program):
    sizes = IMAGES

    def inputs(self) -> Sequence[Tensor]:
        return [self.image()]

    def image(self) -> Tensor:
        batch, side, channels = self.size
        return torch.randn(batch, channels, side, side)


class BatchNormReLU(ImageProgram):
    name, differentiable = "batch_norm_relu", 2

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.BatchNorm2d(size.width)

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), self.image()]

    def forward(self, x: Tensor, identity: Tensor) -> Tensor:
        return F.relu(self.norm(x) + identity)


class SqueezeExcite(ImageProgram):
    name = "squeeze_excite"

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.squeeze = nn.Linear(size.width, size.width // 4)
        self.excite = nn.Linear(size.width // 4, size.width)

    def forward(self, x: Tensor) -> Tensor:
        scale = self.excite(F.silu(self.squeeze(x.mean((2, 3)))))
        return x * scale.sigmoid()[:, :, None, None]


class ConvNeXt(ImageProgram):
    """A block after its depthwise convolution."""

    name, differentiable = "convnext", 2
    sizes = Sizes(Size(2, 4, 8), Size(1, 14, 384), Size(128, 14, 512), Size(125, 15, 520))

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.LayerNorm(size.width, eps=1e-6)
        self.up = nn.Linear(size.width, 4 * size.width)
        self.down = nn.Linear(4 * size.width, size.width)
        self.gamma = nn.Parameter(torch.ones(size.width))

    def inputs(self) -> Sequence[Tensor]:
        return [self.image(), self.image()]

    def forward(self, x: Tensor, shortcut: Tensor) -> Tensor:
        x = self.down(F.gelu(self.up(self.norm(x.permute(0, 2, 3, 1)))))
        return shortcut + (self.gamma * x).permute(0, 3, 1, 2)


class PatchEmbedding(Program):
    name, differentiable = "patch_embedding", 0
    sizes = Sizes(Size(2, 32, 8), Size(1, 224, 768), Size(256, 224, 768), Size(251, 240, 1000))
    patch = 16

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        patches = (size.length // self.patch) ** 2
        self.project = nn.Linear(3 * self.patch**2, size.width)
        self.token = nn.Parameter(torch.zeros(1, 1, size.width))
        self.positions = nn.Parameter(torch.zeros(1, patches + 1, size.width))

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size.batch, 3, self.size.length, self.size.length)]

    def forward(self, images: Tensor) -> Tensor:
        batch, count = images.shape[0], images.shape[-1] // self.patch
        patches = images.reshape(batch, 3, count, self.patch, count, self.patch)
        x = self.project(patches.permute(0, 2, 4, 1, 3, 5).reshape(batch, count * count, -1))
        return torch.cat([self.token.expand(batch, -1, -1), x], dim=1) + self.positions


class SwinProgram(Program):
    sizes = Sizes(Size(2, 14, 8), Size(1, 14, 384), Size(64, 56, 192), Size(61, 42, 250))

    def inputs(self) -> Sequence[Tensor]:
        batch, side, channels = self.size
        return [torch.randn(batch, side, side, channels)]


class ShiftedWindows(SwinProgram):
    name = "shifted_windows"
    window = 7

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.LayerNorm(size.width)

    def forward(self, x: Tensor) -> Tensor:
        batch, side, _, channels = x.shape
        count, shift = side // self.window, -(self.window // 2)
        x = torch.roll(self.norm(x), shifts=(shift, shift), dims=(1, 2))
        x = x.view(batch, count, self.window, count, self.window, channels)
        return x.permute(0, 1, 3, 2, 4, 5).contiguous().view(-1, self.window**2, channels)


class PatchMerging(SwinProgram):
    name = "patch_merging"

    def __init__(self, size: Size) -> None:
        super().__init__(size)
        self.norm = nn.LayerNorm(4 * size.width)
        self.reduction = nn.Linear(4 * size.width, 2 * size.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        corners = [x[:, 0::2, 0::2], x[:, 1::2, 0::2], x[:, 0::2, 1::2], x[:, 1::2, 1::2]]
        return self.reduction(self.norm(torch.cat(corners, -1).flatten(1, 2)))


PROGRAMS = (BatchNormReLU, SqueezeExcite, ConvNeXt, PatchEmbedding, ShiftedWindows, PatchMerging)
