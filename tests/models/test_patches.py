"""The real models' blocks, patched for one device."""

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


def test_boltz_1_and_other_models_are_refused():
    with pytest.raises(fuser_dist.Unsupported, match="Boltz-1"):
        parallelize(pytest.importorskip(BOLTZ).PairformerLayer(16, 4), None)
    with pytest.raises(fuser_dist.Unsupported, match="no pair block"):
        parallelize(nn.Linear(2, 2), None)
