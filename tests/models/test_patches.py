"""The real models' blocks, compiled on one device."""

import copy
import io

import pytest
import torch
from torch import nn

import fuser_dist
from fuser_dist.alphafold import parallelize
from fuser_dist.frontend import dynamo
from tests.models.zoo import BOLTZ, MODELS, compare
from tests.ranks import assert_near, randomized


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", ["boltz pairs", "openfold3 pairs"])
def test_blocks_without_a_single_track(name, training):
    compare(name, None, training)


@torch.no_grad()
@pytest.mark.parametrize("name", ["boltz stack", "openfold3 stack", "protenix stack"])
def test_like_blocks_share_one_trace_and_one_compilation(compilations, monkeypatch, name):
    model, traced, trace = MODELS[name], [], dynamo.Callback._trace
    monkeypatch.setattr(dynamo.Callback, "_trace", lambda *x: traced.append(1) or trace(*x))
    stack = model.make(4).eval()
    assert "tiled: the model, 2 blocks" in str(parallelize(stack, None))
    stack(*model.inputs(4, 5))
    assert len(traced) == len(compilations) == 1


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down = base, nn.Linear(base.in_features, 2, bias=False)
        self.up = nn.Linear(2, base.out_features, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


def adapt(block):
    torch.manual_seed(0)
    base = block.tri_att_end.mha.linear_v
    block.tri_att_end.mha.linear_v = randomized(LoRA(base), torch.float32).to(base.weight.device)


CHANGES = {
    "hook": lambda block: block.tri_mul_out.register_forward_hook(lambda *given: given[2] * 2),
    "swap": lambda block: setattr(block.transition_z, "silu", nn.GELU()),
    "forward": lambda block: setattr(block.transition_z, "forward", torch.zeros_like),
    "lora": adapt,
}


@pytest.mark.parametrize("name", CHANGES)
@torch.no_grad()
def test_a_changed_sublayer_is_honoured(name):
    model = MODELS["boltz block"]
    original, inputs = model.make(4).eval(), model.inputs(4, 5)
    before, after = copy.deepcopy(original), copy.deepcopy(original)
    parallelize(after, None)
    unchanged = after(*inputs)[1]
    for block in (original, before, after):
        CHANGES[name](block)
    parallelize(before, None)
    expected = original(*inputs)[1]
    assert not torch.allclose(unchanged, expected)
    for block in (before, after):
        assert_near(block(*inputs)[1], expected, 1e-4)


@torch.no_grad()
def test_a_subclass_and_another_models_layer():
    class Doubled(pytest.importorskip(BOLTZ).PairformerLayer):
        def forward(self, *arguments):
            s, z = super().forward(*arguments)
            return s, 2 * z

    inputs = MODELS["boltz block"].inputs(4, 5)
    block = randomized(Doubled(32, 4, 4, v2=True), torch.float32).to(inputs[0].device).eval()
    expected = block(*inputs)
    report = parallelize(nn.ModuleDict({"block": block, "head": nn.Linear(4, 4)}), None)
    assert (report.blocks, report.whole) == (("block",), ("head",))
    assert_near(block(*inputs)[1], expected[1], 1e-4)


@torch.no_grad()
@pytest.mark.parametrize("name", ["boltz pairs", "protenix stack"])
def test_a_patched_model_can_be_copied_saved_and_patched_again(name):
    model = MODELS[name]
    stack, inputs = model.make(4).eval(), model.inputs(4, 5)
    expected = stack(*inputs)
    for _ in range(2):
        parallelize(stack, None)
        stack(*inputs)
    torch.save(stack, saved := io.BytesIO())
    saved.seek(0)
    copies = [copy.deepcopy(stack), torch.load(saved, weights_only=False)]
    for weight in stack.parameters():
        nn.init.zeros_(weight)
    for each in copies:
        torch.testing.assert_close(each(*inputs), expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_protenixs_fused_norm_is_switched_off():
    class FusedLayerNorm(nn.LayerNorm):
        def forward(self, x):
            raise AssertionError("the extension was called")

    model = MODELS["protenix block"]
    block, inputs = model.make(4).eval(), model.inputs(4, 5)
    expected, own = block(*inputs), block.pair_transition.layernorm1
    block.pair_transition.layernorm1 = fused = FusedLayerNorm(4)
    fused.weight, fused.bias = own.weight, own.bias
    parallelize(block, None)
    assert_near(block(*inputs)[1], expected[1], 1e-4)


def test_other_models_are_refused():
    with pytest.raises(fuser_dist.Unsupported, match="no pair block"):
        parallelize(nn.Linear(2, 2), None)
