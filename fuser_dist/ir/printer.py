"""Graphs as text."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from fuser_dist.ir.graph import Graph, Node, Value


def format_node(node: Node) -> str:
    operands = ", ".join(map(repr, node.operands))
    return f"{_declared(node.results)} = {node.op}({operands})"


def format_graph(graph: Graph, annotate: Callable[[Value], str] | None = None) -> str:
    """One line a node, under the user's line that it came from, followed by its annotation."""

    def annotated(text: str, values: Iterable[Value]) -> str:
        notes = "; ".join(filter(None, map(annotate, values))) if annotate else ""
        return f"{text:<72}  {notes}" if notes else text

    lines = [annotated(f"input {_declared([x])}", [x]) for x in graph.inputs]
    source = None
    for node in graph.nodes:
        if node.source not in (source, None):
            source = node.source
            lines.append(f"# {source}")
        lines.append(annotated(format_node(node), node.results))
    lines.append(f"return {', '.join(map(repr, graph.outputs))}")
    return "\n".join(lines)


def _declared(values: Iterable[Value]) -> str:
    return ", ".join(f"{x!r}: {x.type}" for x in values)
