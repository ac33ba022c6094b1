"""Our own layers, which hold no collective, sharded by the compiler."""

import pytest
import torch
import torch.nn.functional as F

from fuser_dist import alphafold
from tests.ranks import (
    DEVICE,
    KERNELS,
    TILES,
    R,
    S,
    assert_near,
    check,
    compile_for,
    pairs,
    randomized,
    run,
)
from tests.test_triangle import update

SMALL = alphafold.Architecture(8, heads=2, head_width=4, single_channels=8, single_heads=2)


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("node", ["starting", "ending"])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3), (2, 2, 2)], ids=str)
def test_triangle_attention(shape, node):
    module = randomized(alphafold.TriangleAttention(8, 2, 4, node))
    result = check(module, pairs(7, 8, 2), [TILES] * 2, shape)
    assert (
        result.explanation.compilation.sharded.outputs[0]
        == result.explanation.compilation.sharded.problem.shardings[0]
    )


def test_the_outer_product_mean():
    module, mask = (
        randomized(alphafold.OuterProductMean(6, 3, 8)),
        (torch.rand(1, 5, 7) > 0.3).double(),
    )
    check(module, [randn(1, 5, 7, 6), mask], [[S(1), S(2)]] * 2, (2, 3), tolerance=1e-6)


@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3)], ids=str)
def test_a_pairformer_block(shape):
    block, (z, pair_mask) = randomized(alphafold.PairformerBlock(SMALL)).eval(), pairs(7, 8)
    arguments = [randn(1, 7, 8), z, (torch.rand(1, 7) > 0.2).double(), pair_mask]
    check(block, arguments, [None, TILES, None, TILES], shape, tolerance=1e-8)


@pytest.mark.parametrize("width", [1, 16])
def test_a_fully_masked_row_attends_to_all_keys_alike(width):
    query, key = torch.randn(2, 1, 1, 4, width)
    value = torch.arange(1.0, 5).view(1, 1, 4, 1).repeat(1, 1, 1, width).requires_grad_()

    def attend(query, key, value, bias):
        return F.scaled_dot_product_attention(query, key, value, bias)[0, 0, 0, 0]

    result = run(attend, [query, key, value, torch.full((1, 4), -1e9)], backend=KERNELS)
    scale = torch.randn((), generator=torch.Generator().manual_seed(1000)).bfloat16().float()
    assert result.outputs[0].item() == pytest.approx(2.5)
    assert_near(result.gradients[id(value)][0, 0, :, 0], 0.25 * scale.expand(4))


@pytest.mark.parametrize("trained", [False, True])
def test_logits_are_never_stored_whole(trained):
    module = alphafold.TriangleAttention(16, 4, 4).requires_grad_(trained)
    z = torch.empty(1, 1024, 1024, 16, device="meta")
    compilation, *_ = compile_for(module, [z], [[R]], (1,))
    assert compilation.peak_memory < 20 * z.nbytes  # The logits are 256 times z.


@pytest.mark.parametrize("direction", ["outgoing", "incoming"])
@pytest.mark.parametrize("leading", [(), (2, 3)])
def test_the_function_with_cuequivariances_signature(leading, direction):
    module = update(6, direction, hidden=4).to(DEVICE)
    z, mask = (
        torch.randn(*leading, 5, 5, 6).to(DEVICE, torch.float64),
        torch.rand(5, 5, device=DEVICE) > 0.3,
    )
    weights = {key.replace(".", "_"): x for key, x in module.named_parameters()}
    ours, theirs = (
        alphafold.triangle_multiplicative_update(z, direction, mask, **weights),
        module(z, mask),
    )
    assert_near(ours.detach(), theirs.detach())
    assert_near(*(torch.autograd.grad(out.sum(), module.g_in.weight)[0] for out in (ours, theirs)))
