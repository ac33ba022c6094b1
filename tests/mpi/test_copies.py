"""Ranks whose copies of a tensor differ: by a mistake, or in their last bits."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor

import fuser_dist
from fuser_dist.alphafold import parallelize
from fuser_dist.ir.ops import Accumulate
from fuser_dist.lower.kernels import Backend
from fuser_dist.runtime.launch import inspector
from fuser_dist.runtime.prediction import predicting
from tests.models.zoo import MODELS
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, R, S, assert_near

pytestmark = pytest.mark.mpi


@pytest.fixture(autouse=True, params=[0, 2], ids=["at once", "late"])
def lag(request, monkeypatch):
    monkeypatch.setitem(inspector.LAGS, DEVICE.type, request.param)


def assert_refused(call, name):
    with pytest.raises(fuser_dist.RanksDisagree, match=f"different copies of {name}"):
        for _ in range(3):
            call()


def own_noise(*shape):
    generator = torch.Generator().manual_seed(100 + dist.get_rank())
    return torch.randn(shape, generator=generator).to(DEVICE)


def spread(tensor, mesh):
    """The largest difference between the ranks of a line."""
    highest, lowest = tensor.detach().clone(), tensor.detach().clone()
    dist.all_reduce(highest, dist.ReduceOp.MAX, mesh.get_group())
    dist.all_reduce(lowest, dist.ReduceOp.MIN, mesh.get_group())
    return float((highest - lowest).max())


def load(model):
    model[0].load_state_dict(nn.Linear(3, 3).state_dict())


CHANGES = {
    "load": load,
    "through data": lambda model: model[0].weight.data.neg_(),
    "one element": lambda model: model[0].weight.data[1, 1].add_(0.01),
    "two rows swapped": lambda model: model[0].weight.data.copy_(model[0].weight.data.flip(0)),
    "not a number": lambda model: model[0].weight.data[0, 0].fill_(torch.nan),
}


@pytest.mark.parametrize("change", CHANGES)
def test_one_rank_changes_its_weights_later(meshes, change):
    x = tile(torch.ones(4, 3), meshes((3,)), [S(0)])
    model = fuser_dist.compile(nn.Sequential(nn.Linear(3, 3)).to(DEVICE))
    for _ in range(3):
        model(x)
    if dist.get_rank() == 0:
        CHANGES[change](model)
    assert_refused(lambda: model(x), r"\S*weight")


def test_a_layer_that_is_added_after_a_warm_up_on_plain_tensors(meshes):
    mesh, model = meshes((2,)), fuser_dist.compile(nn.Sequential(nn.Tanh()))
    model(torch.ones(4, 3, device=DEVICE))
    model(x := tile(torch.ones(4, 3), mesh, [S(0)]))
    torch.manual_seed(dist.get_rank())
    model.append(nn.Linear(3, 3, device=DEVICE))
    assert_refused(lambda: model(x), r"\S*weight")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.bool, torch.complex64])
@pytest.mark.parametrize("size", [5, 2**21 + 700])
def test_one_element_of_an_input_differs(meshes, size, dtype):
    x, other = tile(torch.ones(2, 1), meshes((2,)), [S(0)]), torch.zeros(size, device=DEVICE)
    compiled = fuser_dist.compile(lambda x, other: x * other[3])
    compiled(x, other.to(dtype))
    other[size // 2] = dist.get_rank()
    assert_refused(lambda: compiled(x, other.to(dtype)), "other")


def test_tiles_are_compared_along_the_axes_that_copy_them(meshes):
    mesh, whole = meshes((2, 2)), torch.randn(3, 1100)
    compiled, x = fuser_dist.compile(torch.neg), tile(whole, mesh, [S(0), R])
    for _ in range(3):
        assert_tiles_near(compiled(x), -whole)
    x.to_local().add_(dist.get_rank() == 3)
    assert_refused(lambda: compiled(x), "argument")


def test_masks_of_minus_infinity_hide_nothing(meshes):
    x = tile(torch.ones(2, 4), meshes((2,)), [S(0)])
    compiled = fuser_dist.compile(lambda x, mask: (x + mask).softmax(-1))
    mask = torch.tensor([0, 0, 0, -torch.inf], device=DEVICE)
    compiled(x, mask)
    assert_refused(lambda: compiled(x, mask.roll(dist.get_rank())), "mask")


def test_an_eager_dropout_that_is_seeded_by_rank(meshes):
    mesh = meshes((2,))
    compiled = fuser_dist.compile(lambda x, h: (x * h).sum(0))
    x, h = tile(torch.ones(2, 64), mesh, [S(0)]), torch.ones(64, device=DEVICE, requires_grad=True)
    torch.manual_seed(dist.get_rank())
    assert_refused(lambda: compiled(x, F.dropout(h)), "h")
    assert_refused(
        lambda: F.dropout(compiled(x, h).full_tensor()).sum().backward(), "the gradient of result 0"
    )


@torch.no_grad()
def test_a_patched_block_is_given_another_z_on_each_rank(meshes):
    mesh, model = meshes((1, 1, 2)), MODELS["boltz pairs"]
    stack, (z, mask) = model.make(8).eval(), model.inputs(8, 5)
    parallelize(stack, mesh)
    assert_refused(lambda: stack(z + dist.get_rank(), mask), "")


@torch.no_grad()
def test_a_prediction_compares_its_weights_once_and_its_data_always(meshes, monkeypatch):
    layer, x = nn.Linear(3, 3, device=DEVICE), torch.ones(3, device=DEVICE)
    rows = tile(torch.ones(2, 3), meshes((2,)), [S(0)])
    step = fuser_dist.compile(lambda x, rows: layer(x) + rows)
    compared, submit = [], inspector.Inspector.submit
    monkeypatch.setattr(
        inspector.Inspector, "submit", lambda *a: compared.append(len(a[1].names)) or submit(*a)
    )
    with predicting():
        for _ in range(3):
            assert_tiles_near(step(x, rows), (layer(x) + torch.ones(2, 3, device=DEVICE)).cpu())
        assert compared == [3, 1, 1]
        assert_refused(lambda: step(x + dist.get_rank(), rows), "x")
    layer.weight.data += dist.get_rank()
    with predicting():
        assert_refused(lambda: step(x, rows), ".*weight")


def test_last_bits_are_no_alarm_and_do_not_grow_in_a_sampling_loop(meshes):
    """The logistic map would double any difference in each step."""
    mesh = meshes((2,))
    step = fuser_dist.compile(lambda x, rate: rate.mean() * x * (1 - x))
    rate, x = tile(torch.full((2,), 3.9), mesh, [S(0)]), torch.rand(100, device=DEVICE)
    for _ in range(40):
        x = step(x * (1 + 2e-7 * own_noise(100)), rate).full_tensor()
    assert spread(x, mesh) == 0


def test_last_bits_of_weights_do_not_grow_in_training(meshes):
    mesh, model = meshes((2,)), nn.Linear(30, 30, device=DEVICE)
    whole, eager = torch.randn(4, 30), copy.deepcopy(model)
    x, loss = tile(whole, mesh, [S(0)]), fuser_dist.compile(lambda x, f: f(x).square().mean())
    for _ in range(50):
        loss(x, model).backward()
        eager(whole.to(DEVICE)).square().mean().backward()
        for each in (model, eager):
            torch.optim.SGD(each.parameters(), 0.1).step()
            each.zero_grad()
        model.weight.data *= 1 + 2e-7 * dist.get_rank()
    assert spread(model.weight, mesh) < 1e-7
    assert_near(model.weight.detach(), eager.weight.detach())


def test_our_own_atomics_leave_the_same_bits_everywhere(meshes, monkeypatch, compilations):
    def rounded_by_rank(*arguments):
        return [x * (1 + 2e-7 * dist.get_rank()) for x in evaluate(*arguments)]

    evaluate = Accumulate.evaluate
    monkeypatch.setattr(Accumulate, "evaluate", rounded_by_rank)
    monkeypatch.setattr(Backend, "uses_atomics", True)
    mesh, table = meshes((2,)), torch.randn(5, 3, device=DEVICE, requires_grad=True)
    index, x = torch.randint(5, (20,), device=DEVICE), torch.randn(4, 3)
    compiled = fuser_dist.compile(lambda x, table, index: x.sum() * table[index].square().sum())
    compiled(tile(x, mesh, [S(0)]), table, index).backward()
    (expected,) = torch.autograd.grad(x.sum().item() * table[index].square().sum(), table)
    assert spread(table.grad, mesh) == 0
    assert_near(table.grad, expected)


def test_tiles_that_are_not_those_of_their_whole(meshes):
    mesh = meshes((4,))
    rows = torch.ones([3, 3, 2, 2][dist.get_rank()], device=DEVICE)
    x = DTensor.from_local(rows, mesh, [S(0)], shape=(10,), stride=(1,))
    with pytest.raises(fuser_dist.RanksDisagree, match=r"shape \[2\], where its share of \[10\]"):
        fuser_dist.compile(torch.sum)(x)
