"""The real models' blocks, patched for one device."""

import importlib.metadata

import pytest
import torch
from torch import nn

import fuser_dist
from fuser_dist.alphafold import parallelize
from fuser_dist.runtime import compiled
from tests.models.zoo import BOLTZ, MODELS, compare


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", ["boltz pairs", "openfold3 pairs"])
def test_blocks_without_a_single_track(name, training):
    compare(name, None, training)


@torch.no_grad()
def test_like_blocks_share_one_compilation():
    model = MODELS["boltz stack"]
    stack = model.make(4).eval()
    assert "tiled: the model, 2 blocks" in str(parallelize(stack, None))
    before = set(compiled._shared)
    stack(*model.inputs(4, 5))
    assert len(set(compiled._shared) - before) == 1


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


def test_boltz_1_and_other_models_are_refused():
    with pytest.raises(fuser_dist.Unsupported, match="Boltz-1"):
        parallelize(pytest.importorskip(BOLTZ).PairformerLayer(16, 4), None)
    with pytest.raises(fuser_dist.Unsupported, match="no pair block"):
        parallelize(nn.Linear(2, 2), None)
