"""Rewrites of the products with weights that pay where the weights' share of the work is hoisted.

Products of one operand with several weights are joined, since a wide product fills the GPU better.
A factor for each term, such as a norm's weight, moves into the weights first, so more can join.

A product of float32 is then split into parts of bf16, as `splitting` does it.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange
from fuser_dist.transforms.attention import is_float_cast
from fuser_dist.transforms.hoisting import steady_values
from fuser_dist.transforms.splitting import in_runs, sum_of_runs
from fuser_dist.transforms.substitution import Counterparts

_LEAST_TERMS, _LEAST_ROWS, _LEAST_COLUMNS = 128, 128, 384
"""Below these a split costs more than it saves."""
_MOST_COLUMNS = 9216
"""Of products that are joined. All their results exist at once."""


@dataclass(frozen=True)
class _Product:
    """`(x * factors) @ weight.T`, with the terms last in `x`."""

    node: Node
    x: Value
    factors: Value | None
    weight: Value
    is_weight_transposed: bool

    @property
    def columns(self) -> int:
        return self.node.result.shape[-1]


def rewrite_steady_products(graph: Graph, places: Collection[int], splits: bool) -> Graph:
    """`places` are those of the steady inputs. It `splits` only where that is quicker."""
    steady = steady_values(graph, places)
    groups = _groups([found for node in graph.nodes if (found := _product(graph, node, steady))])
    build = Builder()
    values = Counterparts(graph, build)
    # A group's later weights are needed where its first product stands.
    for node in sorted(graph.nodes, key=lambda node: node.results[0] not in steady):
        if node.results[0] in values:
            continue
        if group := groups.get(node):
            build.source = node.source
            results = _joined(build, values, group, splits)
            values.update(zip((each.node.result for each in group), results, strict=True))
        else:
            values.repeat(node)
    return values.finish()


def _product(graph: Graph, node: Node, steady: Collection[Value]) -> _Product | None:
    if not isinstance(op := node.op, Contract) or len(op.right) != 2 or not op.left:
        return None
    x, weight = node.operands
    is_linear = op.left[:-1] == op.result[:-1] and {*op.right} == {op.left[-1], *op.result[-1:]}
    if not is_linear or x in steady or weight not in steady or not x.dtype.is_floating_point:
        return None
    if x.dtype != torch.float32 and Contract.has_small_weight(node):
        return None  # A row tile takes it, with its neighbours.
    return _Product(node, *_without_factors(graph, x, steady), weight, op.right[0] == op.left[-1])


def _without_factors(
    graph: Graph, x: Value, steady: Collection[Value]
) -> tuple[Value, Value | None]:
    """If `x` is a product with a steady vector that only linear layers read, those two."""
    node = graph.producers.get(x)
    if node and is_float_cast(node):
        node = graph.producers.get(node.operands[0])
    is_private = all(isinstance(user.op, Contract) for user in graph.users[x])
    if node and node.op == Elementwise("mul") and is_private:
        spread = graph.producers.get(node.operands[1])
        along_terms = Rearrange((*[None] * (x.ndim - 1), 0))
        if spread and spread.op == along_terms and spread.operands[0] in steady:
            return node.operands[0], spread.operands[0]
    return x, None


def _groups(products: Sequence[_Product]) -> dict[Node, list[_Product]]:
    """By their first product."""
    alike: dict[Hashable, list[list[_Product]]] = defaultdict(list)
    for product in products:
        groups = alike[product.x, product.weight.dtype, product.node.result.dtype]
        if not groups or sum(each.columns for each in [*groups[-1], product]) > _MOST_COLUMNS:
            groups.append([])
        groups[-1].append(product)
    return {group[0].node: group for groups in alike.values() for group in groups}


def _joined(
    build: Builder, values: dict[Value, Value], group: Sequence[_Product], splits: bool
) -> Sequence[Value]:
    weights = build.concat([_weight_of(build, values, each) for each in group], 0)
    x, dtype = build.cast(values[group[0].x], weights.dtype), group[0].node.result.dtype
    *rows, terms = x.shape
    is_large = terms >= _LEAST_TERMS and weights.shape[0] >= _LEAST_COLUMNS
    outer, summed, column = tuple(range(len(rows))), len(rows), len(rows) + 1
    linear = Contract((*outer, summed), (column, summed), (*outer, column))
    if splits and x.dtype == torch.float32 and is_large and math.prod(rows) >= _LEAST_ROWS:
        runs = in_runs(build, linear, x, weights)
        return [sum_of_runs(build, part) for part in _columns(build, runs, group)]
    joined = build.contract(x, linear.left, weights, linear.right, linear.result, dtype)
    return _columns(build, joined, group)


def _columns(build: Builder, joined: Value, group: Sequence[_Product]) -> list[Value]:
    ends = itertools.accumulate((each.columns for each in group), initial=0)
    return [build.slice(joined, joined.ndim - 1, *span) for span in itertools.pairwise(ends)]


def _weight_of(build: Builder, values: dict[Value, Value], product: _Product) -> Value:
    """[columns, terms], with its factors."""
    weight = values[product.weight]
    order = (1, 0) if product.is_weight_transposed else (0, 1)
    if product.factors is None:
        return build.rearrange(weight, order)
    factors, node = values[product.factors], build.producers.get(weight)
    wide = build.cast(node.operands[0] if node and is_float_cast(node) else weight, factors.dtype)
    return build.cast(build.elementwise("mul", build.rearrange(wide, order), factors), weight.dtype)
