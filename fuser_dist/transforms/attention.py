"""Finds attention that is written out, and makes it the one op whose logits are never stored.

    logits = einsum("bihd,bjhd->bhij", q, k) / 8 + bias
    out = einsum("bhij,bjhd->bihd", logits.masked_fill(mask, -inf).softmax(-1), v)

From the last product we walk back through the softmax to the first, and name each dimension by its
label in the last.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fuser_dist.frontend.translations.layers import SoftmaxGradient
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, CustomGradient, Elementwise, Full, Rearrange, Reshape
from fuser_dist.ir.ops.attention import bias_terms, scaled_dot_product_attention
from fuser_dist.transforms.simplify import simplify
from fuser_dist.transforms.substitution import Counterparts

Labels = tuple[int, ...]
_WIDTH = -1
"""The label over which queries and keys are summed."""


@dataclass(frozen=True)
class Labelled:
    value: Value
    labels: Labels


@dataclass(frozen=True)
class _Bias(Labelled):
    factor: float
    dtype: torch.dtype
    """The narrowest to which the sum is rounded before the softmax."""
    hides_where: bool | None = None
    """For a boolean mask, the value at which a logit becomes -inf."""


@dataclass(frozen=True)
class Logits:
    query: Labelled
    key: Labelled
    scale: float
    biases: tuple[_Bias, ...] = ()


@dataclass(frozen=True)
class Attended(Labelled):
    """The op's result, in its own order."""

    undefining: Sequence[tuple[Value, Labels]]
    """The biases that may hide all of a query's logits."""

    def result_of(self, build: Builder, product: Node) -> Value:
        assert isinstance(product.op, Contract)
        out = self.value
        for bias, labels in self.undefining:
            out = _undefined_where_hidden(build, out, bias, labels)
        dims = map(self.labels.index, product.op.result)
        return build.cast(build.rearrange(out, dims), product.result.dtype)


def recognize_attention(graph: Graph) -> Graph:
    finder = Finder(graph)
    found = {node: match for node in graph.nodes if (match := finder.attention(node))}
    if not found:
        return graph
    build = Builder()
    values = Counterparts(graph, build)
    for node in graph.nodes:
        build.source = node.source
        if node in found and (attended := emit_attention(build, values, node, *found[node])):
            values[node.result] = attended.result_of(build, node)
        else:
            values.repeat(node)
    return simplify(values.finish())


@dataclass(frozen=True)
class Finder:
    graph: Graph

    def attention(self, node: Node) -> tuple[Logits, Labelled] | None:
        """The logits and the values, if `node` is attention's last product."""
        if not isinstance(node.op, Contract):
            return None
        sides = list(map(Labelled, node.operands, (node.op.left, node.op.right)))
        summed = [label for label in node.op.left if label not in node.op.result]
        for weights, value in (sides, sides[::-1]):
            scores = self.before_softmax(weights, summed)
            if logits := scores and self.logits_for(scores, summed[0], value):
                return logits, value
        return None

    def logits_for(self, scores: Labelled, key: int, value: Labelled) -> Logits | None:
        """What a softmax's operand is made of, if its keys go with these values."""
        logits = self._logits(scores, key, 1, scores.value.dtype)
        widths = set(value.labels) - set(scores.labels)
        if not logits or len(widths) != 1:
            return None
        return logits if set(value.labels) - widths == set(logits.key.labels) - {_WIDTH} else None

    def before_softmax(self, x: Labelled, summed: list[int]) -> Labelled | None:
        node = self.graph.producers.get(x.value)
        if not node or len(self.graph.users[x.value]) > 1 or x.value in self.graph.outputs:
            return None
        if isinstance(node.op, CustomGradient) and isinstance(node.op.rule, SoftmaxGradient):
            is_over_keys = [x.labels[dim] for dim in node.op.rule.dims] == summed
            return Labelled(node.operands[1], x.labels) if is_over_keys and summed else None
        source = _behind(node, x.labels)
        return source and self.before_softmax(source, summed)

    def _logits(self, x: Labelled, key: int, factor: float, dtype: torch.dtype) -> Logits | None:
        """`x` reaches the softmax times `factor`, and rounded to `dtype`."""
        node = self.graph.producers.get(x.value)
        if not node:
            return None
        dtype = min(dtype, x.value.dtype, key=lambda each: each.itemsize)
        if isinstance(node.op, Contract):
            return _product(node, x.labels, key, factor)
        if source := _behind(node, x.labels):
            return self._logits(source, key, factor, dtype)

        def within(operand: Value, times: float = 1, bias: _Bias | None = None) -> Logits | None:
            logits = self._logits(Labelled(operand, x.labels), key, factor * times, dtype)
            return replace(logits, biases=(*logits.biases, bias)) if logits and bias else logits

        def added(bias: Value, sign: int = 1, hides_where: bool | None = None) -> _Bias:
            return _Bias(bias, x.labels, sign * factor, dtype, hides_where)

        producers = self.graph.producers
        if product := scaled(node, producers):
            return within(*product)
        match node.op, node.operands:
            case Elementwise("add"), (a, b):
                return within(a, bias=added(b)) or within(b, bias=added(a))
            case Elementwise("sub"), (a, b):
                return within(a, bias=added(b, -1))
            case Elementwise("where"), (mask, a, b) if number_in(a, producers) == -math.inf:
                return within(b, bias=added(mask, hides_where=True))
            case Elementwise("where"), (mask, a, b) if number_in(b, producers) == -math.inf:
                return within(a, bias=added(mask, hides_where=False))
        return None


def number_in(x: Value, producers: Mapping[Value, Node]) -> float:
    """That with which a float is filled, or else NaN."""
    node = producers.get(x)
    if node and (isinstance(node.op, Rearrange) or is_float_cast(node)):
        return number_in(node.operands[0], producers)
    return node.op.value.real if node and isinstance(node.op, Full) else math.nan


def scaled(node: Node, producers: Mapping[Value, Node]) -> tuple[Value, float] | None:
    """The operand of a multiplication or division by a positive constant, and the factor."""
    if node.op not in (Elementwise("mul"), Elementwise("div")):
        return None
    is_product = node.op == Elementwise("mul")
    for x, other in (node.operands, node.operands[::-1]) if is_product else (node.operands,):
        if 0 < (number := number_in(other, producers)) < math.inf:
            return x, number if is_product else 1 / number
    return None


def _unscaled(build: Builder, x: Value) -> tuple[Value, float]:
    """Queries that were scaled before the product would take a pass of their own."""
    node = build.producers.get(x)
    if node and (product := scaled(node, build.producers)):
        return product
    if node and (isinstance(node.op, Rearrange | Reshape) or is_float_cast(node)):
        inner, scale = _unscaled(build, node.operands[0])
        return build.emit(node.op, [inner], x.type, x.name), scale
    return x, 1


def is_float_cast(node: Node) -> bool:
    values = node.operands + node.results
    return node.op == Elementwise("cast") and all(x.dtype.is_floating_point for x in values)


def _behind(node: Node, labels: Labels) -> Labelled | None:
    """The operand of a cast between floats, or of a permutation."""
    if is_float_cast(node):
        return Labelled(node.operands[0], labels)
    if isinstance(node.op, Rearrange) and set(node.op.dims) == set(range(node.operands[0].ndim)):
        dims = node.op.dims
        return Labelled(node.operands[0], tuple(labels[dims.index(d)] for d in range(len(dims))))
    return None


def _product(node: Node, labels: Labels, key: int, scale: float) -> Logits | None:
    """Queries and keys must share every label but one each."""
    assert isinstance(node.op, Contract)
    renamed = dict(zip(node.op.result, labels, strict=True))
    sides = [
        Labelled(x, tuple(renamed.get(label, _WIDTH) for label in own))
        for x, own in zip(node.operands, (node.op.left, node.op.right), strict=True)
    ]
    queries, keys = sorted(sides, key=lambda side: key in side.labels)
    is_paired = set(keys.labels) - set(queries.labels) == {key}
    if is_paired and len(keys.labels) == len(queries.labels) and keys.labels.count(_WIDTH) == 1:
        return Logits(queries, keys, scale)
    return None


def emit_attention(
    build: Builder, values: Mapping[Value, Value], node: Node, logits: Logits, value: Labelled
) -> Attended | None:
    assert isinstance(node.op, Contract)

    def arranged(x: Labelled, *labels: int) -> Value:
        return build.rearrange(values[x.value], map(x.labels.index, (*batch, *labels)))

    (query,) = set(logits.query.labels) - set(logits.key.labels)
    (key,) = set(logits.key.labels) - set(logits.query.labels)
    (width,) = set(value.labels) - set(logits.key.labels)
    batch = [label for label in node.op.result if label not in (query, width)]
    if logits.biases:
        batch.sort(key=logits.biases[0].labels.index)
    dtype = torch.promote_types(logits.query.value.dtype, value.value.dtype)
    q, q_scale = _unscaled(build, arranged(logits.query, query, _WIDTH))
    k, k_scale = _unscaled(build, arranged(logits.key, key, _WIDTH))
    q, k, v = (build.cast(x, dtype) for x in (q, k, arranged(value, key, width)))

    shape = (*q.shape[:-1], k.shape[-2])
    terms = [_term(build, each, arranged(each, query, key)) for each in logits.biases]
    bias = _total(build, terms)
    parts = bias_terms(build, bias, range(-len(shape), 0), math.prod(shape)) if bias else []
    if not math.prod(shape):
        return None
    out = scaled_dot_product_attention(build, q, k, v, bias, logits.scale * q_scale * k_scale)
    undefining = [(part, labels) for part, labels in parts if _may_hide(build, part)]
    return Attended(out, (*batch, query, width), undefining)


def _term(build: Builder, bias: _Bias, x: Value) -> Value:
    def additive(part: Value) -> Value:
        if bias.hides_where is None:
            term = part if bias.factor == 1 else build.elementwise("mul", part, bias.factor)
            return build.cast(term, bias.dtype)
        sides = [build.full(number, bias.dtype) for number in (-math.inf, 0)]
        return build.elementwise("where", part, *(sides if bias.hides_where else sides[::-1]))

    return _before_broadcasts(build, x, additive)


def _before_broadcasts(build: Builder, x: Value, function: Callable[[Value], Value]) -> Value:
    node = build.producers.get(x)
    if not node or not isinstance(node.op, Rearrange):
        return function(x)
    inner = _before_broadcasts(build, node.operands[0], function)
    return build.rearrange(inner, node.op.dims, x.shape)


def _total(build: Builder, terms: list[Value]) -> Value | None:
    if len(terms) < 2:
        return terms[0] if terms else None
    first, rest = terms[0], _total(build, terms[1:])
    assert rest is not None
    dtype = torch.promote_types(first.dtype, rest.dtype)
    return build.elementwise("add", build.cast(first, dtype), build.cast(rest, dtype))


def _may_hide(build: Builder, bias: Value) -> bool:
    """Whether it is a caller's own mask, or is made with -inf."""
    node = build.producers.get(bias)
    if not node or isinstance(node.op, Full):
        return not node or node.op == Full(-math.inf)
    if node.op == Elementwise("where"):
        return any(_may_hide(build, x) for x in node.operands[1:])
    is_passed_on = len(node.operands) == 1 and not node.op.expensive
    return is_passed_on and _may_hide(build, node.operands[0])


def _undefined_where_hidden(build: Builder, out: Value, bias: Value, labels: Labels) -> Value:
    """A softmax over nothing but -inf is NaN, where the op gives zeros."""
    keys = [dim for dim, label in enumerate(labels) if label == -1]
    is_hidden = build.elementwise("eq", build.reduce("max", build.detach(bias), keys), -math.inf)
    kept = [label for label in labels if label != -1]
    dims = [kept.index(label) if label in kept else None for label in range(-out.ndim, 0)]
    return build.elementwise("where", build.rearrange(is_hidden, dims), math.nan, out)
