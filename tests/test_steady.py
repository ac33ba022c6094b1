"""What is the same in every step of a prediction is computed once."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import Shard

import fuser_dist
from fuser_dist.ir.ops import Contract
from fuser_dist.ir.ops.contract import HAS_WIDE_RESULTS
from fuser_dist.runtime import calling, prediction
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.invocation import History
from fuser_dist.runtime.tracing import Options
from fuser_dist.transforms.tiling import Tiling
from tests.ranks import DEVICE, assert_near, randomized

TOKENS = 131


class Denoiser(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width, bias=False) for _ in range(3))
        self.heads = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.bias = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 4))

    def forward(self, x, z):
        pairs = zip(self.norms, self.heads, strict=True)
        heads = (head(norm(x)).unflatten(-1, (4, -1)).transpose(1, 2) for norm, head in pairs)
        bias = self.bias(z).permute(0, 3, 1, 2)
        return F.scaled_dot_product_attention(*heads, bias).transpose(1, 2).flatten(2)


@pytest.fixture
def step(monkeypatch):
    """Calls a module as a denoiser, and gives its result and the graphs that ran."""
    mesh, ran, run = fuser_dist.init_mesh(), [], Executable.__call__

    def noted(self, tensors):
        ran.append(self.problem.graph)
        return run(self, tensors)

    def call(module, x, *steady, starts_early=False, **options):
        ran.clear()
        prediction.current.get().expect(steady)
        if starts_early:
            prediction.current.get().head_start.begin_step([x])
        chosen = Options(in_parts=True, mesh=mesh, tiling=Tiling(TOKENS, True), **options)
        return calling.call(module, (x, *steady), {}, chosen, History()), ran.copy()

    monkeypatch.setattr(Executable, "__call__", noted)
    with torch.no_grad(), prediction.predicting():
        yield call, mesh


def products(graph):
    return [node for node in graph.nodes if isinstance(node.op, Contract)]


@pytest.mark.parametrize("in_bfloat16", [False, True])
def test_conditioning_is_found_again_only_when_it_changes(step, in_bfloat16):
    call, mesh = step
    module = randomized(Denoiser(384), torch.float32).to(DEVICE)
    whole = torch.randn(1, TOKENS, TOKENS, 8, device=DEVICE)
    z = fuser_dist.shard(whole, mesh, [Shard(1)])

    def runs():
        x = torch.randn(1, TOKENS, 384, device=DEVICE)
        result, graphs = call(module, x, z, in_bfloat16=in_bfloat16)
        assert_near(result, module(x, z.full_tensor()), 3e-2 if in_bfloat16 else 1e-5)
        assert len(products(graphs[-1])) == 1
        return len(graphs)

    assert [runs(), runs()] == [2, 1]
    z.neg_()
    assert [runs(), runs()] == [2, 1]
    module.norms[1].weight.mul_(0.5)
    assert [runs(), runs()] == [2, 1]
    z = fuser_dist.shard(2 * whole + 1, mesh, [Shard(1)])
    assert [runs(), runs()] == [2, 1]


@pytest.mark.parametrize("change", ["hook", "weight", "new weight", "conditioning", "samples"])
def test_a_step_that_starts_early_follows_every_change(step, change, monkeypatch):
    call, mesh = step
    module, samples = randomized(Denoiser(32), torch.float32).to(DEVICE), 1
    z = fuser_dist.shard(torch.randn(1, TOKENS, TOKENS, 8, device=DEVICE), mesh, [Shard(1)])
    early, enter = [], calling.call

    def noted(*arguments):
        early.append(prediction.current.get().head_start._started is not None)
        return enter(*arguments)

    def runs():
        x = torch.randn(samples, TOKENS, 32, device=DEVICE)
        with monkeypatch.context() as patch:
            patch.setattr(calling, "call", noted)
            result, graphs = call(module, x, z, starts_early=True)
        assert_near(result, module(x, z.full_tensor()), 1e-5)
        return len(graphs)

    assert [runs() for _ in range(4)] == [2, 1, 1, 1]
    assert early == [False, False, True, True]
    match change:
        case "hook":
            module.heads[0].register_forward_hook(lambda _, given, result: result * 2)
        case "weight":
            module.heads[0].weight.mul_(2)
        case "new weight":
            module.heads[0].weight = nn.Parameter(module.heads[0].weight * 2)
        case "conditioning":
            z = fuser_dist.shard(z.full_tensor() * 2 + 1, mesh, [Shard(1)])
        case "samples":
            samples = 2
    assert [runs() for _ in range(4)][-1] == 1 and early[-1]


@pytest.mark.parametrize("writes", [False, True])
def test_conditioning_stays_steady_across_breaks(step, writes):
    """As OpenFold3's does, which makes its pairs anew in every step."""
    call, mesh = step
    module = randomized(Denoiser(32), torch.float32).to(DEVICE)
    whole, mix = torch.randn(1, TOKENS, TOKENS, 8, device=DEVICE), nn.Linear(8, 8).to(DEVICE)
    z, mask = fuser_dist.shard(whole, mesh, [Shard(1)]), torch.zeros(TOKENS, device=DEVICE)

    def mixed(z, mask):
        z = mix(z).sin()
        return z * 2 if mask.any() else z

    def denoise(x, z, mask):
        z = mixed(mixed(z, mask), mask)
        return module(x, z.add_(x.mean()) if writes else z)

    for _ in range(4):
        x = torch.randn(1, TOKENS, 32, device=DEVICE)
        result, graphs = call(denoise, x, z, mask)
        assert_near(result, denoise(x, whole, mask), 1e-5)
    assert writes or sum(len(products(graph)) for graph in graphs) == 1


@pytest.mark.parametrize("warms_up", [False, True])
def test_conditioning_that_is_written_in_inference_mode(step, warms_up):
    call, _ = step
    module = randomized(Denoiser(32), torch.float32).to(DEVICE)
    x, scale = torch.randn(1, TOKENS, 32, device=DEVICE), torch.randn(8, device=DEVICE)
    z = torch.randn(1, 1, TOKENS, 8, device=DEVICE)

    def denoise(x, scale):
        return module(x, z * scale.exp())

    if warms_up:
        call(denoise, x, scale)
    with torch.inference_mode():
        scale = scale.clone()
        for _ in range(4):
            result, _ = call(denoise, x, scale.mul_(0.5), starts_early=True)
            assert_near(result, denoise(x, scale), 1e-5)


def test_nothing_is_kept_without_room(step):
    call, _ = step
    layer, x = nn.Linear(512, 512).to(DEVICE), torch.randn(TOKENS, 512, device=DEVICE)
    result, graphs = call(lambda x, y: layer(x) + y, x, x[0], memory_limit=2_000_000)
    assert len(graphs) == 1
    assert_near(result.full_tensor(), layer(x) + x[0])


@pytest.mark.skipif(not HAS_WIDE_RESULTS, reason="this torch has no wide results of bf16")
@pytest.mark.parametrize("terms", [128, 768, 1536, 4096])
def test_a_split_product_is_as_accurate_as_float32(step, terms):
    call, _ = step
    layer = nn.Linear(terms, 3072, bias=False).to(DEVICE)
    x = torch.randn(1536 if DEVICE.type == "cuda" else TOKENS, terms, device=DEVICE)
    result, graphs = call(lambda x, _: layer(x), x, layer.weight)
    assert products(graphs[-1])[0].operands[0].dtype == torch.bfloat16
    exact = x.double() @ layer.weight.double().T
    assert (result - exact).norm() <= 1.25 * (layer(x) - exact).norm()


def test_a_prediction_keeps_no_weight_alive():
    """What is hoisted counts as a weight, and must be freed before the confidence head runs."""
    under_way, weight = prediction.Prediction(), nn.Parameter(torch.ones(3))
    assert [under_way.has_compared([weight]) for _ in range(2)] == [False, True]
    under_way.expect([weight])
    alive = weakref.ref(weight)
    del weight
    assert alive() is None and not under_way.expected


@pytest.mark.skipif(not HAS_WIDE_RESULTS, reason="this torch has no wide results of bf16")
def test_a_split_product_takes_the_largest_floats_and_infinities(step):
    call, _ = step
    layer, x = nn.Linear(128, 384, bias=False).to(DEVICE), torch.randn(TOKENS, 128, device=DEVICE)
    x[3, 5] = torch.finfo(x.dtype).min
    x[4, 0], x[5, 7] = torch.inf, -torch.inf
    result, graphs = call(lambda x, _: layer(x), x, layer.weight)
    assert products(graphs[-1])[0].operands[0].dtype == torch.bfloat16
    torch.testing.assert_close(result, layer(x))
