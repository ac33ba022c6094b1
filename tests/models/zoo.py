"""Small blocks and stacks of the real models, each with how it is called."""

import copy
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
from torch.utils import _pytree as pytree

from fuser_dist.alphafold import parallelize
from tests.ranks import DEVICE, assert_near, cotangent_for, randomized

os.environ.setdefault("LAYERNORM_TYPE", "torch")
N, S = 13, 32


@dataclass(frozen=True)
class Model:
    module: str
    build: Callable
    arguments: tuple[str, ...]
    """Among s, z, t (templates), mask, pair_mask and template_mask."""
    lean: dict = field(default_factory=dict)
    """The keywords of its chunked and in-place path."""

    def make(self, channels):
        built = self.build(pytest.importorskip(self.module), channels)
        return randomized(built, torch.float32).to(DEVICE)

    def inputs(self, channels, tokens):
        mask = (torch.arange(tokens) < torch.tensor([[tokens], [tokens - 4]])).float()
        pair_mask = mask[:, :, None] * mask[:, None, :]
        pair_mask[0, 1, 2] = 0
        drawn = {
            "s": torch.randn(2, tokens, S),
            "z": torch.randn(2, tokens, tokens, channels),
            "t": torch.randn(2, 2, tokens, tokens, channels),
            "mask": mask,
            "pair_mask": pair_mask,
            "template_mask": pair_mask[:, None],
        }
        return [drawn[name].to(DEVICE) for name in self.arguments]


def _of3(channels, **more):
    sizes = {"c_z": channels, "c_hidden_mul": channels, "c_hidden_pair_att": 16, "no_heads_pair": 2}
    kinds = {"transition_type": "swiglu", "transition_n": 2, "fuse_projection_weights": False}
    return sizes | kinds | {"pair_dropout": 0.25, "inf": 1e9} | more


def _templates(m, c):
    sizes = {"c_hidden_tri_att": 16, "c_hidden_tri_mul": c, "no_blocks": 2, "no_heads": 2}
    return m.TemplatePairStack(
        c,
        **sizes,
        transition_type="relu",
        pair_transition_n=2,
        dropout_rate=0.25,
        tri_mul_first=False,
        fuse_projection_weights=True,
        blocks_per_ckpt=None,
        ckpt_per_template=False,
    )


BOLTZ, OF3, PROTENIX = (
    "boltz.model.layers.pairformer",
    "openfold3.core.model.latent",
    "protenix.model.modules.pairformer",
)
BOTH, PAIRS = ("s", "z", "mask", "pair_mask"), ("z", "pair_mask")
HEADS = {"pairwise_head_width": 16, "pairwise_num_heads": 2}
SINGLE = {"c_s": S, "c_hidden_pair_bias": 8, "no_heads_pair_bias": 4}
CANCELLED = ("proj_z.0.bias", "layer_norm_z.bias", "layernorm_z.bias")
"""Softmax cancels these. Their true gradient is zero, and the model's own is all rounding."""
LEAN = {"chunk_size": 4, "inplace_safe": True}
MODELS = {
    "boltz block": Model(
        BOLTZ,
        lambda m, c: m.PairformerLayer(S, c, 4, v2=True, **HEADS),
        BOTH,
        {"chunk_size_tri_attn": 4},
    ),
    "boltz stack": Model(
        BOLTZ,
        lambda m, c: m.PairformerModule(
            S, c, 2, 4, activation_checkpointing=True, v2=True, **HEADS
        ),
        BOTH,
    ),
    "boltz pairs": Model(BOLTZ, lambda m, c: m.PairformerNoSeqModule(c, 2, **HEADS), PAIRS),
    "openfold3 block": Model(
        f"{OF3}.pairformer", lambda m, c: m.PairFormerBlock(**_of3(c, **SINGLE)), BOTH, LEAN
    ),
    "openfold3 stack": Model(
        f"{OF3}.pairformer",
        lambda m, c: m.PairFormerStack(
            **_of3(c, **SINGLE, no_blocks=2, blocks_per_ckpt=1, tune_chunk_size=True)
        ),
        BOTH,
        LEAN,
    ),
    "openfold3 pairs": Model(
        f"{OF3}.base_blocks", lambda m, c: m.PairBlock(**_of3(c)), PAIRS, LEAN
    ),
    "openfold3 templates": Model(
        f"{OF3}.template_module", _templates, ("t", "template_mask"), LEAN
    ),
    "protenix block": Model(
        PROTENIX, lambda m, c: m.PairformerBlock(4, c, S, c, 16, 2), ("s", *PAIRS), LEAN
    ),
    "protenix stack": Model(
        PROTENIX, lambda m, c: m.PairformerStack(2, 4, c, S, blocks_per_ckpt=1), ("s", *PAIRS), LEAN
    ),
}


def outcome(module, inputs, training, keywords):
    """The outputs, all gradients, and what the generator draws next."""
    leaves = [x.clone().requires_grad_(training and bool(x.min() < 0)) for x in inputs]
    torch.manual_seed(3)
    with torch.set_grad_enabled(training):
        outputs = pytree.tree_leaves(module.train(training)(*leaves, **keywords))
    following = torch.rand(3, device=DEVICE)
    if training:
        torch.autograd.backward(outputs, [cotangent_for(x, i) for i, x in enumerate(outputs)])
    found = {f"output {i}": x.detach() for i, x in enumerate(outputs)} | {"draw": following}
    named = [*enumerate(leaves), *module.named_parameters()]
    return found | {
        f"gradient of {name}": x.grad for name, x in named if training and x.requires_grad
    }


def compare(name, mesh, training, channels=8, tokens=N):
    model = MODELS[name]
    original, inputs = model.make(channels), model.inputs(channels, tokens)
    patched = copy.deepcopy(original)
    before = dict(patched.named_parameters())
    parallelize(patched, mesh)
    assert list(patched.state_dict()) == list(original.state_dict())
    assert all(x is before[key] for key, x in patched.named_parameters())
    keywords = {} if training else model.lean
    ours, theirs = (outcome(each, inputs, training, keywords) for each in (patched, original))
    for key, expected in theirs.items():
        assert (type(ours[key]), ours[key].dtype) == (torch.Tensor, expected.dtype), key
        if torch.is_autocast_enabled(DEVICE.type) and key.endswith(CANCELLED):
            assert ours[key].norm() < 0.0075 * theirs[key.removesuffix("bias") + "weight"].norm(), (
                key
            )
        elif torch.is_autocast_enabled(DEVICE.type):
            assert (ours[key] - expected).norm() < 0.15 * expected.norm(), key
        elif expected.abs().max() > 1e-3:
            assert_near(ours[key], expected, 1e-3, key)
        else:
            assert ours[key].abs().max() < 2e-3, key
