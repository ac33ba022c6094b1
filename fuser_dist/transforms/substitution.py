"""Rebuilds a graph with other nodes in the place of some."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value


class Counterparts(dict[Value, Value]):
    """For each value of a graph, the one that stands for it in the graph that a pass builds.

    It starts with the inputs. The pass then either repeats each node or replaces its results.
    """

    def __init__(self, graph: Graph, build: Builder) -> None:
        super().__init__((x, build.input(x.name, x.type)) for x in graph.inputs)
        self._graph, self._build = graph, build

    def operands_of(self, node: Node) -> list[Value]:
        return [self[x] for x in node.operands]

    def repeat(self, node: Node) -> None:
        self.replace(node, self._build.repeat(node, self.operands_of(node)))

    def replace(self, node: Node, results: Iterable[Value]) -> None:
        self.update(zip(node.results, results, strict=True))

    def finish(self) -> Graph:
        return self._build.finish(self[x] for x in self._graph.outputs)


def substituted(
    graph: Graph,
    is_chosen: Callable[[Node], bool],
    emit: Callable[[Builder, Node, Sequence[Value]], Sequence[Value]],
) -> Graph:
    """`emit` gives a chosen node's results from its new operands. With none, nothing changes."""
    if not any(map(is_chosen, graph.nodes)):
        return graph
    build = Builder()
    values = Counterparts(graph, build)
    for node in graph.nodes:
        build.source = node.source
        if is_chosen(node):
            values.replace(node, emit(build, node, values.operands_of(node)))
        else:
            values.repeat(node)
    return values.finish()
