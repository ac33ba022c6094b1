"""Branches, masks and users' own gradient rules, on tiled tensors."""

import pytest
import torch
import torch.nn.functional as F

import fuser_dist
from tests.mpi.tiles import assert_tiles_near, check, tile
from tests.ranks import R, S
from tests.test_breaks import CUSTOM, DYNAMIC

pytestmark = pytest.mark.mpi


@pytest.mark.parametrize("name", DYNAMIC | CUSTOM)
def test_as_on_one_device(meshes, name):
    mesh = meshes((2, 2))
    for sign in (1, -1):
        x = (torch.randn(5, 3, dtype=torch.float64) + sign / 2).requires_grad_()
        check((DYNAMIC | CUSTOM)[name], [x], [[S(0), S(1)]], mesh)


@pytest.mark.filterwarnings("error::fuser_dist.GatherWarning")
def test_a_value_stays_tiled_across_a_break(meshes):
    x = torch.rand(600, 600)
    (out,) = check(DYNAMIC["branch"], [x], [[S(0), S(1)]], meshes((2, 2)))
    assert out.placements == (S(0), S(1))


def test_a_large_gather_between_graphs_is_reported(meshes):
    x = torch.randn(600, 600).round()
    compiled, tiled = fuser_dist.compile(lambda x: x.unique() * 2), tile(x, meshes((2,)), [S(0)])
    with pytest.warns(fuser_dist.GatherWarning, match=r"gathers float32\[600, ?600\]"):
        assert_tiles_near(compiled(tiled), x.unique() * 2)
    assert "gathers float32[600" in str(compiled.explain(tiled))


def test_a_tiled_result_may_be_stored(meshes):
    def step(x, cache):
        cache["sum"] = cache.get("sum", 0) / 2 + x
        return cache["sum"].square().mean()

    mesh, compiled, caches = meshes((2, 2)), fuser_dist.compile(step), ({}, {})
    for _ in range(3):
        x = torch.randn(5, 3)
        assert_tiles_near(compiled(tile(x, mesh, [S(0), R]), caches[0]), step(x, caches[1]))
    assert caches[0]["sum"].placements == (S(0), R)
    assert_tiles_near(caches[0]["sum"], caches[1]["sum"])


def writes_a_view(x):
    y = x * 2
    rows = y[1:]
    if y.abs().sum() > 0:
        rows += 1
    return y


def writes_a_base(x):
    y = x * 2
    column = y.T[1]
    if y.abs().sum() > 0:
        y.neg_()
    return column + 1


def writes_one_of_two_views(x):
    first, second = (x * 2).unfold(0, 3, 1).unbind()
    if first.abs().sum() > 0:
        first[:, 1:][x[0] > 0] = 7
    return second * 1


def writes_views_of_views(x):
    """As OpenFold3 does for cyclic chains."""
    y = x.clone()
    flat = y.reshape(-1, 2, 3)
    for sample in range(2):
        for index in torch.unique((x[0] > 0).long()):
            flat[sample][index[None, None], index[None, None]] = 5.0 + sample
    return flat.reshape(x.shape), y


@pytest.mark.parametrize(
    "function",
    [
        writes_a_view,
        writes_a_base,
        writes_one_of_two_views,
        writes_views_of_views,
    ],
)
def test_a_write_reaches_the_views_of_a_tiled_tensor(meshes, function):
    compiled, leaves = fuser_dist.compile(function), torch.utils._pytree.tree_leaves
    for _ in range(2):
        x = torch.randn(4, 3)
        x[0, :2] = torch.tensor([1, -1])
        results = compiled(tile(x, meshes((2,)), [S(0)]))
        for actual, expected in zip(leaves(results), leaves(function(x)), strict=True):
            assert_tiles_near(actual, expected)


def test_such_a_write_is_refused_in_training(meshes):
    x = tile(torch.ones(4, 3), meshes((2,)), [S(0)]).requires_grad_()
    with pytest.raises(fuser_dist.Unsupported, match="shares memory with another tiled"):
        fuser_dist.compile(writes_a_view)(x)


def test_floats_that_differ_between_ranks(meshes):
    mesh, scale = meshes((2,)), fuser_dist.compile(lambda x, t: x * t)
    x = tile(torch.ones(4), mesh, [S(0)])
    for t in (0.5, 1.5, 2.5):
        assert_tiles_near(scale(x, t), torch.full((4,), t))
    with pytest.raises(fuser_dist.RanksDisagree, match=r"(?s)3\.5.*4\.5"):
        scale(x, 3.5 + mesh.get_rank())


def test_methods_and_functions_that_torch_writes_in_python_are_no_break(meshes):
    def function(x):
        return F.pad(x.unflatten(1, (2, 2)), (1, 1), "circular").split(2, -1)[0].norm()

    x, mesh = torch.randn(5, 4, dtype=torch.float64, requires_grad=True), meshes((2,))
    check(function, [x], [[S(0)]], mesh)
    assert not fuser_dist.compile(function).explain(tile(x, mesh, [S(0)])).breaks


def test_the_data_of_a_tiled_tensor_is_not_replaced_in_silence(meshes):
    def rounded(x):
        y = x * 2
        y.data = y.data.round()
        return y + 1

    with pytest.raises(fuser_dist.Unsupported, match="tiled tensor"):
        fuser_dist.compile(rounded)(tile(torch.randn(5, 3), meshes((2,)), [S(0)]))


def test_what_one_rank_has_done_alone_does_not_change_its_program(meshes):
    def scaled(x, factor):
        return (x * factor).sum()

    mesh, x, compiled = meshes((2,)), torch.randn(5, 3), fuser_dist.compile(scaled)
    tiled = tile(x, mesh, [S(0)])
    if mesh.get_rank() == 0:
        compiled(x, 0.25)
        compiled.explain(tiled, 0.75)
    for factor in (0.5, 1.5, 2.5):
        assert_tiles_near(compiled(tiled, factor), scaled(x, factor))
