"""The leanest plans: the same values, with little stored."""

import pytest
import torch

from fuser_dist import alphafold
from fuser_dist.pipeline import Compilation, shard
from tests import ranks
from tests.ranks import KERNELS, TILES, S, check, compile_for, pairs, randomized
from tests.test_alphafold import SMALL, randn


@pytest.fixture(autouse=True)
def leanest(monkeypatch):
    monkeypatch.setattr(ranks, "fit", lambda *given: Compilation(shard(*given), 0))


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("shape", [(1, 1, 1), (1, 2, 3)], ids=str)
def test_a_pairformer_block(shape, trained):
    block = randomized(alphafold.PairformerBlock(SMALL)).eval().requires_grad_(trained)
    z, pair_mask = pairs(7, 8, trained=trained)
    arguments = [randn(1, 7, 8).detach(), z, (torch.rand(1, 7) > 0.2).double(), pair_mask]
    check(block, arguments, [None, TILES, None, TILES], shape, tolerance=1e-8)


@pytest.mark.parametrize("node", ["starting", "ending"])
def test_generated_kernels_store_their_chunks_in_place(node):
    module = randomized(alphafold.TriangleAttention(64, 2, 32, node), torch.bfloat16)
    given = pairs(5, 64, dtype=torch.bfloat16, trained=False)
    result = check(module.requires_grad_(False), given, backend=KERNELS)
    assert "row_tile" in result.runs_as()


@torch.no_grad()
def test_a_block_stores_two_pair_tensors_beside_its_result():
    block = alphafold.PairformerBlock(alphafold.Architecture(single_channels=0)).bfloat16().eval()
    z = torch.empty(1, 8192, 8192, 128, dtype=torch.bfloat16, device="meta")
    compilation, *_ = compile_for(block, [None, z], backend=KERNELS)
    assert compilation.peak_memory < 3.2 * z.nbytes


@torch.no_grad()
@pytest.mark.parametrize(("is_mixed", "most"), [(True, 2.2), (False, 5.1)])
def test_a_block_of_float32_holds_no_earlier_residual_or_parts(is_mixed, most):
    s, z = (torch.empty(x, device="meta") for x in [(1, 2048, 384), (1, 2048, 2048, 128)])
    with torch.autocast("cpu", torch.bfloat16, is_mixed):
        compilation, *_ = compile_for(alphafold.PairformerBlock().eval(), [s, z], backend=KERNELS)
    assert compilation.peak_memory < most * z.nbytes


@torch.no_grad()
def test_layers_wait_for_no_later_weight():
    """The first kernel takes on the last product, whose weight is made at the end of the graph."""

    def layers(c, first, last, logits):
        x = (c @ first).sigmoid()
        for each in logits:
            x = each.exp() @ x
        return x, (c @ last.sin()).sigmoid()

    def half(*shape):
        return torch.empty(shape, dtype=torch.bfloat16, device="meta")

    logits = [half(4096, 4096) for _ in range(8)]
    given = [half(4096, 128), half(128, 128), half(128, 128), logits]
    compilation, *_ = compile_for(layers, given, backend=KERNELS)
    assert compilation.peak_memory < 2 * logits[0].nbytes


def test_a_step_of_the_update_stores_two_pair_tensors_in_backward():
    """Beside its result and the three that forward saves."""
    z = torch.empty(1, 6144, 6144, 128, dtype=torch.bfloat16, device="meta", requires_grad=True)
    update = alphafold.TriangleMultiplication(128).bfloat16()
    compilation, *_ = compile_for(update, [z], backend=KERNELS)
    assert compilation.peak_memory < 6.2 * z.nbytes


@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 4)], ids=str)
@torch.no_grad()
def test_the_outer_product_is_never_stored(shape):
    module = alphafold.OuterProductMean(64, 32, 128).bfloat16()
    m = torch.empty(1, 512, 8192, 64, dtype=torch.bfloat16, device="meta")
    compilation, *_ = compile_for(module, [m, m[..., 0]], [[S(1), S(2)]] * 2, shape, KERNELS)
    result = 8192**2 * 128 * 2 / (shape[0] * shape[1])  # The outer product is 8 times this.
    assert compilation.peak_memory < 2 * result


def test_a_sum_over_chunks_is_not_rounded_at_every_step():
    def gram(x, weight):
        hidden = (x @ weight).sin()
        return hidden.T @ hidden

    x, weight = torch.randn(4096, 8).bfloat16(), torch.randn(8, 8).bfloat16()
    check(gram, [x, weight], tolerance=4e-3, wide=False)
