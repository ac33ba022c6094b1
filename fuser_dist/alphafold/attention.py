"""The attention layers of a Pairformer block, in plain single-device PyTorch."""

from __future__ import annotations

import math

import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel


class TriangleAttention(nn.Module):
    """Each edge attends to the edges that share its starting or its ending node.

    The triangle's third edge biases the logit. With `reversed_bias` that edge is read from the key
    to the query, as OpenFold3 does around the ending node. The parameters have Boltz's names.
    """

    def __init__(
        self,
        channels: int,
        heads: int = 4,
        head_width: int = 32,
        node: str = "starting",
        *,
        reversed_bias: bool = False,
        penalty: float = 1e9,
    ) -> None:
        super().__init__()
        if node not in ("starting", "ending"):
            raise ValueError(f"node must be 'starting' or 'ending', not {node!r}")
        self.heads, self.node = heads, node
        self.reversed_bias, self.penalty = reversed_bias, penalty
        width = heads * head_width
        self.layer_norm = nn.LayerNorm(channels)
        self.linear = nn.Linear(channels, heads, bias=False)
        self.mha = nn.ModuleDict(
            {f"linear_{name}": nn.Linear(channels, width, bias=False) for name in "qkvg"}
            | {"linear_o": nn.Linear(width, channels, bias=False)}
        )

    def forward(self, z: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The update of `z`, [..., N, N, channels]. `mask` is [..., N, N], of any dtype."""
        x = self.layer_norm(z)
        query, key, value = (
            split_heads(self._by_node(self.mha[f"linear_{name}"](x)), self.heads) for name in "qkv"
        )
        bias = self._by_node(self.linear(x)).movedim(-1, -3).unsqueeze(-4)
        if self.reversed_bias:
            bias = bias.mT
        if mask is not None:
            keys = self._by_node(mask.unsqueeze(-1)).mT.unsqueeze(-2)
            bias = bias + ((keys.float() - 1) * self.penalty).to(bias.dtype)
        # Run eagerly, torch's fused kernels give a fully masked row the wrong gradient.
        with sdpa_kernel(SDPBackend.MATH):
            attended = nn.functional.scaled_dot_product_attention(query, key, value, bias)
        gate = self.mha["linear_g"](x).sigmoid()
        update: torch.Tensor = self.mha["linear_o"](gate * self._by_node(merge_heads(attended)))
        return update

    def _by_node(self, pairs: torch.Tensor) -> torch.Tensor:
        """`pairs` with the edges that share a node in one row. This is its own inverse."""
        return pairs if self.node == "starting" else pairs.transpose(-2, -3)


class AttentionPairBias(nn.Module):
    """Attention between tokens, biased by their pair. The parameters have Boltz's names."""

    def __init__(
        self, single_channels: int, channels: int, heads: int = 16, *, penalty: float = 1e6
    ) -> None:
        super().__init__()
        self.heads, self.penalty = heads, penalty
        self.proj_q = nn.Linear(single_channels, single_channels)
        self.proj_k = nn.Linear(single_channels, single_channels, bias=False)
        self.proj_v = nn.Linear(single_channels, single_channels, bias=False)
        self.proj_g = nn.Linear(single_channels, single_channels, bias=False)
        self.proj_z = nn.Sequential(nn.LayerNorm(channels), nn.Linear(channels, heads, bias=False))
        self.proj_o = nn.Linear(single_channels, single_channels, bias=False)

    def forward(
        self, s: torch.Tensor, z: torch.Tensor, mask: torch.Tensor | None = None
    ) -> torch.Tensor:
        """The update of a normalized `s`, [..., N, single_channels]. `mask` is [..., N]."""
        query, key, value = (
            split_heads(project(s), self.heads)
            for project in (self.proj_q, self.proj_k, self.proj_v)
        )
        bias = self.proj_z(z).movedim(-1, -3)
        wide = torch.promote_types(query.dtype, torch.float32)
        with torch.autocast(s.device.type, enabled=False):
            logits = query.to(wide) @ key.to(wide).mT / math.sqrt(query.shape[-1]) + bias
            if mask is not None:
                logits = logits + (mask.to(wide)[..., None, None, :] - 1) * self.penalty
            attended = (logits.softmax(-1) @ value.to(wide)).to(value.dtype)
        update: torch.Tensor = self.proj_o(self.proj_g(s).sigmoid() * merge_heads(attended))
        return update


def split_heads(x: torch.Tensor, heads: int) -> torch.Tensor:
    """[..., N, heads * width] as [..., heads, N, width]."""
    return x.unflatten(-1, (heads, -1)).transpose(-2, -3)


def merge_heads(x: torch.Tensor) -> torch.Tensor:
    return x.transpose(-2, -3).flatten(-2)
