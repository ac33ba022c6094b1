"""The triangle multiplicative update, in plain single-device PyTorch."""

from __future__ import annotations

import torch
from torch import nn

PRODUCTS = {"outgoing": "...ikh,...jkh->...ijh", "incoming": "...kih,...kjh->...ijh"}


class TriangleMultiplication(nn.Module):
    """Updates the edge (i, j) from the other two edges of every triangle (i, j, k).

    The parameters have Boltz's names and shapes.
    """

    def __init__(
        self, channels: int, hidden: int | None = None, direction: str = "outgoing"
    ) -> None:
        super().__init__()
        if direction not in PRODUCTS:
            raise ValueError(f"direction must be 'outgoing' or 'incoming', not {direction!r}")
        hidden = channels if hidden is None else hidden
        self.direction = direction
        self.norm_in = nn.LayerNorm(channels)
        self.p_in = nn.Linear(channels, 2 * hidden, bias=False)
        self.g_in = nn.Linear(channels, 2 * hidden, bias=False)
        self.norm_out = nn.LayerNorm(hidden)
        self.p_out = nn.Linear(hidden, channels, bias=False)
        self.g_out = nn.Linear(channels, channels, bias=False)

    def forward(self, z: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The update of `z`, [..., N, N, channels]. `mask` is [..., N, N], of any dtype."""
        x = self.norm_in(z)
        edges = self.p_in(x) * self.g_in(x).sigmoid()
        if mask is not None:
            edges = edges * mask.unsqueeze(-1).to(edges.dtype)
        a, b = edges.chunk(2, dim=-1)
        product = torch.einsum(PRODUCTS[self.direction], a, b)
        update: torch.Tensor = self.p_out(self.norm_out(product)) * self.g_out(x).sigmoid()
        return update
