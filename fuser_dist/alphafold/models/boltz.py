"""Boltz-2."""

from __future__ import annotations

from importlib import import_module
from typing import Any

import torch

from fuser_dist.alphafold.models import twins
from fuser_dist.alphafold.models.patch import BlockPatch, Patch, StackPatch
from fuser_dist.alphafold.pairformer import PairformerBlock
from fuser_dist.alphafold.transition import Transition
from fuser_dist.alphafold.triangle import TriangleMultiplication
from fuser_dist.errors import Unsupported

VERSION = "2.2.1"


class Layer(BlockPatch):
    """With or without the single track."""

    def twin(self) -> PairformerBlock:
        layer = self.module
        start, end = layer.tri_att_start, layer.tri_att_end
        parts: dict[str, Any] = {
            "tri_mul_out": _product(layer.tri_mul_out, "outgoing"),
            "tri_mul_in": _product(layer.tri_mul_in, "incoming"),
            "tri_att_start": twins.triangle_attention(start, start.linear, "starting"),
            "tri_att_end": twins.triangle_attention(end, end.linear, "ending"),
            "transition_z": _transition(layer.transition_z),
        }
        if single := getattr(layer, "attention", None):
            if not type(single).__module__.endswith("attentionv2"):
                raise Unsupported("this is a layer of Boltz-1, and only Boltz-2 is known")
            norm, bias, _ = single.proj_z
            parts |= {
                "pre_norm_s": layer.pre_norm_s,
                "attention": twins.single_attention(
                    single, "proj", norm, bias, single.num_heads, single.inf
                ),
                "transition_s": _transition(layer.transition_s),
                "s_post_norm": layer.s_post_norm,
            }
        return twins.assembled(PairformerBlock, **parts)

    def run(self, given: dict[str, Any]) -> Any:
        layer, z = self.module, given["z"]
        # Boltz draws in eval too, and reads only the shape and the device of what it is given.
        draw = import_module("boltz.model.layers.dropout").get_dropout_mask
        shaped = torch.empty((), device=z.device).expand(z.shape)
        scales = [draw(layer.dropout, shaped, layer.training, columnwise=i == 3) for i in range(4)]
        s, z = self.update(given.get("s"), z, given.get("mask"), given["pair_mask"], scales)
        return (s, z) if "s" in given else z


def _product(layer: Any, direction: str) -> TriangleMultiplication:
    return twins.assembled(
        TriangleMultiplication, direction=direction, **dict(layer.named_children())
    )


def _transition(layer: Any) -> Transition:
    return twins.transition(layer.norm, layer.fc1, layer.fc2, layer.fc3)


PATCHES: dict[str, type[Patch]] = {
    "PairformerLayer": Layer,
    "PairformerNoSeqLayer": Layer,
    "PairformerModule": StackPatch,
    "PairformerNoSeqModule": StackPatch,
}
