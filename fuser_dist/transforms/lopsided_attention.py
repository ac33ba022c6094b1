"""Attention with far more keys than queries, as in decoding, or far more queries than keys.

A kernel's blocks own one of the two and loop over the other. If they are too few to fill the GPU,
the other is cut into slabs, which count as heads. Gradients are then summed over the slabs, and
forward merges them:

    out, peak, total = attention(query, keys of each slab)
    weight = exp(peak - max(peak)) * total
    result = sum(weight * out) / sum(weight)

In decoding, query heads that share their keys first become further queries of one head.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops.attention_scores import HEAD, KEY, QUERY, Labels, Part
from fuser_dist.ir.ops.online_attention import Online, OnlineAttention
from fuser_dist.ir.ops.views import resized
from fuser_dist.ir.term import Term
from fuser_dist.transforms.repeats import repeated_dims
from fuser_dist.transforms.substitution import substituted

_MOST_DECODED = 16
"""Queries."""
_LOPSIDED = 8
_SHORTEST_SLAB = 256
_OWNED = 128
"""About how many queries or keys a block owns."""
_WITH_STATISTICS = Part.OUTPUT, Part.PEAK, Part.TOTAL


class _Attention(NamedTuple):
    op: Online
    operands: Sequence[Value]

    @property
    def looped(self) -> int:
        """The label that its blocks loop over."""
        return QUERY if {Part.D_KEY, Part.D_VALUE, Part.D_KEY_BIAS} & {*self.op.parts} else KEY

    @property
    def lengths(self) -> tuple[int, int]:
        """Of what its blocks own, and of what they loop over."""
        queries, keys = (x.shape[-2] for x in self.operands[:2])
        return (queries, keys) if self.looped == KEY else (keys, queries)

    def most_slabs(self, blocks: int) -> int:
        owned, looped = self.lengths
        owners = math.prod(self.operands[0].shape[:-2]) * -(-owned // _OWNED)
        # A few queries' results are small, so their slabs cost little to merge.
        shortest = _SHORTEST_SLAB // 4 if owned <= _MOST_DECODED else _SHORTEST_SLAB
        return min(blocks // owners, looped // shortest)


def spread_lopsided_attention(graph: Graph, multiprocessors: int) -> Graph:
    blocks = 2 * multiprocessors

    def is_chosen(node: Node) -> bool:
        if not isinstance(node.op, Online):
            return False
        given = _Attention(node.op, node.operands)
        return _is_lopsided(given) and (_decodes(given) or given.most_slabs(blocks) > 1)

    def emit(build: Builder, node: Node, operands: Sequence[Value]) -> Sequence[Value]:
        assert isinstance(node.op, Online)
        given = _Attention(node.op, operands)
        results = _in_slabs(
            build, _with_shared_keys(build, given) if _decodes(given) else given, blocks
        )
        return [
            build.reshape(new, old.shape) for new, old in zip(results, node.results, strict=False)
        ]

    return substituted(graph, is_chosen, emit)


def _is_lopsided(given: _Attention) -> bool:
    (owned, looped), query, op = given.lengths, given.operands[0], given.op
    if op.scores.diagonal is not None or op.scores.dropout or Part.D_PLANE in op.parts:
        return False
    is_long = looped >= max(2 * _SHORTEST_SLAB, 0 if _decodes(given) else _LOPSIDED * owned)
    return is_long and query.dtype != torch.float64 and owned > 0 and 0 not in query.shape


def _decodes(given: _Attention) -> bool:
    return given.op.parts == (Part.OUTPUT,) and given.lengths[0] <= _MOST_DECODED


def _with_shared_keys(build: Builder, given: _Attention) -> _Attention:
    query, key, value, *others = given.operands
    is_shared = key.ndim + HEAD in repeated_dims(build.producers, [key, value])
    biases = list(map(partial(_without_ones, build), others, given.op.scores.biases))
    if not is_shared or any({HEAD, QUERY} & set(labels) for _, labels in biases):
        return given
    *batch, heads, queries, width = query.shape
    key, value = (build.slice(x, x.ndim + HEAD, 0, 1) for x in (key, value))
    query = build.reshape(query, (*batch, 1, heads * queries, width))
    return _with_biases(given.op, [query, key, value], biases)


def _without_ones(build: Builder, bias: Value, labels: Labels) -> tuple[Value, Labels]:
    kept = [dim for dim, extent in enumerate(bias.shape) if extent > 1]
    return build.rearrange(bias, kept), tuple(labels[dim] for dim in kept)


def _with_biases(
    op: Online, others: Sequence[Value], biases: Sequence[tuple[Value, Labels]]
) -> _Attention:
    op = replace(op, scores=replace(op.scores, biases=tuple(labels for _, labels in biases)))
    return _Attention(op, [*others[:3], *(bias for bias, _ in biases), *others[3:]])


def _in_slabs(build: Builder, given: _Attention, blocks: int) -> Sequence[Value]:
    """What is left over makes a short slab, in a launch of its own."""
    (_, length), most = given.lengths, given.most_slabs(blocks)
    if most < 2:
        return _emit(build, given)
    is_forward, decodes = isinstance(given.op, OnlineAttention), _decodes(given)
    if is_forward:
        given = given._replace(op=replace(given.op, parts=_WITH_STATISTICS))
    slabs = next((count for count in range(most, most // 2, -1) if length % count == 0), most)
    end = length - length % slabs
    spans = [(0, end, slabs), (end, length, 1)] if end < length else [(0, end, slabs)]
    results = [_emit(build, _slabs_of(build, given, *span)) for span in spans]
    dim = given.operands[0].ndim - 2
    parts = [Term(build, build.concat(list(each), dim)) for each in zip(*results, strict=True)]
    if not is_forward:
        return [x.reduce("sum", [dim]).value for x in parts]
    output, *statistics = parts
    columns = [build.unsqueeze(x.value, [dim + 2]) for x in statistics]
    if decodes:
        # Weighing each element of so few queries takes less than a kernel for the weights.
        columns = [build.broadcast(x, output.shape) for x in columns]
    return [x.value for x in _merged(dim, output, *(Term(build, x) for x in columns))]


def _merged(dim: int, output: Term, peak: Term, total: Term) -> Sequence[Term]:
    highest = peak.reduce("max", [dim])
    weight = (peak - highest).apply("exp") * total
    whole = weight.reduce("sum", [dim])
    weighted = output.to(weight.dtype) * (weight / whole)
    return weighted.reduce("sum", [dim]).to(output.dtype), highest, whole


def _slabs_of(build: Builder, given: _Attention, start: int, stop: int, slabs: int) -> _Attention:
    """The slabs are a new last axis of heads, so the labels before it move down by one."""

    def cut(x: Value, labels: Labels) -> tuple[Value, Labels]:
        moved = [label - 1 if label <= HEAD else label for label in labels]
        if given.looped in labels:
            dim = labels.index(given.looped)
            shape = (*x.shape[:dim], slabs, (stop - start) // slabs, *x.shape[dim + 1 :])
            x = build.reshape(build.slice(x, dim, start, stop), shape)
            moved.insert(dim, HEAD)
        ordered = tuple(sorted(moved))
        return build.rearrange(x, map(moved.index, ordered)), ordered

    def for_each_slab(x: Value, labels: Labels) -> Value:
        if HEAD in labels:
            return x
        dim = sum(label < HEAD for label in labels)
        x = build.unsqueeze(x, [dim])
        return build.broadcast(x, resized(x.shape, dim, slabs))

    labels, _ = given.op.labels(given.operands[0].ndim)
    operands = list(map(cut, given.operands, labels))
    end = 3 + len(given.op.scores.biases)
    others = [for_each_slab(*each) for each in operands[:3] + operands[end:]]
    return _with_biases(given.op, others, operands[3:end])


def _emit(build: Builder, given: _Attention) -> Sequence[Value]:
    op, operands = given
    name = "attention" if isinstance(op, OnlineAttention) else "d_attention"
    return build.emit(op, operands, op.result_types(operands), name)
