"""Ordinary models, tensor, sequence and data parallel, also as torch itself prepares them."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, parallel

import fuser_dist
from tests.llama import LlamaLayer, parallel_call
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, R, S, assert_near, randomized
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


def megatron(layer, mesh, in_sequence):
    """As torch's users write it: the code between the layers counts its own rank's heads."""
    columns, rows = parallel.ColwiseParallel, parallel.RowwiseParallel
    first, last = ({f"{side}_layouts": S(1)} if in_sequence else {} for side in ("input", "output"))
    styles = {name: columns(**first) for name in ("q", "k", "v", "gate", "up")}
    styles |= {name: rows(**last) for name in ("o", "down")}
    if in_sequence:
        styles |= {name: parallel.SequenceParallel() for name in ("attention_norm", "mlp_norm")}
    layer.heads //= mesh.size()
    return parallel.parallelize_module(layer, mesh, styles)


def step(model, x, *rest):
    x = x.detach().requires_grad_()
    model.zero_grad()
    out = model(x, *rest)
    out.square().sum().backward()
    return [type(out), whole(out), whole(x.grad), *(whole(x.grad) for x in model.parameters())]


def assert_steps_alike(compiled, original, *given):
    for _ in range(2):
        (kind, *ours), (their_kind, *theirs) = step(compiled, *given), step(original, *given)
        assert issubclass(kind, DTensor) == issubclass(their_kind, DTensor)
        torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("in_sequence", [False, True])
def test_a_llama_from_parallelize_module_is_one_graph(meshes, in_sequence):
    mesh, (layer, (x, *rest)) = meshes((2,)), llama()
    x = x.chunk(2, 1)[dist.get_rank()] if in_sequence else x
    layers = [megatron(copy.deepcopy(layer), mesh, in_sequence) for _ in range(2)]
    compiled = fuser_dist.compile(layers[0])
    assert_steps_alike(compiled, layers[1], x, *rest)
    explanation = compiled.explain(x, *rest)
    kinds = ["AllGather", "ReduceScatter"] if in_sequence else ["AllReduce"]
    assert explanation.forward.collectives == kinds * 2
    assert in_sequence or explanation.backward.collectives == kinds * 2


class OnShards(nn.Module):
    """Its softmax is over each rank's own columns."""

    def __init__(self, breaks):
        super().__init__()
        self.up, self.down, self.breaks = nn.Linear(4, 6), nn.Linear(6, 4), breaks

    def forward(self, x):
        hidden = self.up(x).relu().softmax(-1)
        if self.breaks:
            hidden = hidden / hidden[hidden > 0.3].sum()
            hidden = hidden * 2 if hidden.sum() > 0 else hidden
        return self.down(hidden)


@pytest.mark.parametrize("breaks", [False, True])
@pytest.mark.parametrize("is_local", [False, True])
def test_the_code_between_prepared_layers_sees_its_ranks_shard(meshes, breaks, is_local):
    styles = {"up": parallel.ColwiseParallel()}
    styles["down"] = parallel.RowwiseParallel(use_local_output=is_local)
    model, x = OnShards(breaks).to(DEVICE, torch.float64), torch.randn(5, 4).to(DEVICE).double()
    ours, theirs = (
        parallel.parallelize_module(copy.deepcopy(model), meshes((2,)), styles) for _ in range(2)
    )
    assert_steps_alike(fuser_dist.compile(ours), theirs, x)


def test_prepared_layers_that_pass_dtensors_on(meshes):
    mesh, model = meshes((2,)), nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 4))
    styles = {"0": parallel.ColwiseParallel(use_local_output=False)}
    styles["2"] = parallel.RowwiseParallel()
    ours, theirs = (
        parallel.parallelize_module(copy.deepcopy(model).to(DEVICE), mesh, styles) for _ in range(2)
    )
    x = torch.randn(3, 4, device=DEVICE)
    assert_steps_alike(fuser_dist.compile(ours), theirs, x)
    assert_steps_alike(fuser_dist.compile(ours), theirs, tile(x, mesh, [R]))


@pytest.mark.parametrize(
    ("width", "function", "message"),
    [
        (5, lambda layer, x: layer(x), "does not split evenly"),
        (4, lambda layer, x: layer(x) @ layer.weight[:2], "cannot be mixed with a DTensor"),
        (4, lambda layer, x: layer(x) + layer.bias.to_local(), "to_local handles a DTensor's"),
    ],
)
def test_local_shards_that_are_refused(meshes, width, function, message):
    layer = nn.Linear(4, width, device=DEVICE)
    parallel.parallelize_module(layer, meshes((2,)), parallel.ColwiseParallel())
    with pytest.raises(fuser_dist.Unsupported, match=message):
        fuser_dist.compile(function)(layer, torch.ones(3, 4, device=DEVICE))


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
