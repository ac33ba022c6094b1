"""What training code does with DTensors."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from mpi4py import MPI
from torch import nn
from torch.distributed.tensor import DTensor, Partial
from torch.utils.checkpoint import checkpoint

import fuser_dist
from fuser_dist.runtime.launch import inspector
from fuser_dist.runtime.launch.agreement import Habits
from tests.mpi.tiles import assert_tiles_near, check, tile
from tests.ranks import DEVICE, TILES, R, S, assert_near, pairs, randomized
from tests.test_triangle import update

pytestmark = pytest.mark.mpi


def test_a_replicated_weight_gets_its_whole_gradient(meshes):
    norm = nn.LayerNorm(8).to(DEVICE)
    z = tile(torch.randn(2, 4, 4, 8), meshes((2, 2, 2)), TILES)
    fuser_dist.compile(norm)(z).sum().backward()
    assert norm.bias.grad.tolist() == [32] * 8


def test_gradients_are_summed_in_one_all_reduce(meshes):
    arguments = [tile(x, meshes((1, 2, 2)), TILES) for x in pairs(8, 8)]
    explanation = fuser_dist.compile(update().to(DEVICE)).explain(*arguments)
    assert explanation.backward.collectives.count("AllReduce") == 1


def test_a_compiled_loss_on_a_compiled_layer(meshes):
    mesh, module, (z, mask) = meshes((1, 2, 2)), update(), pairs(7, 8)
    target, ours = torch.randn_like(z), copy.deepcopy(module).to(DEVICE)
    out = fuser_dist.compile(ours)(tile(z, mesh, TILES), tile(mask, mesh, TILES))
    loss = fuser_dist.compile(F.mse_loss)(out, tile(target, mesh, TILES))
    loss.backward()
    expected = F.mse_loss(module(z, mask), target)
    expected.backward()
    assert loss.item() == pytest.approx(expected.item())
    assert_near(ours.p_in.weight.grad, module.p_in.weight.grad)


def test_dtensor_parameters_keep_their_placement(meshes):
    def mlp(x, up, down):
        return F.linear(F.linear(x, up).relu(), down)

    shapes = (6, 5), (9, 5), (5, 9)
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    check(mlp, arguments, [[S(0), R], [R, S(0)], [R, S(1)]], meshes((2, 2)))


def test_partial_arguments_and_gradients(meshes):
    mesh = meshes((2, 2))
    share = torch.arange(6.0, device=DEVICE).view(2, 3).requires_grad_()
    out = fuser_dist.compile(torch.square)(DTensor.from_local(share, mesh, [Partial(), R]))
    assert_tiles_near(out, (2 * share.detach().cpu()) ** 2)
    x = tile(torch.ones(4, 3, requires_grad=True), mesh, [S(0), R])
    gradient = DTensor.from_local(torch.ones(4, 3, device=DEVICE), mesh, [Partial(), Partial()])
    fuser_dist.compile(lambda x: 3 * x)(x).backward(gradient)
    assert_tiles_near(x.grad, torch.full((4, 3), 12.0))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing(meshes, reentrant):
    mesh, module, (z, mask) = meshes((1, 2, 2)), update(), pairs(6, 8)
    ours, tiled = fuser_dist.compile(copy.deepcopy(module).to(DEVICE)), tile(z, mesh, TILES)
    checkpoint(ours, tiled, tile(mask, mesh, TILES), use_reentrant=reentrant).sum().backward()
    module(z, mask).sum().backward()
    assert_tiles_near(tiled.grad, z.grad)
    assert_near(ours.g_out.weight.grad, module.g_out.weight.grad)


def test_ddp_over_the_data_axis(meshes):
    mesh, module, (z, mask) = meshes((2, 2, 2)), update(), pairs(6, 8, batch=2, trained=False)
    grid, sample = mesh["rows", "columns"], slice(mesh["data"].get_local_rank(), None, 2)

    class Loss(nn.Module):
        def __init__(self, layer):
            super().__init__()
            self.layer = layer

        def forward(self, z, mask):
            return self.layer(z, mask).square().mean()

    ours = Loss(copy.deepcopy(module)).to(DEVICE)
    ddp = nn.parallel.DistributedDataParallel(
        fuser_dist.compile(ours), process_group=mesh.get_group("data")
    )
    ddp(*(tile(x[sample], grid, TILES[1:]) for x in (z, mask))).backward()
    Loss(module)(z, mask).backward()
    assert_near(ours.layer.p_in.weight.grad, module.p_in.weight.grad)


@pytest.mark.parametrize("shape", [(1, 2), (2, 2)], ids=str)
def test_one_seed_gives_one_mask_on_any_mesh(meshes, shape):
    dropout, x = fuser_dist.compile(lambda x: F.dropout(x, 0.5)), torch.ones(7, 9)
    torch.manual_seed(5)
    alone = dropout(x.to(DEVICE)).cpu()
    for _ in range(2):
        torch.manual_seed(5)
        assert_tiles_near(dropout(tile(x, meshes(shape), [S(0), S(1)])), alone)
    assert 0.3 < (alone == 0).float().mean() < 0.7


def test_an_argument_updated_in_place(meshes):
    x = torch.randn(5, 6)
    tiled = tile(x, meshes((2, 2)), [S(0), S(1)])
    fuser_dist.compile(lambda x: x.sub_(x.mean()).sum())(tiled)
    assert_tiles_near(tiled, x - x.mean())


def test_ranks_that_disagree_see_both_sides(meshes):
    mesh, double = meshes((2,)), fuser_dist.compile(lambda x: x * 2)

    def local(rows, dtype=torch.float32):
        return DTensor.from_local(torch.ones(rows, dtype=dtype, device=DEVICE), mesh, [S(0)])

    double(local(4))  # Rank 0 finds its next program in the cache, and rank 1 does not.
    with pytest.raises(fuser_dist.RanksDisagree, match=r"(?s)float32\[8\].*float32\[10\]"):
        double(local(4 + dist.get_rank()))
    with pytest.raises(fuser_dist.RanksDisagree, match=r"(?s)float32.*float64"):
        double(local(4, [torch.float32, torch.float64][dist.get_rank()]))
    with pytest.raises(fuser_dist.RanksDisagree, match=r"(?s)sin.*cos"):
        fuser_dist.compile([torch.sin, torch.cos][dist.get_rank()])(local(4))
    with pytest.raises(fuser_dist.RanksDisagree, match=r"(?s)strategy=auto.*strategy=ring"):
        fuser_dist.compile(torch.sin, strategy=["auto", "ring"][dist.get_rank()])(local(4))
    assert double(local(4)).to_local().tolist() == [2] * 4


def test_weights_that_differ_are_refused_every_time(meshes):
    x = tile(torch.ones(4, 3), meshes((2,)), [S(0)])
    torch.manual_seed(dist.get_rank())
    compiled = fuser_dist.compile(randomized(nn.Linear(3, 3), torch.float32).to(DEVICE))
    for _ in range(2):
        with pytest.raises(fuser_dist.RanksDisagree, match="different copies of weight, bias"):
            compiled(x)


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_a_large_shift_does_not_deadlock(meshes, ranks):
    x = torch.arange(ranks, dtype=torch.int32).repeat_interleave(2**24).view(ranks, -1)
    rolled = fuser_dist.compile(lambda x: x.roll(1, 0))(tile(x, meshes((ranks,)), [S(0)]))
    assert torch.equal(
        rolled.to_local(), tile(x.roll(1, 0), meshes((ranks,)), rolled.placements).to_local()
    )


def test_a_warm_call_waits_for_no_other_rank(meshes, monkeypatch):
    """The second rank makes its call only when the first has returned from its own."""
    monkeypatch.setitem(inspector.LAGS, DEVICE.type, 2)
    mesh, rank = meshes((2,)), dist.get_rank()
    whole = torch.randn(4, 3)
    x, scale = tile(whole, mesh, [S(0)]), fuser_dist.compile(lambda x, factor: x * factor)
    for turn in range(8):
        scale(x, turn + 0.5)
    if rank == 1:
        MPI.COMM_WORLD.recv(source=0)
    result = scale(x, 0.25)
    if rank == 0:
        MPI.COMM_WORLD.send(None, dest=1)
    assert_tiles_near(result, whole / 4)


def test_a_loop_of_stacks_is_foreseen():
    habits, step = Habits(), [1, *[2] * 48, 3, 1, 4, *[5] * 48, 6]
    for program in step * 3:
        habits.foresaw(program)
    assert all(map(habits.foresaw, step))
    assert not habits.foresaw(7)
