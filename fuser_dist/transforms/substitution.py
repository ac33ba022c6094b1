"""Rebuilds a graph with other nodes in the place of some."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, Value


def substituted(
    graph: Graph,
    is_chosen: Callable[[Node], bool],
    emit: Callable[[Builder, Node, Sequence[Value]], Sequence[Value]],
) -> Graph:
    """`emit` gives a chosen node's results from its new operands. With none, nothing changes."""
    if not any(map(is_chosen, graph.nodes)):
        return graph
    build = Builder()
    values = {x: build.input(x.name, x.type) for x in graph.inputs}
    for node in graph.nodes:
        build.source, operands = node.source, [values[x] for x in node.operands]
        results = emit(build, node, operands) if is_chosen(node) else build.repeat(node, operands)
        values.update(zip(node.results, results, strict=True))
    return build.finish(values[x] for x in graph.outputs)
