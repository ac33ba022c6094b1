"""Masks as models spell them: which are known to be causal, and what is left of the others."""

import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn

from fuser_dist.ir.ops.attention_scores import KEY, QUERY
from fuser_dist.ir.ops.online_attention import OnlineAttention
from tests.ranks import KERNELS, S, check

QUERIES, KEYS = 9, 12
PAST = KEYS - QUERIES


def ones(like, dtype=torch.bool):
    return torch.ones(QUERIES, KEYS, dtype=dtype, device=like.device)


def query(like, start=0):
    return torch.arange(start, start + QUERIES, device=like.device)[:, None]


def key(like):
    return torch.arange(KEYS, device=like.device)


def documents(like, cut):
    """Packed sequences, as transformers finds them."""
    starts = key(like) == cut
    numbers = starts.cumsum(-1)
    return numbers[query(like, PAST)] == numbers[key(like)]


def hiding(is_hidden):
    return torch.zeros_like(is_hidden, dtype=torch.float32).masked_fill(is_hidden, -math.inf)


PLANE, OF_KEYS = [(QUERY, KEY)], [(-4, KEY)]
MASKS = {
    "tril": (lambda pad: ones(pad).tril(), 0, []),
    "tril of floats": (lambda pad: ones(pad, torch.float32).tril(PAST) != 0, PAST, []),
    "not triu": (lambda pad: ~ones(pad).triu(1), 0, []),
    "zeros and -inf": (lambda pad: hiding(key(pad) > query(pad)), 0, []),
    "after a cache": (lambda pad: query(pad, PAST) >= key(pad), PAST, []),
    "strictly before": (lambda pad: key(pad) < query(pad, 2), 1, []),
    "two diagonals": (lambda pad: ones(pad).tril(2) & ones(pad).tril(1), 1, []),
    "padded": (lambda pad: ones(pad).tril() & pad[:, None, None], 0, OF_KEYS),
    "hidden if either": (lambda pad: hiding(ones(pad).triu(1) | ~pad[:, None, None]), 0, OF_KEYS),
    "one document": (lambda pad: ones(pad).tril(PAST) & documents(pad, 0), PAST, []),
    "two documents": (lambda pad: ones(pad).tril(PAST) & documents(pad, 5), PAST, PLANE),
    "a wide window": (lambda pad: ones(pad).tril() & (key(pad) > query(pad, -KEYS)), 0, []),
    "a narrow window": (lambda pad: ones(pad).tril() & (key(pad) > query(pad, -3)), 0, PLANE),
    "only later keys": (lambda pad: key(pad) >= query(pad), None, PLANE),
    "below the diagonal": (lambda pad: ones(pad).tril(-1), None, PLANE),
    "twice as steep": (lambda pad: key(pad) <= 2 * query(pad), None, PLANE),
    "causal or a prefix": (lambda pad: ones(pad).tril() | (key(pad) < 4), None, PLANE),
    "positions that are given": (lambda pad: pad[0].cumsum(-1) <= query(pad), None, PLANE),
}


def scores_of(result):
    graph = result.explanation.compilation.sharded.joint.graph
    return [node.op.scores for node in graph.nodes if isinstance(node.op, OnlineAttention)]


def attended(name, *placing, **options):
    def attend(q, k, v, pad):
        mask = MASKS[name][0](pad)
        mask = mask.to(q.dtype) if mask.is_floating_point() else mask
        return F.scaled_dot_product_attention(q, k, v, mask)

    heads = [torch.randn(2, 3, n, 8).requires_grad_() for n in (QUERIES, KEYS, KEYS)]
    pad = torch.rand(2, KEYS) > 0.3
    pad[0, 0] = False  # The first query then sees nothing.
    return check(attend, [*heads, pad], *placing, **options)


@pytest.mark.parametrize("name", MASKS)
def test_what_is_left_of_a_mask(name):
    (scores,) = scores_of(attended(name))
    assert (scores.diagonal, list(scores.biases)) == MASKS[name][1:]


@pytest.mark.parametrize("name", MASKS)
def test_on_tiles_of_the_batch_and_the_queries(name):
    attended(name, [[S(0), S(2)]] * 3 + [None], (2, 2))


@pytest.mark.parametrize("name", ["after a cache", "padded", "two documents"])
def test_in_generated_kernels(name):
    assert "attention" in attended(name, backend=KERNELS).runs_as()


class Hidden(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, tokens, *mask):
        return self.model(tokens, *mask).last_hidden_state


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.parametrize("name", ["Llama", "Mistral"])
def test_transformers_masks_are_causal(name, is_padded):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "vocab_size": 50, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = getattr(transformers, f"{name}Config")(**sizes, **heads, use_cache=False)
    model = Hidden(getattr(transformers, f"{name}Model")(config))
    mask = [(torch.arange(10) < torch.tensor([[7], [10]])).long()] * is_padded
    found = scores_of(check(model, [torch.randint(50, (2, 10)), *mask], tolerance=1e-4))
    assert [x.diagonal for x in found] == [0, 0]
    assert not any(QUERY in labels for x in found for labels in x.biases)
