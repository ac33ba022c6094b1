"""Finds attention that is written out with a dropout between its softmax and its last product.

    weights = softmax(logits)
    out = (weights * (uniform(key, stream, index) >= chance) * factor) @ v

Only generated kernels take that as one op. They draw another mask, from a seed for each query.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.ir.behind import Producers, unviewed
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Node, Shape, Value
from fuser_dist.ir.ops import Contract, Detach, Elementwise, Iota, Rearrange, Reduce
from fuser_dist.ir.ops.attention_scores import Dropout
from fuser_dist.ir.term import Term
from fuser_dist.transforms.attention import (
    Finder,
    Labelled,
    Logits,
    is_float_cast,
    number_in,
    scaled,
)


@dataclass(frozen=True)
class Draws:
    dropout: Dropout
    key: Value
    stream: int
    operands: Sequence[Value]
    """Of the op `uniform`."""
    steps: Mapping[int, int]
    """By how much the index grows along each label."""

    def seeds(self, build: Builder, key: Value, labels: Sequence[int], shape: Shape) -> Value:
        """Of each query: the 24 bits of each of its first two logits' numbers, in a word apiece."""
        first = Term(build, build.full(0, torch.int64, shape))
        for dim, label in enumerate(labels):
            first += Term(build, build.iota(shape, dim)) * self.steps[label]
        low, high = (
            (Term(build, key).apply("uniform", self.stream, first + step) * 2**24).to(torch.int64)
            for step in range(2)
        )
        return (high * 2**32 + low).value


@dataclass(frozen=True)
class Dropped:
    logits: Logits
    value: Labelled
    draws: Draws
    is_guarded: bool
    """Whether a query that sees nothing gives zeros, as in `scaled_dot_product_attention`."""


def dropped_attention(finder: Finder, node: Node) -> Dropped | None:
    """If `node` is the last product of one."""
    if not isinstance(node.op, Contract):
        return None
    sides = list(map(Labelled, node.operands, (node.op.left, node.op.right)))
    summed = [label for label in node.op.left if label not in node.op.result]
    for weights, value in (sides, sides[::-1]):
        if summed == [*weights.labels[-1:]] and (found := _dropped(finder, weights, value)):
            return found
    return None


def _dropped(finder: Finder, weights: Labelled, value: Labelled) -> Dropped | None:
    graph, labels, key = finder.graph, weights.labels, weights.labels[-1]
    producers = graph.producers
    x, factor = _before_casts(weights.value, producers), 1.0
    if x in producers and (grown := scaled(producers[x], producers)):
        x, factor = grown
    product = _operands(x, "mul", producers)
    draws = product and _draws(product[1], labels, factor, producers)
    if not product or not draws:
        return None
    probabilities = _before_casts(product[0], producers)
    # If another node reads the weights or the mask, it must find those that the product used.
    between = graph.cone([weights.value], [probabilities, *draws.operands]).nodes
    made = [node.result for node in between if isinstance(node.op, Elementwise)]
    if any(len(graph.users[x]) > 1 or x in graph.outputs for x in (*made, probabilities)):
        return None

    hidden, probabilities = _without_guard(probabilities, producers)
    scores = finder.before_softmax(Labelled(probabilities, labels), [key])
    if not scores:
        return None
    if hidden:
        inner, logits = _without_guard(scores.value, producers)
        if inner is not hidden or scores.labels != labels or not _hides(hidden, logits, producers):
            return None
        scores = Labelled(logits, labels)
    found = finder.logits_for(scores, key, value)
    return Dropped(found, value, draws, is_guarded=hidden is not None) if found else None


def _draws(kept: Value, labels: Sequence[int], factor: float, producers: Producers) -> Draws | None:
    cast = _operands(kept, "cast", producers)
    comparison = cast and _operands(cast[0], "ge", producers)
    uniform = comparison and _operands(comparison[0], "uniform", producers)
    if not comparison or not uniform:
        return None
    key, stream, index = uniform
    key = unviewed(producers, key)
    chance, number = number_in(comparison[1], producers), number_in(stream, producers)
    steps = _steps(index, producers)
    if steps is None or key.ndim or math.isnan(number) or not 0 <= chance < 1:
        return None
    if steps[index.ndim - 1] != 1 and index.shape[-1] > 1:
        return None
    by_label = {label: steps[dim] for dim, label in enumerate(labels)}
    return Draws(Dropout(chance, factor), key, int(number), uniform, by_label)


def _steps(index: Value, producers: Producers) -> Counter[int] | None:
    """By dimension, if the index is a sum of positions, each times a constant."""
    node = producers.get(index)
    if node is None:
        return None
    if node.op == Iota():
        return Counter({0: 1})
    if isinstance(node.op, Rearrange) and (inner := _steps(node.operands[0], producers)):
        return Counter({dim: inner[old] for dim, old in enumerate(node.op.dims) if old is not None})
    if node.op == Elementwise("add"):
        left, right = (_steps(x, producers) for x in node.operands)
        return left + right if left and right else None
    is_product = node.op == Elementwise("mul")
    if is_product and (term := scaled(node, producers)) and (inner := _steps(term[0], producers)):
        return Counter({dim: step * int(term[1]) for dim, step in inner.items()})
    return None


def _without_guard(x: Value, producers: Producers) -> tuple[Value | None, Value]:
    """The condition and the last operand of `where(hidden, 0, y)`."""
    operands = _operands(x, "where", producers)
    if operands and number_in(operands[1], producers) == 0:
        return operands[0], operands[2]
    return None, x


def _hides(hidden: Value, logits: Value, producers: Producers) -> bool:
    """Whether it is `logits.amax(-1, keepdim=True) == -inf`."""
    last = logits.ndim - 1
    comparison = _operands(_viewed(hidden, last, producers), "eq", producers)
    if not comparison or number_in(comparison[1], producers) != -math.inf:
        return False
    peak = producers.get(_viewed(comparison[0], last, producers))
    if not peak or peak.op != Reduce("max", (last,)):
        return False
    (source,) = peak.operands
    if (node := producers.get(source)) and isinstance(node.op, Detach):
        (source,) = node.operands
    return source is logits


def _viewed(x: Value, last: int, producers: Producers) -> Value:
    """That which `x` repeats along its last dimension, or else itself."""
    node = producers.get(x)
    return node.operands[0] if node and node.op == Rearrange((*range(last), None)) else x


def _before_casts(x: Value, producers: Producers) -> Value:
    while (node := producers.get(x)) and is_float_cast(node):
        (x,) = node.operands
    return x


def _operands(x: Value, name: str, producers: Producers) -> tuple[Value, ...] | None:
    node = producers.get(x)
    return node.operands if node and node.op == Elementwise(name) else None
