"""The Pairformer, in plain single-device PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import nn

from fuser_dist.alphafold.attention import AttentionPairBias, TriangleAttention
from fuser_dist.alphafold.transition import Transition
from fuser_dist.alphafold.triangle import TriangleMultiplication


@dataclass(frozen=True)
class Architecture:
    """A block's sizes. The defaults are Boltz-2's."""

    channels: int = 128
    hidden: int | None = None
    """The channels of the triangle product, if not `channels`."""
    heads: int = 4
    head_width: int = 32
    transition_factor: int = 4
    single_channels: int = 384
    """Zero for a block with no single track."""
    single_heads: int = 16
    dropout: float = 0.25


class PairformerBlock(nn.Module):
    """Its parameters have Boltz's names. The class attributes are where the models differ."""

    attention_first = False
    single_in_float32 = True
    """Whether the single track is kept out of autocast."""

    def __init__(self, sizes: Architecture | None = None) -> None:
        super().__init__()
        sizes = sizes or Architecture()
        z, s, self.dropout = sizes.channels, sizes.single_channels, sizes.dropout
        self.tri_mul_out = TriangleMultiplication(z, sizes.hidden, "outgoing")
        self.tri_mul_in = TriangleMultiplication(z, sizes.hidden, "incoming")
        self.tri_att_start = TriangleAttention(z, sizes.heads, sizes.head_width, "starting")
        self.tri_att_end = TriangleAttention(z, sizes.heads, sizes.head_width, "ending")
        self.transition_z = Transition(z, sizes.transition_factor)
        if s:
            self.pre_norm_s = nn.LayerNorm(s)
            self.attention = AttentionPairBias(s, z, sizes.single_heads)
            self.transition_s = Transition(s)
            self.s_post_norm = nn.Identity()

    def forward(
        self,
        s: torch.Tensor | None,
        z: torch.Tensor,
        mask: torch.Tensor | None = None,
        pair_mask: torch.Tensor | None = None,
        *,
        scales: Sequence[torch.Tensor] | None = None,
        masks_transitions: bool = False,
    ) -> tuple[torch.Tensor | None, torch.Tensor]:
        """The new `s`, [..., N, single_channels] or None, and `z`, [..., N, N, channels].

        `scales` multiply the four triangle updates in their order, in place of our own dropout.
        """
        products = [self.tri_mul_out, self.tri_mul_in]
        attentions = [self.tri_att_start, self.tri_att_end]
        layers = attentions + products if self.attention_first else products + attentions
        for index, layer in enumerate(layers):
            update = layer(z, pair_mask)
            if scales:
                update = update * scales[index]
            elif scales is None and self.training and self.dropout:
                shared = update.narrow(-2 if layer is self.tri_att_end else -3, 0, 1)
                update = update * nn.functional.dropout(update.new_ones(shared.shape), self.dropout)
            z = z + update
        z = z + _masked(self.transition_z(z), pair_mask if masks_transitions else None)
        if s is None:
            return None, z
        is_wide = self.single_in_float32 and torch.is_autocast_enabled(z.device.type)
        with torch.autocast(z.device.type, enabled=False) if is_wide else nullcontext():
            s, pairs = (s.float(), z.float()) if is_wide else (s, z)
            s = s + self.attention(self.pre_norm_s(s), pairs, mask)
            s = s + _masked(self.transition_s(s), mask if masks_transitions else None)
            return self.s_post_norm(s), z


def _masked(update: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    return update if mask is None else update * mask.unsqueeze(-1)
