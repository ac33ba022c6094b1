"""Attention that is written out, ATen's ops on tiles, and values that are born quadratic."""

import math
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.distributed.tensor import DTensor

import fuser_dist
from fuser_dist.explain import Explanation
from fuser_dist.lower.kernels import Backend
from fuser_dist.runtime import calling
from fuser_dist.runtime.dead_locals import release_dead_tiles
from fuser_dist.runtime.forecast import Forecast
from fuser_dist.runtime.invocation import History
from fuser_dist.runtime.long_tensors import gives_quadratic
from fuser_dist.runtime.tracing import Options
from fuser_dist.transforms.tiling import Tiling
from tests.ranks import R, S, check, compile_for


def trained(*shapes):
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def ops_of(result):
    return {op.partition("[")[0] for kernel in result.kernels for op in kernel.ops}


def causal(length):
    return torch.ones(length, length, dtype=torch.bool).tril()


def in_place(q, k, v, bias):
    logits = (q / 2) @ k.mT
    logits += bias
    logits -= bias[..., :1, :].sin()
    return logits.softmax(-1) @ v


WRITTEN_OUT = {
    "plain": lambda q, k, v, bias: (q @ k.mT).softmax(-1) @ v,
    "scaled after its bias": lambda q, k, v, bias: (0.3 * (q @ k.mT + bias)).softmax(-1) @ v,
    "in place": in_place,
    "a whole bias": lambda q, k, v, bias: (q @ k.mT + bias * q[..., :1]).softmax(-1) @ v,
    "causal": lambda q, k, v, bias: (q @ k.mT).masked_fill(~causal(6), -math.inf).softmax(-1) @ v,
    "keys first": lambda q, k, v, bias: torch.einsum(
        "bhjd,bjhi->bihd", v, (torch.einsum("bhjd,bhid->bjhi", k, q) / 2).softmax(1)
    ),
}
LOOKALIKES = {
    "over the queries": lambda q, k, v, bias: (q @ k.mT).softmax(-2) @ v,
    "weights returned": lambda q, k, v, bias: ((p := (q @ k.mT).softmax(-1)) @ v, p),
    "capped": lambda q, k, v, bias: (q @ k.mT).tanh().softmax(-1) @ v,
    "a finite fill": lambda q, k, v, bias: (q @ k.mT).masked_fill(causal(6), -5).softmax(-1) @ v,
}


@pytest.mark.parametrize("name", WRITTEN_OUT | LOOKALIKES)
def test_attention_is_recognised(name):
    arguments = trained((3, 2, 6, 4), (3, 2, 6, 4), (3, 2, 6, 5), (2, 6, 6))
    placements = [[S(0), S(2)], [S(0), R], [S(0), S(2)], None]
    result = check((WRITTEN_OUT | LOOKALIKES)[name], arguments, placements, (2, 2))
    assert ("attention" in ops_of(result)) == (name in WRITTEN_OUT)


@pytest.mark.parametrize(
    "hide", [lambda x, mask: x + mask, lambda x, mask: x.where(mask == 0, -math.inf)]
)
def test_a_query_with_no_key_gives_eagers_nan(hide):
    mask = torch.zeros(6, 6).where(causal(6).tril(-1), -math.inf)
    heads = [torch.randn(2, 6, 4) for _ in range(3)]
    result = check(lambda q, k, v, mask: hide(q @ k.mT, mask).softmax(-1) @ v, [*heads, mask])
    assert "attention" in ops_of(result)


def test_the_logits_of_recognised_attention_are_never_stored():
    heads = [torch.empty(1, 4, 20_000, 64, dtype=torch.bfloat16, device="meta") for _ in range(3)]
    compilation, *_ = compile_for(WRITTEN_OUT["plain"], [*heads, None], backend=Backend())
    assert Explanation(compilation).peak_memory < 20_000**2


@torch.no_grad()
def test_a_quadratic_tensor_that_python_makes_is_tiled(device):
    def one_hots(indices):
        zeros = torch.zeros(*indices.shape, 4, device=indices.device)
        return zeros.scatter_(2, indices.unsqueeze(-1), 1)

    mesh, whole = fuser_dist.init_mesh(), torch.randint(4, (12, 10), device=device)
    options = Options(in_parts=True, mesh=mesh, tiling=Tiling(10))
    given = (fuser_dist.shard(whole, mesh, [S(0)]),)
    result = calling.call(one_hots, given, {}, options, History(), is_traced=False)
    assert result.placements == (S(0),)
    assert torch.equal(result.full_tensor(), one_hots(whole))


BATCHED = {
    "cumsum": (lambda x: x.cumsum(-1), [(5, 3, 6)]),
    "sort": (lambda x: x.sort(-1), [(5, 3, 6)]),
    "topk": (lambda x: x.topk(2), [(5, 3, 6)]),
    "median": (lambda x: x.median(2), [(5, 3, 7)]),
    "lgamma": (lambda x: (x.abs() + 1).lgamma(), [(5, 3, 6)]),
    "broadcast": (lambda x, y: x.hypot(y), [(5, 3, 6), (1, 6)]),
    "pooling": (lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 2)), [(5, 3, 4, 4)]),
    "upsampling": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), [(5, 3, 4, 4)]),
    "distances": (lambda x, y: torch.cdist(x, y), [(5, 3, 2), (5, 4, 2)]),
    "many distances": (lambda x, y: torch.cdist(x, y), [(5, 30, 2), (40, 2)]),
}


@pytest.mark.parametrize("name", BATCHED)
def test_aten_works_on_tiles(name):
    function, shapes = BATCHED[name]
    placements = [[S(0), S(1)], *[None] * (len(shapes) - 1)]
    result = check(function, trained(*shapes), placements, (2, 4))
    assert result.explanation.forward.collectives == []


def test_a_convolution_on_tiles_of_its_batch():
    arguments = trained((3, 2, 5, 5), (4, 2, 3, 3), (4,))
    result = check(F.conv2d, arguments, [[S(0)], None, None], (4,))
    assert [each.collectives for each in result.explanation.passes] == [[], ["AllReduce"]]


def test_a_pointwise_convolution_on_tiles_of_its_image():
    arguments = trained((1, 3, 5, 6), (4, 3, 1, 1), (4,))
    result = check(F.conv2d, arguments, [[S(2), S(3)], None, None], (2, 2))
    assert [each.collectives for each in result.explanation.passes] == [[], ["AllReduce"]]


def test_a_long_sum_over_an_outer_product_is_a_matrix_product():
    (mask,) = trained((70, 5))
    result = check(lambda x: (x[:, None] * x[:, :, None]).sum(0), [mask], [[S(0)]], (2,))
    assert "cuBLAS" in result.runs_as()


def band_of_a_mask(x):
    """Windows of 4 queries by 8 keys, as Protenix takes them."""
    count = len(x)
    mask = x.new_zeros(count, count + 4) + torch.arange(count + 4, device=x.device) % 3
    mask[: count - 3, :2] = -9
    mask[count - 3 :, 1::2] = -7
    skewed = mask.reshape(count // 4, 4, -1).transpose(0, 1).reshape(4, -1)
    return skewed.unfold(-1, 8, count + 8).transpose(0, 1) + x.view(-1, 4, 1)


def test_a_band_is_taken_of_a_mask_that_is_never_formed():
    check(band_of_a_mask, trained((24,)), [[S(0)]], (2,))
    x = torch.empty(100_000, device="meta")
    assert compile_for(band_of_a_mask, [x], backend=Backend())[0].peak_memory < 20 * x.nbytes


def test_quadratic_values_are_tiled_where_they_are_born():
    def nearest(x):
        distances = torch.cdist(x, x) + (x[:, None, 0] == x[None, :, 0]) * 99
        return distances.amin(1), (x[:, None] * x).sum(-1)

    x = torch.randn(300, 3, dtype=torch.float64)
    result = check(nearest, [x], shape=(2, 2), tolerance=1e-6, tiling=Tiling(300))
    rows, products = result.explanation.compilation.sharded.outputs
    assert (rows.largest_tile, products.largest_tile) == ((300,), (75, 300))
    steps = result.explanation.compilation.forward.segments.nodes
    assert max(math.prod(x.shape) for step in steps for x in step.results) <= 75 * 300 * 3


def test_a_matrix_of_weights_for_each_atom_is_tiled():
    table, kinds = torch.nn.Parameter(torch.randn(3, 128, 128)), torch.randint(3, (200,))
    result = check(
        lambda table, kinds: table[kinds], [table, kinds], shape=(2,), tiling=Tiling(200)
    )
    assert result.explanation.compilation.sharded.outputs[0].largest_tile == (100, 128, 128)
    assert gives_quadratic(torch.Tensor.__getitem__, (table, kinds), {}, 200)


@torch.no_grad()
def test_a_forecast_computes_the_integers_that_give_shapes():
    def pooled(x, groups):
        hidden = layer(x)
        sums = hidden.new_zeros(int(groups.max()) + 1, 4)
        return sums.index_add(0, groups, hidden)

    layer, given = torch.nn.Linear(4, 4), (torch.randn(5, 4), torch.tensor([0, 0, 1, 2, 2]))
    mesh = fuser_dist.init_mesh(device="cpu")
    options = Options(in_parts=True, mesh=mesh, tiling=Tiling(100), forecast=Forecast())
    assert calling.call(pooled, given, {}, options, History()).shape == pooled(*given).shape


def test_a_frames_dead_tiles_are_freed():
    mesh, seen = fuser_dist.init_mesh(device="cpu"), []

    def tiled():
        seen.append(weakref.ref(x := DTensor.from_local(torch.ones(1), mesh)))
        return x

    def look():
        release_dead_tiles(sys._getframe(), outermost=sys._getframe(2).f_code)
        return [each() is not None for each in seen]

    def forward():
        dead, in_loop, in_handler, held = tiled(), tiled(), tiled(), {"dead": tiled()}
        print(type(dead), len(held))
        for _ in range(2):
            print(type(in_loop))
            try:
                alive = look()
            except KeyError:
                return in_handler
        return alive

    assert forward() == [False, True, True, False]
