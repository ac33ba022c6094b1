"""Puts products of float32 on the tensor cores, as `transforms.splitting` does, where that pays.

A row tile makes the parts of its rows in registers, and sums their products in one accumulator. Any
other large product has its parts stored, and is one product for cuBLAS.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import torch

from fuser_dist.ir.behind import unviewed
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise
from fuser_dist.ir.ops.contract import HAS_WIDE_RESULTS, MANY_ROWS, Sides
from fuser_dist.kernel.architectures import ARCHITECTURES
from fuser_dist.schedulers import choose
from fuser_dist.schedulers.scheduler import Segment, Target
from fuser_dist.sharding.sharding import Sharding
from fuser_dist.sharding.tiles import TileBuilder, loop_of, sharding_of
from fuser_dist.transforms import splitting

_LEAST_SIDE = 1024
"""Of the rows, the columns and the terms, for parts that are stored."""
_MOST_RUNS = 8
_MOST_STORED = 1 << 30
"""The bytes of the parts and the runs' sums."""


def has_quick_halves(target: Target) -> bool:
    """Whether six products of bf16 are quicker than one of float32."""
    architecture = ARCHITECTURES.get(target.capability)
    return architecture is not None and architecture.has_hbm


def splits_for_cublas(target: Target) -> bool:
    return has_quick_halves(target) and HAS_WIDE_RESULTS and not target.allows_tf32


def split_floats(graph: Graph, target: Target, is_lean: bool) -> Graph:
    """`is_lean` says that there is no memory to spare. Six products would then store too much."""
    if is_lean and not target.allows_tf32:
        return graph
    products = {node for node in graph.nodes if _is_of_floats(node)}
    in_tiles = {node for node in products if _suits_row_tiles(node, target)}
    may_store = splits_for_cublas(target)
    stored = {node for node in products - in_tiles if may_store and _is_large(node)}
    if not in_tiles and not stored:
        return graph
    splitter = _Splitter(graph, target)
    for node in graph.nodes:
        splitter.build.source = node.source
        if node in in_tiles:
            splitter.for_row_tile(node)
        elif node in stored:
            splitter.for_cublas(node)
        else:
            splitter.build.nodes.append(node)
    return splitter.build.finish(graph.inputs, graph.outputs)


class _Splitter:
    def __init__(self, graph: Graph, target: Target) -> None:
        self.build, self._graph = TileBuilder(graph.values), graph
        self._pairs = splitting.TF32_PAIRS if target.allows_tf32 else splitting.FLOAT32_PAIRS
        self._parts: dict[Value, Sequence[Value]] = {}

    def for_row_tile(self, node: Node) -> None:
        build, sharding = self.build, sharding_of(node.result)
        left, right = map(self._parts_of, node.operands)

        def add(*terms: Value) -> Value:
            return build.emit(Elementwise("add"), terms, node.result.name, torch.float32, sharding)

        *smaller, largest = (
            build.emit(node.op, [left[i], right[j]], node.result.name, torch.float32, sharding)
            for i, j in self._pairs
        )
        build.add(Elementwise("add"), [reduce(add, smaller), largest], node.results)

    def for_cublas(self, node: Node) -> None:
        assert isinstance(node.op, Contract)
        whole = Builder()
        operands = (whole.input(x.name, x.type) for x in node.operands)
        total = splitting.sum_of_runs(whole, splitting.in_runs(whole, node.op, *operands))
        (result,) = self.build.adopt(whole.finish([total]), node.operands, _replicated)
        self.build.add(Elementwise("copy"), [result], node.results)

    def _parts_of(self, x: Value) -> Sequence[Value]:
        """Those of a transposed weight are views of the weight's own."""
        if x in self._parts:
            return self._parts[x]
        sharding = sharding_of(x)
        if x is not unviewed(self._graph.producers, x):
            view = self._graph.producers[x]
            self._parts[x] = [
                self.build.emit(view.op, [part], x.name, part.dtype, sharding)
                for part in self._parts_of(view.operands[0])
            ]
        else:
            whole = Builder()
            parts = splitting.parts_of(whole, whole.input(x.name, x.type), self._pairs)
            self._parts[x] = self.build.adopt(
                whole.finish(parts),
                [x],
                lambda value: sharding if value.ndim else _replicated(value),
            )
        return self._parts[x]


def _replicated(value: Value) -> Sharding:
    return Sharding.replicated(value.shape)


def _is_of_floats(node: Node) -> bool:
    is_product = isinstance(node.op, Contract) and node.operands[0].dtype == torch.float32
    return is_product and not loop_of(node)


def _sides(node: Node) -> Sides:
    assert isinstance(node.op, Contract)
    return node.op.sides(*(x.shape for x in node.operands))


def _suits_row_tiles(node: Node, target: Target) -> bool:
    """Few rows would not pay for splitting the weight. A weight's gradient has them as terms."""
    rows, columns, terms = _sides(node)
    if max(rows, columns) < max(MANY_ROWS, terms):
        return False
    if not target.allows_tf32 and (terms > splitting.SHORTEST_RUN or not has_quick_halves(target)):
        return False
    build = Builder()
    halves = [build.cast(build.input(x.name, x.type), torch.bfloat16) for x in node.operands]
    product = build.finish([build.emit(node.op, halves, node.result.type)])
    return choose(Segment(product.cone(product.outputs, halves)), target).scheduler is not None


def _is_large(node: Node) -> bool:
    assert isinstance(node.op, Contract)
    sides, summed = _sides(node), set(node.op.left) - set(node.op.result)
    is_whole = not any(sharding_of(x).axes for x in node.operands)
    if not is_whole or len(summed) != 1 or min(sides) < _LEAST_SIDE:
        return False
    runs = splitting.runs_for(sides.terms)
    stored = 3 * sum(x.type.nbytes for x in node.operands) + runs * node.result.type.nbytes
    return runs <= _MOST_RUNS and stored <= _MOST_STORED
