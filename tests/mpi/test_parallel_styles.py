"""Ordinary models, tensor, sequence and data parallel, also as torch itself prepares them."""

import copy

import pytest
import torch
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

import fuser_dist
from tests.llama import LlamaLayer, parallel_call
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, S, assert_near, randomized
from tests.test_regions import convolutional

pytestmark = pytest.mark.mpi


def llama():
    layer = randomized(LlamaLayer(16, heads=4)).to(DEVICE)
    x, cos, sin = (
        torch.randn(shape).to(DEVICE, torch.float64) for shape in [(4, 6, 16), (6, 4), (6, 4)]
    )
    return layer, (x.requires_grad_(), cos, sin)


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach()


@pytest.mark.parametrize("style", ["tensor", "sequence", "data"])
def test_a_llama(meshes, style):
    mesh, (layer, (x, *_)) = meshes((2,)), llama()
    function, wholes, placements = parallel_call([layer], x, style)
    pairs = zip(wholes, placements, strict=True)
    tiles = [(tile(x, mesh, each) if each else x).detach().requires_grad_() for x, each in pairs]
    fuser_dist.compile(lambda *given: function(*given).square().sum())(*tiles).backward()
    function(*wholes).square().sum().backward()
    for ours, theirs in zip(tiles, wholes, strict=True):
        if theirs.requires_grad:
            assert_tiles_near(ours.grad, theirs.grad.cpu())


def test_batch_norm_over_the_whole_batch(meshes):
    mesh, original = meshes((2,)), convolutional().to(DEVICE)
    model, x = copy.deepcopy(original), torch.randn(5, 3, 12, 12).to(DEVICE, torch.float64)
    fuser_dist.compile(lambda x: model(x).square().sum())(tile(x, mesh, [S(0)])).backward()
    original(x).square().sum().backward()
    torch.testing.assert_close(model.state_dict(), original.state_dict())
    torch.testing.assert_close(*([x.grad for x in m.parameters()] for m in (model, original)))


def test_the_hooks_of_parallelize_module_are_refused(meshes):
    """They hand each rank's own shard to the code between the layers."""
    mesh, (layer, given) = meshes((2,)), llama()
    parallel.parallelize_module(layer, mesh, {"up": parallel.ColwiseParallel()})
    with pytest.raises(fuser_dist.Unsupported, match="parallelize_module"):
        fuser_dist.compile(layer)(*given)


def test_a_module_that_is_fully_sharded(meshes):
    mesh, (original, given) = meshes((2,)), llama()
    layer = copy.deepcopy(original)
    fully_shard(layer.up, mesh=mesh)
    fully_shard(layer, mesh=mesh)
    compiled = fuser_dist.compile(layer)
    for _ in range(2):
        ours, theirs = compiled(*given), original(*given)
        assert_near(whole(ours), whole(theirs))
        for out in (ours, theirs):
            out.square().sum().backward()
    for ours, theirs in zip(layer.parameters(), original.parameters(), strict=True):
        assert_near(whole(ours.grad), theirs.grad)
