"""Runs attention in float16 where TF32 is allowed, which is three times as fast.

Both types have 11 bits, but float16 has little range. So this needs bounds on the queries, keys and
values, and has them where those are projections of normalized rows: the weights alone then say how
large they can be. Queries and keys are scaled to equal bounds, and values to fill the range.
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import (
    Contract,
    CustomGradient,
    Detach,
    Elementwise,
    Rearrange,
    Reduce,
    Reshape,
    Slice,
)
from fuser_dist.ir.ops.attention import Attention
from fuser_dist.transforms.attention import number_in, scaled
from fuser_dist.transforms.substitution import Counterparts

FEWEST_LOGITS = 1 << 26
"""Fewer would not pay for the kernels that find the bounds."""
_LARGEST_WEIGHT = 1 << 18
_LARGEST_HALF = 2.0**15
_LEAST_BOUND = 1e-30


def attend_in_float16(graph: Graph, trained: Collection[int]) -> Graph:
    """Not in training, since nothing bounds a gradient."""
    if trained or not any(map(_is_worthwhile, graph.nodes)):
        return graph
    build = Builder()
    values = Counterparts(graph, build)
    halves: dict[Value, tuple[Value, Value]] = {}
    """Results in float16, with their factors. They are widened after their views, by the reader."""
    for node in graph.nodes:
        build.source, operands = node.source, values.operands_of(node)
        if _is_worthwhile(node) and (attended := _attended(build, node, operands)):
            halves[node.result] = attended
        elif isinstance(node.op, Rearrange | Reshape) and node.operands[0] in halves:
            half, factor = halves[node.operands[0]]
            halves[node.result] = _viewed(build, node, half), factor
        else:
            values.repeat(node)
            continue
        half, factor = halves[node.result]
        values[node.result] = build.elementwise("mul", build.cast(half, torch.float32), factor)
    return values.finish()


def _is_worthwhile(node: Node) -> bool:
    if not isinstance(node.op, Attention) or node.result.dtype != torch.float32:
        return False
    query, key = node.operands[:2]
    return math.prod(query.shape[:-1]) * key.shape[-2] >= FEWEST_LOGITS


def _attended(build: Builder, node: Node, operands: list[Value]) -> tuple[Value, Value] | None:
    assert isinstance(node.op, Attention)
    bounds = [bound for x in operands[:3] if (bound := _bound(build, x))]
    if len(bounds) < 3:
        return None
    apply, scale = build.elementwise, node.op.scale
    of_query, of_key, of_value = (apply("add", bound, _LEAST_BOUND) for bound in bounds)
    of_query = apply("add", apply("mul", of_query, abs(scale)), _LEAST_BOUND)
    balance = apply("mul", apply("sqrt", of_key), apply("rsqrt", of_query))
    unit = apply("mul", of_value, 1 / _LARGEST_HALF)
    factors = apply("mul", balance, scale), apply("div", 1.0, balance), apply("div", 1.0, unit)
    heads = [_narrowed(build, x, factor) for x, factor in zip(operands, factors, strict=False)]
    type = TensorType(node.result.shape, torch.float16)
    return build.emit(
        replace(node.op, scale=1.0), heads + operands[3:], type, node.result.name
    ), unit


def _narrowed(build: Builder, x: Value, factor: Value) -> Value:
    """Before its views, so that the kernel that makes `x` does it."""
    node = build.producers[x]
    if isinstance(node.op, Rearrange | Reshape):
        return _viewed(build, node, _narrowed(build, node.operands[0], factor))
    return build.cast(build.elementwise("mul", x, factor), torch.float16)


def _viewed(build: Builder, view: Node, half: Value) -> Value:
    return build.emit(view.op, [half], TensorType(view.result.shape, half.dtype), view.result.name)


def _bound(build: Builder, x: Value) -> Value | None:
    """A number that no element exceeds in magnitude, found from weights alone."""
    node = build.producers.get(x)
    if math.isfinite(number := number_in(x, build.producers)):
        return build.full(abs(number), x.dtype)
    if node is None:
        is_weight = 0 < math.prod(x.shape) <= _LARGEST_WEIGHT and x.ndim <= 2
        return (
            build.reduce("max", build.elementwise("abs", x), range(x.ndim)) if is_weight else None
        )
    if isinstance(node.op, Rearrange | Reshape | Slice | CustomGradient | Detach):
        return _bound(build, node.operands[0])
    if share := _share_of_squares(build, node):
        return build.full(share**-0.5, x.dtype)
    if found := scaled(node, build.producers):
        inner = _bound(build, found[0])
        return inner and build.elementwise("mul", inner, found[1])
    if node.op not in (Elementwise("add"), Elementwise("mul")) and not isinstance(
        node.op, Contract
    ):
        return None
    left = _bound(build, node.operands[0]) if node.operands[0].dtype == x.dtype else None
    if not left or not (right := _bound(build, node.operands[1])):
        return None
    if isinstance(node.op, Contract):
        extents = zip(node.op.left, node.operands[0].shape, strict=True)
        terms = math.prod(n for label, n in extents if label not in node.op.result)
        return build.elementwise("mul", build.elementwise("mul", left, right), terms)
    return build.emit(node.op, [left, right], left.type)


def _share_of_squares(build: Builder, node: Node) -> float | None:
    """The `share`, if the node is `x * rsqrt(sum(x * x) * share + epsilon)` along rows."""
    if node.op != Elementwise("mul"):
        return None
    x, factor = node.operands
    numbers = []
    dims = list[int | None](range(x.ndim))
    """Of `factor`, for each of x's."""
    for op in (*map(Elementwise, ("rsqrt", "add", "mul")), Reduce("sum", (x.ndim - 1,))):
        maker = build.producers.get(factor)
        while maker and isinstance(maker.op, Rearrange):
            dims = [None if dim is None else maker.op.dims[dim] for dim in dims]
            maker = build.producers.get(maker.operands[0])
        if maker is None or maker.op != op:
            return None
        factor = maker.operands[0]
        numbers += [number_in(each, build.producers) for each in maker.operands[1:]]
    squares = build.producers.get(factor)
    is_own = squares and (squares.op, squares.operands) == (Elementwise("square"), (x,))
    is_aligned = all(dims[dim] == dim for dim in range(x.ndim - 1) if x.shape[dim] > 1)
    epsilon, share = numbers
    return share if is_own and is_aligned and epsilon > 0 and share > 0 else None
