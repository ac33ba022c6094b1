"""Users' own placing of values."""

import pytest
import torch
from torch.distributed.tensor import Partial
from torch.utils.checkpoint import checkpoint

import fuser_dist
from fuser_dist import shard
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, R, S, assert_near

pytestmark = pytest.mark.mpi


def test_outside_a_compiled_function(meshes):
    mesh, x = meshes((2, 2)), torch.randn(5, 3, device=DEVICE, requires_grad=True)
    tiled = shard(x, mesh, [S(0), S(-1)])
    moved = shard(tiled, mesh, [R, S(0)])
    assert (tiled.placements, moved.placements) == ((S(0), S(1)), (R, S(0)))
    assert not fuser_dist.compile(shard).explain(tiled, mesh, [R, R]).breaks
    assert_tiles_near(moved, x.detach().cpu())
    moved.full_tensor().square().sum().backward()
    assert_near(x.grad, 2 * x.detach())


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_value_made_from_replicated_inputs_is_never_whole(meshes, checkpointed):
    def distances(x):
        return (x[:, None] - x).square().sum(-1)

    def placed(x):
        return shard(distances(x), mesh, [S(0), S(1)])

    mesh, x = meshes((2, 2)), torch.randn(200, 3, device=DEVICE)
    function = (lambda x: checkpoint(placed, x, use_reentrant=False)) if checkpointed else placed
    compiled = fuser_dist.compile(function)
    explanation = compiled.explain(x)
    assert_tiles_near(compiled(x), distances(x).cpu())
    assert (explanation.breaks, explanation.bytes_sent) == ([], 0)
    assert explanation.forward.peak_memory < distances(x).nbytes * 2


def test_redistribute_means_the_same(meshes):
    mesh, x = meshes((2,)), torch.randn(5, 4)

    @fuser_dist.compile
    def function(x):
        return (x * 2).redistribute(mesh, [S(1)]), x.redistribute(placements=[R])

    doubled, whole = function(tiled := tile(x, mesh, [S(0)]))
    assert (doubled.placements, whole.placements) == ((S(1),), (R,))
    assert_tiles_near(doubled, 2 * x)
    assert_tiles_near(whole, x)
    assert not function.explain(tiled).breaks


@pytest.mark.parametrize(
    ("placements", "message"),
    [([R, R], "1 axes needs as many"), ([Partial()], "not by"), ([S(2)], "2 dimensions")],
)
def test_bad_placements(meshes, placements, message):
    with pytest.raises(ValueError, match=message):
        shard(torch.ones(2, 2, device=DEVICE), meshes((2,)), placements)
