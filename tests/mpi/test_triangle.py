import math
from collections import Counter

import pytest
import torch

import fuser_dist
from fuser_dist.runtime.launch import team_of
from host_ir.communication import symmetric
from tests.mpi.tiles import check, tile
from tests.ranks import DEVICE, ON_GPU, TILES, pairs, randomized
from tests.test_triangle import DIRECTIONS, MESHES, STRATEGIES, update

pytestmark = pytest.mark.mpi


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("tokens", [5, 10, 23])
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_values_and_gradients(meshes, shape, tokens, direction):
    (out,) = check(update(8, direction), pairs(tokens, 8, 2), [TILES] * 2, meshes(shape))
    assert out.placements == TILES


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 2, 4), (1, 3, 2), (1, 1, 5), (2, 2, 2)], ids=str)
def test_every_strategy(meshes, shape, strategy):
    module = update(8, DIRECTIONS[STRATEGIES.index(strategy) % 2])
    check(module, pairs(11, 8, shape[0]), [TILES] * 2, meshes(shape), strategy=strategy)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", ["Outgoing", "Incoming"])
@pytest.mark.parametrize(("shape", "tokens"), [((2, 2, 2), 10), ((1, 4, 2), 5), ((1, 1, 3), 23)])
def test_boltzs_own_modules(meshes, shape, tokens, name):
    layers = pytest.importorskip("boltz.model.layers.triangular_mult")
    module = randomized(getattr(layers, f"TriangleMultiplication{name}")(8), torch.float32)
    arguments = pairs(tokens, 8, 2, torch.float32)
    # It casts to float32 inside, so the reference has to stay there too.
    (out,) = check(module, arguments, [TILES] * 2, meshes(shape), wide=False)
    assert out.placements == TILES


@pytest.mark.parametrize("strategy", ["auto", *STRATEGIES])
def test_predicted_bytes_are_counted_bytes(meshes, strategy):
    mesh = meshes((1, 2, 2))
    compiled = fuser_dist.compile(update().to(DEVICE), strategy=strategy)
    arguments = [tile(x, mesh, TILES) for x in pairs(12, 8, trained=False)]
    communicator = team_of(mesh).communicator
    with torch.no_grad():
        before = communicator.bytes_sent
        compiled(*arguments)
        predicted = compiled.explain(*arguments).forward
    assert 0 < communicator.bytes_sent - before <= predicted.bytes_sent
    assert communicator.rank or communicator.bytes_sent - before == predicted.first.bytes_sent


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["auto", *STRATEGIES])
def test_half_precision_on_hopper_kernels(meshes, strategy):
    module, arguments = update(128, dtype=torch.bfloat16), pairs(75, 128, 2, torch.bfloat16)
    check(module, arguments, [TILES] * 2, meshes((2, 2, 2)), strategy=strategy)


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ring", "broadcast", "all_to_all"])
@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 2, 4)], ids=str)
def test_symmetric_memory(meshes, shape, strategy):
    if math.prod(shape) != torch.distributed.get_world_size():
        pytest.skip("a job can use symmetric memory on one set of ranks")
    options = {"strategy": strategy, "transport": "symmetric"}
    check(update(), pairs(11, 8), [TILES] * 2, meshes(shape), **options)


@pytest.mark.gpu
def test_pushes_into_a_heap_that_has_grown(meshes):
    options = {"strategy": "all_to_all", "transport": "symmetric"}
    module = update(128, dtype=torch.bfloat16)
    for tokens in (75, 301, 75):
        arguments = pairs(tokens, 128, 1, torch.bfloat16)
        check(module, arguments, [TILES] * 2, meshes((1, 2, 4)), **options)


def test_ranks_with_unequal_pasts_are_refused_symmetric_memory_at_once(meshes, monkeypatch):
    monkeypatch.setattr(symmetric, "_mappings", Counter())
    network = team_of(meshes((1, 2, 2))).communicator.network
    everyone, own_pair = (3, 2, 1, 0), (1, 0) if network.rank < 2 else (3, 2)
    for ranks in (everyone, own_pair, everyone):
        symmetric.count_mapping(network, ranks)
    if network.rank < 2:
        symmetric.count_mapping(network, own_pair)
    with pytest.raises(RuntimeError, match="meshes of the same ranks"):
        symmetric.count_mapping(network, everyone)


@pytest.mark.skipif(ON_GPU, reason="this is about the CPU")
def test_symmetric_memory_needs_gpus(meshes):
    with pytest.raises(fuser_dist.FuserError, match="needs GPUs"):
        check(update(), pairs(4, 8), [TILES] * 2, meshes((1, 2, 2)), transport="symmetric")


@pytest.mark.gpu
@pytest.mark.parametrize("strategy", ["ring", "all_to_all"])
@torch.no_grad()
def test_compute_runs_beside_communication(meshes, strategy):
    mesh, module = meshes((1, 2, 2)), update(128, dtype=torch.bfloat16).to(DEVICE)
    arguments = [tile(x, mesh, TILES) for x in pairs(1024, 128, dtype=torch.bfloat16)]
    compiled = fuser_dist.compile(module, strategy=strategy)
    compiled(*arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        compiled(*arguments)
        torch.cuda.synchronize()
    kernels = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    messages = [e.time_range for e in kernels if e.name.startswith("ncclDevKernel")]
    others = [e.time_range for e in kernels if "nccl" not in e.name]
    assert any(a.start < b.end and b.start < a.end for a in messages for b in others)
