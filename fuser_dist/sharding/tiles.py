"""After planning, a graph is local: its values are one rank's tiles."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Graph, Node, Source, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops import Elementwise, Rearrange, Reshape, Retile, Slice
from fuser_dist.sharding.reshard import Kind, Reshard, route
from fuser_dist.sharding.sharding import Axis, Sharding


@dataclass(frozen=True, eq=False, repr=False)
class Tile(Value):
    """A rank's share of a tensor. Its type is that of the largest share."""

    sharding: Sharding


def sharding_of(value: Value) -> Sharding:
    assert isinstance(value, Tile), f"{value} is not of a planned graph"
    return value.sharding


def loop_of(node: Node) -> Axis | None:
    """The loop that a node runs in."""
    loops = (sharding_of(value).loop for value in node.operands + node.results)
    return next(filter(None, loops), None)


def is_view(node: Node | None) -> bool:
    """Whether a node's result can lie in its operand's memory."""
    op = node.op if node else None
    return isinstance(op, Rearrange | Reshape | Retile | Slice) or (
        isinstance(op, Reshard) and op.kind is Kind.SLICE
    )


def is_slight(tile: Value, inputs: Iterable[Value]) -> bool:
    """Whether a gathered value is so small beside the sharded inputs that it may be saved."""
    sharded = (x.type.nbytes for x in inputs if sharding_of(x).axes)
    return 2 * tile.type.nbytes <= max(sharded, default=0)


class TileBuilder:
    """Makes nodes on tiles, under names that `taken` values do not have."""

    def __init__(self, taken: Iterable[Value] = ()) -> None:
        self.nodes: list[Node] = []
        self.source: Source | None = None
        self._names = {value.name for value in taken}
        self._suffix = itertools.count(1)

    def tile(self, name: str, dtype: torch.dtype, sharding: Sharding) -> Tile:
        unique = name
        while unique in self._names:
            unique = f"{name}_{next(self._suffix)}"
        self._names.add(unique)
        return Tile(unique, TensorType(sharding.largest_tile, dtype), sharding)

    def add(self, op: Op, operands: Sequence[Value], results: Sequence[Value]) -> Node:
        self.nodes.append(Node(op, tuple(operands), tuple(results), self.source))
        return self.nodes[-1]

    def emit(
        self, op: Op, operands: Sequence[Value], name: str, dtype: torch.dtype, sharding: Sharding
    ) -> Value:
        return self.add(op, operands, [self.tile(name, dtype, sharding)]).result

    def repeat(self, node: Node, renamed: Mapping[Value, Value]) -> None:
        """Adds a node, on the values that have taken the place of its operands."""
        operands = tuple(renamed.get(x, x) for x in node.operands)
        self.nodes.append(node if operands == node.operands else replace(node, operands=operands))

    def adopt(
        self, graph: Graph, inputs: Sequence[Value], sharding: Callable[[Value], Sharding]
    ) -> list[Value]:
        """Adds the nodes of a graph of plain values, on these inputs, and gives its outputs."""
        tiles = dict(zip(graph.inputs, inputs, strict=True))
        for node in graph.nodes:
            tiles.update((x, self.tile(x.name, x.dtype, sharding(x))) for x in node.results)
            self.add(node.op, [tiles[x] for x in node.operands], [tiles[x] for x in node.results])
        return [tiles[x] for x in graph.outputs]

    def cast(self, value: Value, dtype: torch.dtype) -> Value:
        if value.dtype == dtype:
            return value
        return self.emit(Elementwise("cast"), [value], value.name, dtype, sharding_of(value))

    def reshard(self, value: Value, target: Sharding) -> Value:
        name, dtype = value.name, value.dtype
        for step in route(sharding_of(value), target):
            wide = widened(dtype) if step.kind is Kind.ACCUMULATE else dtype
            suffix = step.kind.name.lower()
            value = self.cast(
                self.emit(step, [value], f"{name}_{suffix}", wide, step.target), dtype
            )
        return value

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(tuple(inputs), tuple(self.nodes), tuple(outputs)).pruned()
