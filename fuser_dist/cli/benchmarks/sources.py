"""Tensors that are read in parts, so that no rank need hold a whole one."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch

Region = tuple[torch.Tensor, ...]
"""Ascending positions along each leading dimension. The other dimensions are taken whole."""

_CHUNK = 2**23


class Source(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def read(self, region: Region, device: torch.device) -> torch.Tensor: ...


@dataclass(frozen=True)
class Stored:
    """A tensor that is mapped from a file."""

    tensor: torch.Tensor
    dtype: torch.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def read(self, region: Region, device: torch.device) -> torch.Tensor:
        return self.tensor[grid(region)].to(device, self.dtype).contiguous()


@dataclass(frozen=True)
class Random:
    """Each element is a hash of seed, stream and global index, and so the same on every mesh."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int
    stream: int
    distribution: Callable[[torch.Tensor], torch.Tensor]
    """Takes uniform numbers in (0, 1)."""

    def read(self, region: Region, device: torch.device) -> torch.Tensor:
        width = math.prod(self.shape[len(region) :])
        rows = torch.zeros((), dtype=torch.int64, device=device)
        for extent, positions in zip(self.shape, region, strict=False):
            rows = rows.unsqueeze(-1) * extent + positions.to(device)
        result = torch.empty(
            *rows.shape, *self.shape[len(region) :], dtype=self.dtype, device=device
        )
        key = int(_hash(_hash(torch.tensor(self.seed)) + self.stream + 1))
        for start in range(0, result.numel(), _CHUNK):
            chunk = result.view(-1)[start : start + _CHUNK]
            local = torch.arange(start, start + len(chunk), device=device)
            index = rows.view(-1)[local // width] * width + local % width
            uniform = ((_hash(index + key) & (2**23 - 1)).float() + 0.5) / 2**23
            chunk.copy_(self.distribution(uniform))
        return result


def normal(uniform: torch.Tensor) -> torch.Tensor:
    return torch.erfinv(2 * uniform - 1) * math.sqrt(2)


def grid(region: Region) -> tuple[torch.Tensor, ...]:
    """The index that selects a region."""
    return tuple(
        positions.view(-1, *[1] * (len(region) - 1 - dim)) for dim, positions in enumerate(region)
    )


def _hash(x: torch.Tensor) -> torch.Tensor:
    """SplitMix64, in signed arithmetic that wraps."""
    for multiplier, shift in (
        (0x9E3779B97F4A7C15, 30),
        (0xBF58476D1CE4E5B9, 27),
        (0x94D049BB133111EB, 31),
    ):
        x = x * (multiplier - 2**64)
        x ^= (x >> shift) & (2 ** (64 - shift) - 1)
    return x
