"""`sdpfa_fwd` and `sdpfa_bwd` against PyTorch's attention and its autograd."""

import math

import pytest
import torch
import torch.nn.functional as F
from fuser_dist.multidevice import DeviceMesh

from fuser_dist import DataType, FuserError
from fuser_dist.ir.ops import flash_attention
from tests.nvfuser.definitions import define, on_ranks, results_of, shard, tensors_for
from tests.nvfuser.transformer import Block
from tests.ranks import DEVICE, assert_near


def step(dropout=None, is_causal=None, scale=None):
    def both(o, q, k, v, g):
        out, sums, seed, offset = o.sdpfa_fwd(q, k, v, dropout, is_causal, scale)
        return out, *o.sdpfa_bwd(g, q, k, v, out, sums, dropout, is_causal, seed, offset, scale)

    return both


def assert_step(results, attend, q, k, v, g):
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    out = attend(*leaves)
    expected = out, *torch.autograd.grad(out, leaves, g.double())
    for actual, each in zip(results, expected, strict=True):
        assert_near(actual, each.detach())


@pytest.mark.parametrize(
    ("kinds", "dtype", "is_causal", "scale"),
    [
        (["f2x3x5x4"] * 4, torch.bfloat16, True, None),
        (["f2x1x3x5x8", "f2x1x3x7x8", "f2x1x3x7x8", "f2x1x3x5x8"], torch.float32, None, 0.2),
        (["f2x3x5x4", "f2x3x7x4", "f2x3x7x6", "f2x3x5x6"], torch.float64, True, None),
    ],
)
def test_forward_and_backward(kinds, dtype, is_causal, scale):
    def attend(*heads):
        return F.scaled_dot_product_attention(*heads, is_causal=bool(is_causal), scale=scale)

    tensors = tensors_for(*kinds, dtype=dtype)
    assert_step(results_of(step(None, is_causal, scale), *tensors), attend, *tensors)


def test_the_log_sum_exp_and_the_order_of_the_result():
    q, k, v = (x.transpose(1, 2) for x in tensors_for(*["f2x5x3x4"] * 3, dtype=torch.float16))
    out, sums, seed, offset = results_of(lambda o, *heads: o.sdpfa_fwd(*heads), q, k, v)
    assert_near(sums, (q.double() @ k.double().mT / 2).logsumexp(-1), 1e-3)
    assert out.stride() == q.stride()
    assert (seed.dtype, seed.shape, offset.shape) == (torch.uint64, (2,), ())


def test_a_bias_and_a_mask():
    q, k, v, bias, mask = tensors = tensors_for(*["f2x5x3x5x4"] * 3, "f2x1x3x5x5", "b2x5x1x1x5")
    mask[0, 0] = False
    out, sums = results_of(
        lambda o, q, k, v, bias, mask: o.sdpfa_fwd(q, k, v, bias=bias, mask=mask)[:2], *tensors
    )
    added = bias.masked_fill(~mask, -math.inf)
    assert_near(out, F.scaled_dot_product_attention(q, k, v, added))
    assert_near(sums, (q @ k.mT / 2 + added).logsumexp(-1))
    fd = define(lambda o, q, k, v, b, m: o.sdpfa_fwd(q, k, v, bias=b, mask=m)[0], tensors)
    ops = [op for kernel in fd.explain(tensors).forward.kernels for op in kernel.ops]
    assert "attention" in ops
    assert "product" not in ops


@pytest.mark.parametrize(
    ("ranks", "dtype"), [(1, torch.float32), (2, torch.float32), (1, torch.float16)]
)
def test_backward_drops_what_forward_dropped(ranks, dtype):
    """The values are the identity, so that the result shows the mask."""
    q, k, g = tensors_for(*["f3x4x16x16"] * 3, dtype=dtype)
    v = torch.eye(16, device=DEVICE, dtype=dtype).repeat(3, 4, 1, 1)

    def run(function, *tensors):
        fd = define(function, tensors)
        for view in fd.fusion.inputs():
            shard(view, DeviceMesh(range(ranks)), **{"mesh_x": 1} if view.ndim > 2 else {})
        return on_ranks(fd, tensors, (ranks,)).outputs

    out, sums, *state = run(lambda o, *heads: o.sdpfa_fwd(*heads, 0.25), q, k, v)
    gradients = run(
        lambda o, *given: o.sdpfa_bwd(*given[:6], 0.25, None, *given[6:]),
        *(g, q, k, v, out, sums, *state),
    )
    kept = out != 0
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(kept[:, :2], kept[:, 2:])
    assert_step(
        [out, *gradients], lambda q, k, v: (q @ k.mT / 4).softmax(-1) * kept / 0.75 @ v, q, k, v, g
    )


def test_sharded_heads_send_nothing_and_a_sharded_sequence_is_gathered():
    # A GPU's flash attention takes only half types.
    options = {"dtype": torch.float16} if DEVICE.type == "cuda" else {}
    tensors, mesh = tensors_for(*["f1x4x6x8"] * 4, **options), DeviceMesh(range(2))
    for dim, collectives in ((1, []), (2, ["AllGather"] * 4)):
        fd = define(step(is_causal=True), tensors)
        for view in fd.fusion.inputs():
            shard(view, mesh, mesh_x=dim)
        run = on_ranks(fd, tensors, (2,))
        assert run.collectives == collectives
        assert_step(
            run.outputs, lambda *x: F.scaled_dot_product_attention(*x, is_causal=True), *tensors
        )


def test_the_calls_for_a_gpu_fit_atens_schemas():
    """Meta tensors take the GPU's branch."""
    q = torch.empty(2, 1, 3, 5, 4, dtype=torch.bfloat16, device="meta")
    options = 0.5, True, 0.3
    out, sums, *state = results = flash_attention._forward(q, q, q, *options)
    results += flash_attention._backward(q, q, q, q, out, sums, state, *options)
    foretold = [*flash_attention._forward_types(q, q, q, *options), q, q, q]
    assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in foretold]


def test_heads_that_differ_are_refused():
    with pytest.raises(FuserError, match=r"sdpfa_fwd on the shapes .* differ"):
        results_of(lambda o, q, k: o.sdpfa_fwd(q, k, k), *tensors_for("f1x4x3x8", "f1x2x3x8"))


@pytest.mark.parametrize("sequence_parallel", [False, True], ids=["tensor", "sequence"])
def test_a_transformer_block(sequence_parallel):
    block = Block(ranks=2, sequence_parallel=sequence_parallel)
    runs = []

    def run(fd, wholes):
        runs.append(on_ranks(fd, wholes, (2,)))
        return runs[-1].outputs

    for actual, expected in zip(block.step(run), block.reference(), strict=True):
        assert_near(actual, expected)
    forward, backward = runs
    rows = [block.batch, block.sequence // (2 if sequence_parallel else 1), block.width]
    assert forward.tiles[0] == backward.tiles[0] == rows
    assert backward.tiles[1:] == [[24, 16], [16, 8], [32, 16], [16, 32]]
    pair = ["AllGather", "ReduceScatter"] if sequence_parallel else ["AllReduce"]
    assert forward.collectives == pair * 2
    assert set(backward.collectives) == set(pair)


def test_dropout_masks_that_are_returned_follow_the_sharded_sequence():
    def layer(o, x, w_in, w_out):
        heads = o.permute(o.reshape(o.linear(x, w_in), [1, 6, 4, 8]), [0, 2, 1, 3])
        attended, sums, *_ = o.sdpfa_fwd(heads, heads, heads, 0.1, True)
        merged = o.stride_order(o.permute(attended, [0, 2, 1, 3]), [3, 2, 1, 0])
        projected = o.linear(o.reshape(merged, x.shape()), w_out)
        kept = o.lt(o.uniform(0.0, 1.0, x.shape(), dtype=DataType.BFloat16), 0.9)
        return attended, sums, projected, kept, o.add(x, o.mul(projected, kept))

    tensors = tensors_for("f1x6x32", "f32x32", "f32x32", dtype=torch.bfloat16)
    fd = define(layer, tensors)
    for view, dim in zip(fd.fusion.inputs(), (1, 0, 1), strict=True):
        shard(view, DeviceMesh(range(2)), mesh_x=dim)
    run = on_ranks(fd, tensors, (2,))
    assert run.tiles == [[1, 2, 6, 8], [1, 2, 6], *[[1, 3, 32]] * 3]
    attended, _, projected, kept, out = run.outputs
    assert_near(projected, F.linear(attended.transpose(1, 2).flatten(2), tensors[2]))
    assert_near(out, tensors[0].float() + projected * kept)
