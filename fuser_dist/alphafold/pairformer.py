"""The Pairformer, in plain single-device PyTorch."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """A block's sizes, and the choices in which the models differ. The defaults are Boltz-2's."""

    channels: int = 128
    hidden: int | None = None
    """The channels of the triangle product, if not `channels`."""
    heads: int = 4
    head_width: int = 32
    transition_factor: int = 4
    penalty: float = 1e9
    """What the logit of a masked key loses."""
    reversed_ending_bias: bool = False
    masked_transitions: bool = False

    single_channels: int = 384
    """Zero for a block with no single track."""
    single_heads: int = 16
    single_transition_factor: int = 4
    single_penalty: float = 1e6
    single_in_float32: bool = True
    """Whether the single track is kept out of autocast."""
    single_post_norm: bool = False
