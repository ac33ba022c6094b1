"""The real models' blocks, patched for one device."""

import importlib.metadata

import pytest
import torch
from torch import nn

import fuser_dist
from fuser_dist.alphafold import parallelize
from tests.models.zoo import BOLTZ, MODELS, compare


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", ["boltz pairs", "openfold3 pairs"])
def test_blocks_without_a_single_track(name, training):
    compare(name, None, training)


@torch.no_grad()
def test_like_blocks_share_one_compilation(compilations):
    model = MODELS["boltz stack"]
    stack = model.make(4).eval()
    assert "tiled: the model, 2 blocks" in str(parallelize(stack, None))
    stack(*model.inputs(4, 5))
    assert len(compilations) == 1


def test_an_unknown_version_is_refused(monkeypatch):
    stack = MODELS["boltz stack"].make(4)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "2.3.0")
    with pytest.raises(fuser_dist.Unsupported, match=r"2\.3\.0 is installed"):
        parallelize(stack, None)


def test_a_changed_block_is_refused_and_nothing_is_patched():
    stack = MODELS["boltz stack"].make(4)
    stack.layers[1].extra = nn.Linear(2, 2)
    with pytest.raises(fuser_dist.Unsupported, match=r"extra\.weight"):
        parallelize(stack, None)
    assert not any("forward" in vars(module) for module in stack.modules())


@pytest.mark.parametrize("is_before", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        lambda block: block.tri_mul_out.register_forward_hook(lambda *given: given[2] * 2),
        lambda block: block.transition_z.norm.register_forward_pre_hook(lambda *_: None),
        lambda block: setattr(block.transition_z, "silu", nn.GELU()),
        lambda block: setattr(block.transition_z, "forward", torch.zeros_like),
    ],
)
def test_a_hooked_or_replaced_sublayer_is_refused(change, is_before):
    model = MODELS["boltz block"]
    block = model.make(4)
    steps = [lambda: change(block), lambda: parallelize(block, None)]
    with pytest.raises(fuser_dist.Unsupported, match="is changed"):
        for step in steps if is_before else reversed(steps):
            step()
        block(*model.inputs(4, 5))


def test_boltz_1_and_other_models_are_refused():
    with pytest.raises(fuser_dist.Unsupported, match="Boltz-1"):
        parallelize(pytest.importorskip(BOLTZ).PairformerLayer(16, 4), None)
    with pytest.raises(fuser_dist.Unsupported, match="no pair block"):
        parallelize(nn.Linear(2, 2), None)
