"""Protenix."""

from __future__ import annotations

from typing import Any

from torch import nn

from fuser_dist.alphafold.models import twins
from fuser_dist.alphafold.models.patch import BlockPatch, Patch, StackPatch, row_dropout
from fuser_dist.alphafold.pairformer import PairformerBlock
from fuser_dist.alphafold.transition import Transition

VERSION = "2.0.0"


class Block(BlockPatch):
    """Its single track, if it has one, takes no mask."""

    def twin(self) -> PairformerBlock:
        block = self.module
        start, end = block.tri_att_start, block.tri_att_end
        parts: dict[str, Any] = {
            "tri_mul_out": twins.openfold_product(block.tri_mul_out, "outgoing"),
            "tri_mul_in": twins.openfold_product(block.tri_mul_in, "incoming"),
            "tri_att_start": twins.triangle_attention(start, start.linear, "starting"),
            "tri_att_end": twins.triangle_attention(end, end.linear, "ending"),
            "transition_z": _transition(block.pair_transition),
        }
        if block.c_s > 0:
            single = block.attention_pair_bias
            pairs = single.layernorm_z, single.linear_nobias_z
            parts |= {
                "single_in_float32": False,
                "pre_norm_s": twins.Norm(single.layernorm_a),
                "attention": twins.single_attention(
                    single.attention, "linear", *pairs, single.n_heads, 0
                ),
                "transition_s": _transition(block.single_transition),
                "s_post_norm": nn.Identity(),
            }
        return twins.assembled(PairformerBlock, **parts)

    def run(self, given: dict[str, Any]) -> Any:
        block, s, z = self.module, given["s"], given["z"]
        drops = block.training and block.p_drop and not given["inplace_safe"]
        scales = row_dropout(z, block.p_drop) if drops else []
        new_s, z = self.update(s if block.c_s > 0 else None, z, None, given["pair_mask"], scales)
        return new_s if block.c_s > 0 else s, z


def _transition(layer: Any) -> Transition:
    linears = layer.linear_no_bias_a, layer.linear_no_bias_b, layer.linear_no_bias
    return twins.transition(layer.layernorm1, *linears)


PATCHES: dict[str, type[Patch]] = {"PairformerBlock": Block, "PairformerStack": StackPatch}
