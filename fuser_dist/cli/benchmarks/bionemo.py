"""The layers of NVIDIA's BioNeMo Inference Runtime, as peers.

They are only timed. They have random weights of their own, and mask nothing, since their masks can
have no holes.
"""

from __future__ import annotations

from collections.abc import Callable
from importlib import import_module
from typing import Any

import torch

from fuser_dist.alphafold import Architecture

PACKAGE = "bionemo_ir"
_PAIRFORMER = f"{PACKAGE}._torch.layers.transformers.pairformer"
_TRIANGLE_BACKEND = "Heuristic"

Layer = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def stack(shape: tuple[int, ...], blocks: int) -> Layer:
    """For a z of this shape."""
    module = _pairformer(shape[-1], blocks)
    s = torch.randn(*shape[:2], Architecture().single_channels).to("cuda", torch.bfloat16)
    mask, pair_mask = s.new_ones(shape[:2]), s.new_ones(shape[:3])
    return lambda z, _: module(s, z, mask, pair_mask)[1]


def triangle_attention(shape: tuple[int, ...], node: str) -> Layer:
    """With its residual."""
    block = _pairformer(shape[-1], 1).layers[0]
    mask = torch.ones(shape[:3], device="cuda", dtype=torch.bfloat16)
    prepare = import_module(_PAIRFORMER).precompute_pair_masks
    bias = prepare(_TRIANGLE_BACKEND, mask, inf=1e9, dtype=torch.bfloat16).mask_bias
    layer = block.tri_attn_start if node == "starting" else block.tri_attn_end
    buffers: dict[str, torch.Tensor] = {}
    return lambda z, _: layer(z, mask=mask, mask_bias=bias, buffers=buffers, residual=True)


def _pairformer(channels: int, blocks: int) -> Any:
    sizes = Architecture(channels)
    config = import_module(f"{PACKAGE}.configs").PairformerConfig(
        version="v2",
        dtype="bfloat16",
        num_blocks=blocks,
        token_s=sizes.single_channels,
        token_z=channels,
        num_heads=sizes.single_heads,
        pairwise_num_heads=sizes.heads,
        pairwise_head_width=sizes.head_width,
        attention_initial_norm=False,
        triangle_attention_backend=_TRIANGLE_BACKEND,
        pairwise_attention_backend="CuTeDSL",
    )
    module = import_module(_PAIRFORMER).PairformerModule(config).cuda().eval()
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=weight.shape[-1] ** -0.5)
    for part in module.modules():
        if hasattr(part, "post_load_weights"):
            part.post_load_weights()
    return module
