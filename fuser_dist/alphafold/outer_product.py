"""The outer product mean, in plain single-device PyTorch."""

from __future__ import annotations

import torch
from torch import nn


class OuterProductMean(nn.Module):
    """Updates each pair from two columns of an alignment. The parameters have Boltz's names."""

    def __init__(self, msa_channels: int, hidden: int, channels: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(msa_channels)
        self.proj_a = nn.Linear(msa_channels, hidden, bias=False)
        self.proj_b = nn.Linear(msa_channels, hidden, bias=False)
        self.proj_o = nn.Linear(hidden * hidden, channels)

    def forward(self, m: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        """The update of z from `m`, [..., sequences, N, msa_channels], and its mask."""
        x = self.norm(m)
        present = mask.unsqueeze(-1)
        a, b = (y * present.to(y.dtype) for y in (self.proj_a(x), self.proj_b(x)))
        outer = torch.einsum("...sic,...sjd->...ijcd", a, b).flatten(-2)
        # Half types cannot count past 256.
        with torch.autocast(m.device.type, enabled=False):
            count = (mask.float().mT @ mask.float()).clamp(min=1).unsqueeze(-1)
        update: torch.Tensor = self.proj_o((outer / count).to(outer.dtype))
        return update
