"""Attention in shapes that its kernels do not suit as they are: few queries, and wide heads."""

import math

import pytest
import torch
import torch.nn.functional as F

from fuser_dist.ir.ops.online_attention import OnlineAttention, OnlineGradient
from fuser_dist.transforms import lopsided_attention
from tests.ranks import KERNELS, QUICKEST, S, assert_near, check, run

sdpa = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def short_slabs(monkeypatch):
    monkeypatch.setattr(lopsided_attention, "_SHORTEST_SLAB", 24)


def attentions(result):
    nodes = result.explanation.compilation.planned.graph.nodes
    return [node for node in nodes if isinstance(node.op, OnlineAttention)]


def padding(keys):
    """It hides whole slabs of the second sequence."""
    return (torch.arange(keys) < torch.tensor([[keys - 3], [20]]))[:, None, None]


MASKS = {
    "none": lambda queries, keys: None,
    "padding": lambda queries, keys: padding(keys),
    "all hidden": lambda queries, keys: torch.full((keys,), -math.inf).expand(1, keys),
    "by head and query": lambda queries, keys: torch.randn(4, queries, keys),
}


@pytest.mark.parametrize(("queries", "keys", "launches"), [(1, 96, 1), (3, 101, 2)])
@pytest.mark.parametrize("key_heads", [4, 2])
@pytest.mark.parametrize("mask", MASKS)
def test_a_few_queries_take_their_keys_in_slabs(mask, key_heads, queries, keys, launches):
    shapes = (2, 4, queries, 16), (2, key_heads, keys, 16), (2, key_heads, keys, 16)
    given = [torch.randn(shape) for shape in shapes]
    given += [x for x in [MASKS[mask](queries, keys)] if x is not None]
    backend = KERNELS if (mask, key_heads) == ("padding", 2) else QUICKEST
    result = check(lambda *given: sdpa(*given, enable_gqa=True), given, backend=backend)
    found = attentions(result)
    assert len(found) == launches and found[0].operands[1].shape[-2] < keys // 2
    shares_keys = key_heads == 2 and mask != "by head and query"
    assert found[0].operands[0].shape[-2] == queries * (2 if shares_keys else 1)


BIASES = {
    "none": lambda queries, keys: None,
    "padding": lambda queries, keys: padding(keys),
    "trained, by key": lambda queries, keys: torch.randn(2, 1, 1, keys, requires_grad=True),
    "by query and key": lambda queries, keys: torch.randn(queries, keys),
    "trained, by both": lambda queries, keys: torch.randn(queries, keys, requires_grad=True),
}


@pytest.mark.parametrize(("queries", "keys"), [(20, 192), (5, 101), (192, 24), (203, 22)])
@pytest.mark.parametrize("bias", BIASES)
def test_a_step_takes_the_longer_side_in_slabs(bias, queries, keys):
    given = [torch.randn(2, 2, n, 16, requires_grad=True) for n in (queries, keys, keys)]
    given += [x for x in [BIASES[bias](queries, keys)] if x is not None]
    result = check(sdpa, given, backend=KERNELS if bias == "padding" else QUICKEST)
    nodes = result.explanation.compilation.planned.graph.nodes
    gradients = [node for node in nodes if isinstance(node.op, OnlineGradient)]
    has_plane = bias == "trained, by both" and keys > queries
    assert any(node.operands[0].ndim == 5 for node in gradients) != has_plane


def test_many_sequences_need_no_slabs():
    shapes = (70, 4, 1, 8), (70, 2, 48, 8), (70, 2, 48, 8)
    given = [torch.randn(shape, dtype=torch.bfloat16) for shape in shapes]
    (node,) = attentions(check(lambda *given: sdpa(*given, enable_gqa=True), given))
    assert [x.shape[-2] for x in node.operands] == [2, 48, 48]


def written_out(query, key, value):
    return (query @ key.mT / 16).softmax(-1) @ value


def with_a_hidden_row(query, key, value):
    return sdpa(query, key, value, torch.ones(9, 9, dtype=torch.bool, device=query.device).tril(-1))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("function", [sdpa, written_out, with_a_hidden_row])
def test_wide_heads_are_products_and_a_softmax(function, ranks, dtype):
    given = [torch.randn(2, 1, 9, 264, dtype=dtype, requires_grad=True) for _ in range(3)]
    result = check(lambda *given: function(*given), given, [[S(0)]] * 3, (ranks,))
    assert not attentions(result) and not any(result.bytes_sent)


def test_wide_heads_go_in_chunks_where_their_logits_would_not_fit():
    given = [torch.randn(1, 1, 1024, 264, requires_grad=True) for _ in range(3)]
    result = check(lambda *given: sdpa(*given), given, memory_limit=12_000_000)
    assert attentions(result) and "takes heads of width up to 256" in str(result.explanation)


def test_wide_heads_with_dropout():
    query, key = (torch.randn(1, 2, 40, 264) / 4 for _ in range(2))
    result = run(lambda *given: sdpa(*given, dropout_p=0.5), [query, key, torch.eye(40)])
    weights, kept = (query @ key.mT / 264**0.5).softmax(-1), result.outputs[0] != 0
    assert not attentions(result) and 0.4 < kept.double().mean() < 0.6
    assert_near(result.outputs[0], weights * kept * 2)
