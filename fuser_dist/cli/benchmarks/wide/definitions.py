"""Programs for `FusionDefinition`, with the casts and broadcasts that nvFuser's users write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fuser_dist import DataType, FusionDefinition
from fuser_dist.cli.benchmarks.wide.language import HEADS, ROWS, angles, heads_of, rotate_half
from fuser_dist.cli.benchmarks.wide.program import Definition


def _floats(fd: FusionDefinition, *tensors: Any) -> list[Any]:
    return [fd.ops.cast(x, DataType.Float) for x in tensors]


class BiasGELU(Definition):
    name, sizes = "fd_bias_gelu", ROWS

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size), torch.randn(self.size.width)]

    def forward(self, x: Tensor, bias: Tensor) -> Tensor:
        return F.gelu(x + bias)

    def define(self, fd: FusionDefinition, *inputs: Any) -> Sequence[Any]:
        ops, (x, bias) = fd.ops, _floats(fd, *inputs)
        x = ops.add(x, ops.broadcast_in_dim(bias, x.shape(), [2]))
        below = ops.mul(ops.add(ops.erf(ops.mul(x, 0.5**0.5)), 1.0), 0.5)
        return [ops.cast(ops.mul(x, below), inputs[0].dtype())]


class RMSNormBackward(Definition):
    name, sizes = "fd_rms_norm_backward", ROWS

    def inputs(self) -> Sequence[Tensor]:
        scales = torch.rand(*self.size[:2], 1) + 0.5
        return [
            torch.randn(self.size),
            torch.randn(self.size),
            torch.randn(self.size.width),
            scales,
        ]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, cotangent, weight, scales = (each.float() for each in inputs)
        normed, weighted = x * scales, cotangent * weight
        d_x = (weighted - normed * (weighted * normed).mean(-1, keepdim=True)) * scales
        return d_x.to(inputs[0].dtype), (cotangent * normed).sum((0, 1)).to(inputs[0].dtype)

    def define(self, fd: FusionDefinition, *inputs: Any) -> Sequence[Any]:
        ops, (x, cotangent, weight, scales) = fd.ops, _floats(fd, *inputs)
        normed = ops.mul(x, scales)
        weighted = ops.mul(cotangent, ops.broadcast_in_dim(weight, x.shape(), [2]))
        mean = ops.div(ops.sum(ops.mul(weighted, normed), [2], keepdim=True), self.size.width)
        d_x = ops.mul(ops.sub(weighted, ops.mul(normed, mean)), scales)
        d_weight = ops.sum(ops.mul(cotangent, normed), [0, 1])
        return [ops.cast(each, inputs[0].dtype()) for each in (d_x, d_weight)]


class Rotary(Definition):
    name, sizes = "fd_rotary", HEADS

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self._shape), *angles(*self._shape[2:])]

    def forward(self, q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return q * cos + rotate_half(q) * sin

    def define(self, fd: FusionDefinition, *inputs: Any) -> Sequence[Any]:
        ops, (q, cos, sin) = fd.ops, _floats(fd, *inputs)
        *rows, width = self._shape
        first = ops.slice(q, [0, 0, 0, 0], [*rows, width // 2])
        second = ops.slice(q, [0, 0, 0, width // 2], [*rows, width])
        rotated = ops.cat([ops.neg(second), first], -1)
        cos, sin = (ops.broadcast_in_dim(x, q.shape(), [2, 3]) for x in (cos, sin))
        return [ops.cast(ops.add(ops.mul(q, cos), ops.mul(rotated, sin)), inputs[0].dtype())]

    @property
    def _shape(self) -> tuple[int, int, int, int]:
        batch, length, width = self.size
        return batch, heads_of(width), length, width // heads_of(width)


PROGRAMS = (BiasGELU, RMSNormBackward, Rotary)
