"""OpenFold3."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from fuser_dist.alphafold.models import twins
from fuser_dist.alphafold.models.patch import BlockPatch, Patch, StackPatch, row_dropout
from fuser_dist.alphafold.pairformer import PairformerBlock
from fuser_dist.runtime.compiled import Compiled

VERSION = "0.5.1"


class Pair(BlockPatch):
    def twin(self) -> PairformerBlock:
        return twins.assembled(PairformerBlock, **_pair_parts(self.module))

    def run(self, given: dict[str, Any]) -> Any:
        z, scales = given["z"], _dropout(self.module, given["z"])
        return self.update(None, z, None, given["pair_mask"], scales, given["_mask_trans"])[1]


class PairFormer(BlockPatch):
    def twin(self) -> PairformerBlock:
        layer = self.module.attn_pair_bias
        attention = twins.single_attention(
            layer.mha, "linear", layer.layer_norm_z, layer.linear_z, layer.mha.no_heads, layer.inf
        )
        return twins.assembled(
            PairformerBlock,
            **_pair_parts(self.module.pair_stack),
            single_in_float32=False,
            pre_norm_s=twins.Norm(layer.layer_norm_a),
            attention=attention,
            transition_s=_transition(self.module.single_transition),
            s_post_norm=nn.Identity(),
        )

    def run(self, given: dict[str, Any]) -> Any:
        s, z, masks = given["s"], given["z"], (given["single_mask"], given["pair_mask"])
        return self.update(s, z, *masks, _dropout(self.module.pair_stack, z), given["_mask_trans"])


class Templates(BlockPatch):
    """All templates at once, with the masks that the model would draw for one after another."""

    def twin(self) -> PairformerBlock:
        first = not self.module.tri_mul_first
        return twins.assembled(PairformerBlock, **_pair_parts(self.module), attention_first=first)

    def run(self, given: dict[str, Any]) -> Any:
        t, first = given["t"], not self.module.tri_mul_first
        one = torch.empty((), dtype=t.dtype, device=t.device).expand(
            *t.shape[:-4], 1, *t.shape[-3:]
        )
        drawn = [_dropout(self.module, one, first) for _ in range(t.shape[-4])]
        scales = [torch.cat(each, -4) for each in zip(*drawn, strict=True)]
        return self.update(None, t, None, given["mask"], scales, given["_mask_trans"])[1]


class TemplateStack(StackPatch):
    pairs = "t"

    def install(self) -> None:
        """It ends in a norm, which then gets a tiled tensor."""
        super().install()
        norm = self.module.layer_norm
        norm.forward = Compiled(twins.Norm(norm), self.placer.options)


def _pair_parts(block: Any) -> dict[str, nn.Module]:
    start, end = block.tri_att_start, block.tri_att_end
    return {
        "tri_mul_out": twins.openfold_product(block.tri_mul_out, "outgoing"),
        "tri_mul_in": twins.openfold_product(block.tri_mul_in, "incoming"),
        "tri_att_start": twins.triangle_attention(start, start.linear_z, "starting"),
        "tri_att_end": twins.triangle_attention(end, end.linear_z, "ending", reversed_bias=True),
        "transition_z": _transition(block.pair_transition),
    }


def _transition(layer: Any) -> nn.Module:
    if relu := getattr(layer, "transition_mlp", None):
        return nn.Sequential(twins.Norm(layer.layer_norm), *relu.layers, relu.linear_out)
    gate, value = layer.swiglu.linear_a, layer.swiglu.linear_b
    return twins.transition(layer.layer_norm, gate, value, layer.linear_out)


def _dropout(block: Any, z: torch.Tensor, attention_first: bool = False) -> list[torch.Tensor]:
    dropout = block.ps_dropout_row_layer.dropout
    return row_dropout(z, dropout.p, attention_first) if dropout.training and dropout.p else []


PATCHES: dict[str, type[Patch]] = {
    "PairBlock": Pair,
    "PairFormerBlock": PairFormer,
    "TemplatePairBlock": Templates,
    "PairFormerStack": StackPatch,
    "TemplatePairStack": TemplateStack,
}
