"""Gives attention the form that generated kernels take, before it is differentiated.

The front end writes a causal or a boolean mask as a bias of 0 and -inf, and grouped keys as copies.
Here they are found again, so that none of them is stored.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.dtypes import HALVES, widened
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Contract, Rearrange, Reshape
from fuser_dist.ir.ops.attention import Attention
from fuser_dist.ir.ops.attention_scores import HEAD, KEY, QUERY, Dropout, Part, Scores
from fuser_dist.ir.ops.cudnn_attention import CudnnAttention
from fuser_dist.ir.ops.online_attention import OnlineAttention
from fuser_dist.transforms.attention import Finder, emit_attention
from fuser_dist.transforms.attention_dropout import dropped_attention
from fuser_dist.transforms.masks import Bias, Masks
from fuser_dist.transforms.simplify import simplify
from fuser_dist.transforms.substitution import Counterparts
from fuser_dist.transforms.wide_heads import has_wide_heads, written_out

_MOST_FUSED_TERMS = 256
_CUDNN_WIDTHS = {*((width, width) for width in range(72, 129, 8)), (192, 128), (256, 256)}
"""Of the keys and of the values."""
_FEWEST_CUDNN_LOGITS = 1 << 26
"""With narrower heads or fewer logits cuDNN gains less than the copy of its results costs."""


def attend_online(
    graph: Graph, trained: Collection[int], blocks: int, by_cudnn: bool, stores_logits: bool
) -> Graph:
    """`blocks` is `OnlineAttention`'s. `by_cudnn` lets cuDNN have what it does better, and
    `stores_logits` lets cuBLAS have wide heads."""
    build, finder = Builder(), Finder(graph)
    masks = Masks(build)
    values = Counterparts(graph, build)
    active = {graph.inputs[index] for index in trained}

    def online(node: Node) -> Value | None:
        is_trained = node.results[0] in active
        if isinstance(node.op, Attention):
            operands = values.operands_of(node)
            if stores_logits and has_wide_heads(node):
                return written_out(build, node.op, operands)
            by_library = _emit_for_cudnn(masks, node, operands) if by_cudnn else None
            return by_library or _emit(masks, node, operands, is_trained, blocks)
        found = dropped_attention(finder, node)
        attended = found and emit_attention(build, values, node, found.logits, found.value)
        if not found or not attended:
            return None
        plain = build.producers[attended.value]
        if isinstance(plain.op, Rearrange):
            plain = build.producers[plain.operands[0]]
        if stores_logits and has_wide_heads(plain):
            return None
        queries = attended.labels[:-1], attended.value.shape[:-1]
        draws = found.draws.dropout, found.draws.seeds(build, values[found.draws.key], *queries)
        out = _emit(masks, plain, plain.operands, is_trained, blocks, draws)
        attended = replace(attended, value=build.reshape(out, attended.value.shape))
        if found.is_guarded:
            attended = replace(attended, undefining=())
        return attended.result_of(build, node)

    is_changed = False
    for node in graph.nodes:
        if not active.isdisjoint(node.operands):
            active.update(node.results)
        build.source = node.source
        if result := online(node):
            values[node.result], is_changed = result, True
        else:
            values.repeat(node)
    return simplify(values.finish()) if is_changed else graph


def _emit(
    masks: Masks,
    node: Node,
    operands: Sequence[Value],
    is_trained: bool,
    blocks: int,
    draws: tuple[Dropout, Value] | None = None,
) -> Value:
    assert isinstance(node.op, Attention)
    build, heads = masks.build, list(operands[:3])
    diagonal, biases = masks.apart(list(map(Bias, operands[3:], node.op.biases)))
    key, value = (_before_copies(build, x) for x in heads[1:])
    if key and value and key.shape[:-1] == value.shape[:-1]:
        groups = key.shape[-4:-2]
        heads = [_split(build, heads[0], -3, groups), key, value]
        biases = [_with_groups(build, each, groups) for each in biases]
    # Kernels add the biases in order, and those that come first can be added once for all rows.
    biases.sort(key=lambda each: (each.labels[-2:] != (QUERY, KEY), len(each.labels)))

    scale = node.op.scale
    if biases and heads[0].dtype in HALVES and (query := _scaled_as_made(build, heads[0], scale)):
        # The tensor cores can then add the products to the biases.
        heads[0], scale = query, 1.0
    scores = Scores(scale, tuple(each.labels for each in biases), diagonal)
    queries = heads[0].shape[:-1]
    types = {Part.OUTPUT: TensorType((*queries, node.result.shape[-1]), node.result.dtype)}
    if is_trained:
        statistics = TensorType(queries, widened(node.result.dtype))
        types |= dict.fromkeys((Part.PEAK, Part.TOTAL), statistics)
    given = [*heads, *(each.value for each in biases)]
    if draws:
        dropout, seeds = draws
        scores = replace(scores, dropout=dropout)
        given += [build.reshape(seeds, queries)]
    op = OnlineAttention(scores, tuple(types), blocks)
    output, *_ = build.emit(op, given, list(types.values()), node.result.name)
    return build.reshape(output, node.result.shape)


def _emit_for_cudnn(masks: Masks, node: Node, operands: Sequence[Value]) -> Value | None:
    assert isinstance(node.op, Attention)
    build, (query, key, value) = masks.build, operands[:3]
    diagonal, biases = masks.apart(list(map(Bias, operands[3:], node.op.biases)))
    if biases or diagonal:
        return None
    if query.ndim != 4 or query.dtype not in HALVES or key.shape[:-1] != value.shape[:-1]:
        return None
    *queries, width = query.shape
    widths = width, value.shape[-1]
    is_large = math.prod(queries) * key.shape[-2] >= _FEWEST_CUDNN_LOGITS
    if widths not in _CUDNN_WIDTHS or not is_large or queries[-1] != key.shape[-2]:
        return None
    groups = [view for x in (key, value) if (view := _before_copies(build, x))]
    if len(groups) == 2 and groups[0].shape[:-1] == groups[1].shape[:-1]:
        key, value = (_one_copy(build, x) for x in groups)
    types = [node.result.type, TensorType((*queries, 1), torch.float32)]
    op = CudnnAttention(node.op.scale, is_causal=diagonal is not None)
    return build.emit(op, [query, key, value], types, node.result.name)[0]


def _scaled_as_made(build: Builder, x: Value, scale: float) -> Value | None:
    """`x` times `scale`, if a narrow projection makes it. Its kernel multiplies for nothing."""
    node = build.producers.get(x)
    if node and isinstance(node.op, Rearrange | Reshape):
        inner = _scaled_as_made(build, node.operands[0], scale)
        return inner and build.emit(node.op, [inner], x.type, x.name)
    if not node or not isinstance(node.op, Contract) or scale == 1:
        return None
    extents = zip(node.op.left, node.operands[0].shape, strict=True)
    terms = math.prod(extent for label, extent in extents if label not in node.op.result)
    if terms > _MOST_FUSED_TERMS:
        return None
    return build.cast(build.elementwise("mul", build.cast(x, torch.float32), scale), x.dtype)


def _before_copies(build: Builder, x: Value) -> Value | None:
    """If its heads are copies: the view [..., heads, copies, sequence, width] that they merge."""
    node = build.producers.get(x)
    if not node or not isinstance(node.op, Reshape):
        return None
    (view,) = node.operands
    spread = build.producers.get(view)
    if not spread or not isinstance(spread.op, Rearrange) or view.ndim != x.ndim + 1:
        return None
    is_merge = (view.shape[:-4], view.shape[-2:]) == (x.shape[:-3], x.shape[-2:])
    return view if is_merge and spread.op.dims[-3] is None else None


def _one_copy(build: Builder, copies: Value) -> Value:
    """Of the view that `_before_copies` gives."""
    spread = build.producers[copies]
    assert isinstance(spread.op, Rearrange)
    dims, shape = spread.op.dims, copies.shape
    return build.rearrange(spread.operands[0], dims[:-3] + dims[-2:], shape[:-3] + shape[-2:])


def _split(build: Builder, x: Value, dim: int, groups: Sequence[int]) -> Value:
    dim %= x.ndim
    return build.reshape(x, (*x.shape[:dim], *groups, *x.shape[dim + 1 :]))


def _with_groups(build: Builder, bias: Bias, groups: Sequence[int]) -> Bias:
    """The heads become two axes, so the labels before them move down by one."""
    outer = tuple(label - 1 for label in bias.labels if label <= HEAD)
    labels = outer + tuple(label for label in bias.labels if label >= HEAD)
    if HEAD not in bias.labels:
        return Bias(bias.value, labels)
    return Bias(_split(build, bias.value, bias.labels.index(HEAD), groups), labels)
