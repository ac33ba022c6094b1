"""What real NCCL ranks reserve, against what their plans predict."""

import pytest
import torch

import fuser_dist
from fuser_dist.alphafold import PairformerBlock
from tests.mpi.tiles import tile
from tests.ranks import DEVICE, TILES

pytestmark = [pytest.mark.mpi, pytest.mark.gpu]


@pytest.mark.parametrize("is_step", [False, True])
def test_twenty_calls_of_a_block_reserve_what_is_predicted(meshes, is_step):
    mesh, tokens = meshes((1, 2, 2)), 512 if is_step else 1024
    block = fuser_dist.compile(PairformerBlock().to(DEVICE, torch.bfloat16).eval())
    s = torch.randn(1, tokens, 384, dtype=torch.bfloat16, device=DEVICE)
    z = tile(torch.randn(1, tokens, tokens, 128, dtype=torch.bfloat16), mesh, TILES)
    z.requires_grad_(is_step)
    leaves, cotangent = [z, *block.parameters()], torch.ones_like(z)

    def call():
        _, out = block(s, z)
        if is_step:
            torch.autograd.grad(out, leaves, cotangent, allow_unused=True)

    with torch.set_grad_enabled(is_step):
        predicted = block.explain(s, z).peak_memory
        s[0] @ s[0].T
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        allocated = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        for _ in range(20):
            call()
    assert torch.cuda.max_memory_reserved() - before <= 1.15 * predicted
    assert torch.cuda.max_memory_allocated() - allocated == pytest.approx(predicted, rel=0.15)
