"""Which values wait for which, while nodes are being grouped into kernels.

The results of a kernel, or of a loop, wait for all its inputs. Each value has a level, which is as
high as can be and never above that of a value that waits for it. So a search can stop at the level
of what it looks for, and its time does not grow with the number of layers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Sequence

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.sharding.tiles import loop_of, sharding_of


class Dependence:
    def __init__(self, graph: Graph) -> None:
        self._needs: dict[Value, Sequence[Value]] = dict.fromkeys(graph.inputs, ())
        self._levels = dict.fromkeys(graph.values, 0)
        for node in reversed(graph.nodes):
            self._needs.update(dict.fromkeys(node.results, node.operands))
            below = self._lowest(node.results) - 1
            for operand in node.operands:
                self._levels[operand] = min(self._levels[operand], below)
        for body in _loop_bodies(graph):
            inputs = [x for node in body for x in node.operands if not sharding_of(x).loop]
            outputs = [x for node in body for x in node.results if not sharding_of(x).loop]
            self._add_unit(inputs, outputs)

    def add_kernel(self, kernel: Graph) -> None:
        self._add_unit(kernel.inputs, kernel.outputs)

    def _add_unit(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> None:
        self._needs.update(dict.fromkeys(outputs, inputs))
        level, pending = self._lowest(outputs), list(inputs)
        while pending:
            if self._levels[value := pending.pop()] > level:
                self._levels[value] = level
                pending += self._needs[value]

    def waits(self, values: Iterable[Value], sources: Collection[Value]) -> bool:
        """Whether one of `values` is among `sources`, or needs one of them."""
        level, pending = self._lowest(sources), list(values)
        wanted, seen = set(sources), set[Value]()
        while pending:
            if (value := pending.pop()) in wanted:
                return True
            if self._levels[value] >= level and value not in seen:
                seen.add(value)
                pending += self._needs[value]
        return False

    def _lowest(self, values: Iterable[Value]) -> int:
        return min(map(self._levels.__getitem__, values), default=0)


def _loop_bodies(graph: Graph) -> Iterable[list[Node]]:
    bodies: dict[Hashable, list[Node]] = defaultdict(list)
    for node in graph.nodes:
        if loop := loop_of(node):
            bodies[loop.variable].append(node)
    return bodies.values()
