"""The fusion IR: an ordered, immutable SSA program over tensors."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePath
from typing import TYPE_CHECKING

import torch

from fuser_dist.ir.dtypes import format_dtype, widened

if TYPE_CHECKING:
    from fuser_dist.ir.op import Op, Origin

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorType:
    shape: Shape
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{format_dtype(self.dtype)}[{','.join(map(str, self.shape))}]"


@dataclass(frozen=True)
class Source:
    """The user's line that a node came from."""

    path: str
    line: int
    text: str

    def __str__(self) -> str:
        return f"{PurePath(self.path).name}:{self.line}: {self.text}"


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor, known by identity. Its name is an ASCII identifier, unique in its graph."""

    name: str
    type: TensorType

    @property
    def shape(self) -> Shape:
        return self.type.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.type.dtype

    @property
    def ndim(self) -> int:
        return len(self.type.shape)

    def __repr__(self) -> str:
        return f"%{self.name}"


@dataclass(frozen=True, eq=False)
class Node:
    """One use of an op. Graphs share nodes: a recomputed node stands in two of them."""

    op: Op
    operands: tuple[Value, ...]
    results: tuple[Value, ...]
    source: Source | None = None

    @property
    def result(self) -> Value:
        (result,) = self.results
        return result


@dataclass(frozen=True, eq=False)
class Graph:
    inputs: tuple[Value, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[Value, ...]

    @cached_property
    def values(self) -> tuple[Value, ...]:
        return self.inputs + tuple(value for node in self.nodes for value in node.results)

    @cached_property
    def producers(self) -> Mapping[Value, Node]:
        return {value: node for node in self.nodes for value in node.results}

    @cached_property
    def users(self) -> Mapping[Value, Sequence[Node]]:
        users: dict[Value, list[Node]] = {value: [] for value in self.values}
        for node in self.nodes:
            for operand in dict.fromkeys(node.operands):
                users[operand].append(node)
        return users

    @cached_property
    def positions(self) -> Mapping[Node, int]:
        return {node: position for position, node in enumerate(self.nodes)}

    @cached_property
    def assertions(self) -> tuple[Value, ...]:
        """The results that must be computed, beside the outputs."""
        return tuple(node.result for node in self.nodes if node.op.is_assertion)

    @cached_property
    def form(self) -> Hashable:
        """Equal for graphs that do the same work from the same lines, whatever their names."""
        numbers = {value: number for number, value in enumerate(self.values)}
        nodes = tuple((n.op, n.source, *map(numbers.__getitem__, n.operands)) for n in self.nodes)
        types = tuple(value.type for value in self.values)
        return nodes, types, tuple(map(numbers.__getitem__, self.outputs))

    def cone(self, outputs: Iterable[Value], given: Iterable[Value] = ()) -> Graph:
        """The subgraph that computes `outputs` from what it needs of `given` and the inputs."""
        outputs = tuple(outputs)
        stop = given if isinstance(given, set | frozenset | dict) else set(given)
        inputs: dict[Value, None] = {}
        nodes: set[Node] = set()
        pending = list(reversed(outputs))
        while pending:
            value = pending.pop()
            if value in stop or value not in self.producers:
                inputs[value] = None
            elif (node := self.producers[value]) not in nodes:
                nodes.add(node)
                pending.extend(reversed(node.operands))
        return Graph(tuple(inputs), tuple(sorted(nodes, key=self.positions.__getitem__)), outputs)

    def on_tiles(
        self,
        shapes: Mapping[Value, Shape],
        origins: Mapping[Value, Origin],
        widen: Collection[Value] = (),
    ) -> Graph:
        """The same work on tiles of these shapes. Only ops that see positions need `origins`."""
        dtypes = {x: widened(x.dtype) if x in widen else x.dtype for x in self.values}
        tiles = {x: Value(x.name, TensorType(shapes[x], dtypes[x])) for x in self.values}

        def tiled(values: Sequence[Value]) -> tuple[Value, ...]:
            return tuple(tiles[x] for x in values)

        def moved(node: Node) -> Node:
            op, sides = node.op, (node.operands, node.results)
            if op.sees_positions:
                op = op.on_tile(*([origins[x] for x in side] for side in sides))
            return replace(node, op=op, operands=tiled(node.operands), results=tiled(node.results))

        return Graph(tiled(self.inputs), tuple(map(moved, self.nodes)), tiled(self.outputs))

    def with_replaced(self, replacements: Mapping[Node, Node]) -> Graph:
        """Each new node takes the place of an old one, and what only that one read is dropped."""
        if not replacements:
            return self
        nodes = tuple(replacements.get(node, node) for node in self.nodes)
        return Graph(self.inputs, nodes, self.outputs).pruned()

    def pruned(self) -> Graph:
        """This graph without the nodes that no output or assertion needs."""
        return Graph(self.inputs, self.cone(self.outputs + self.assertions).nodes, self.outputs)
