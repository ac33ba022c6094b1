"""The transition, in plain single-device PyTorch."""

from __future__ import annotations

import torch
from torch import nn


class Transition(nn.Module):
    """A layer norm and a SwiGLU, `factor` times as wide as its input, with Boltz's names."""

    def __init__(self, channels: int, factor: int = 4) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(channels)
        self.fc1 = nn.Linear(channels, factor * channels, bias=False)
        self.fc2 = nn.Linear(channels, factor * channels, bias=False)
        self.fc3 = nn.Linear(factor * channels, channels, bias=False)

    def forward(self, z: torch.Tensor) -> torch.Tensor:
        x = self.norm(z)
        update: torch.Tensor = self.fc3(nn.functional.silu(self.fc1(x)) * self.fc2(x))
        return update
