"""The triangle update through every stage, with all ranks in one process."""

import pytest
import torch

from fuser_dist.alphafold import TriangleMultiplication
from fuser_dist.explain.dump import format_stage
from tests.ranks import KERNELS, TILES, check, compile_for, pairs, randomized, run

DIRECTIONS = ["outgoing", "incoming"]
MESHES = [(2, 2, 2), (1, 2, 4), (1, 4, 2), (1, 1, 3), (1, 1, 1)]
STRATEGIES = ["gather", "ring", "broadcast", "all_to_all"]


def update(channels=8, direction="outgoing", dtype=torch.float64, hidden=None):
    return randomized(TriangleMultiplication(channels, hidden, direction), dtype)


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize("tokens", [5, 10, 23])
@pytest.mark.parametrize("shape", MESHES, ids=str)
def test_values_and_gradients_come_back_tiled_like_z(shape, tokens, direction):
    result = check(update(8, direction), pairs(tokens, 8, batch=2), [TILES] * 2, shape)
    sharded = result.explanation.compilation.sharded
    assert sharded.outputs[0] == sharded.problem.shardings[0]


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("tokens", [7, 12])
@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 2, 4), (1, 3, 2), (1, 1, 5), (2, 2, 2)], ids=str)
def test_every_strategy(shape, tokens, strategy):
    module = update(6, DIRECTIONS[(tokens + shape[1]) % 2])
    result = check(module, pairs(tokens, 6, shape[0]), [TILES] * 2, shape, strategy=strategy)
    assert all(strategy in plan.choice.strategy for _, plan in result.explanation.plans)
    assert result.bytes_sent == [each.bytes_sent for each in result.explanation.passes]


@pytest.mark.parametrize("direction", DIRECTIONS)
@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (2, 4), (4, 2), (4, 4)])
@torch.no_grad()
def test_gather_sends_p_plus_q_minus_2_tiles(rows, columns, direction):
    z, mask = pairs(16, 8)
    result = run(
        update(8, direction), [z, mask], [TILES] * 2, (1, rows, columns), strategy="gather"
    )
    assert result.bytes_sent == [(rows + columns - 2) * z.nbytes // (rows * columns)]


@torch.no_grad()
def test_gather_transposes_between_its_product_and_its_reduce_scatter():
    compilation, *_ = compile_for(
        update(), pairs(10, 8, 2), [TILES] * 2, (2, 2, 2), strategy="gather"
    )
    text = format_stage(compilation, "host_ir")
    places = [
        text.find(word)
        for word in ("AllGather", "cublas_contract_4", "transpose_", "ReduceScatter")
    ]
    assert -1 < places[0] < places[1] < text.index("transpose_", places[1]) < places[3], text


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_misaligned_transpose_before_the_reduce_scatter(direction):
    module, arguments = update(6, direction, torch.bfloat16), pairs(10, 6, 2, torch.bfloat16)
    with torch.no_grad():
        check(module, arguments, [TILES] * 2, (2, 2, 2), backend=KERNELS, strategy="gather")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_generated_kernels_leave_only_products_to_aten(dtype):
    result = check(update(16, dtype=dtype), pairs(9, 16, dtype=dtype), backend=KERNELS)
    assert "ExprEval" not in result.runs_as()


def test_unbatched_without_a_mask_and_with_more_hidden_channels():
    z = torch.randn(13, 13, 8, dtype=torch.float64, requires_grad=True)
    check(update(8, hidden=16), [z], [TILES[1:2]], (2,))


def test_a_hand_worked_product():
    a = torch.arange(9.0).view(3, 3)
    b = torch.tensor([[1.0, 0, 2], [0, 1, 0], [3, 0, 1]])

    def both(a, b):
        return torch.einsum("ik,jk->ij", a, b), torch.einsum("ki,kj->ij", a, b)

    outgoing, incoming = run(both, [a, b], [TILES[:2]] * 2, (2, 2)).outputs
    assert outgoing.tolist() == [[4, 1, 2], [13, 4, 14], [22, 7, 26]]
    assert incoming.tolist() == [[18, 3, 6], [22, 4, 9], [26, 5, 12]]
