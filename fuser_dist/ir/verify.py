"""Checks that a graph keeps the IR's rules."""

from __future__ import annotations

from fuser_dist.errors import InvalidGraph, require
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.printer import format_node


def verify(graph: Graph) -> None:
    """Raises `InvalidGraph`, with the node at fault and the rule that it breaks."""
    defined: dict[str, Value] = {}

    def define(value: Value) -> None:
        name = value.name
        require(name.isascii() and name.isidentifier(), f"{name!r} is an ASCII identifier")
        require(name not in defined, f"{value} is defined once")
        defined[name] = value

    def use(value: Value) -> None:
        require(defined.get(value.name) is value, f"{value} is defined before it is used")

    for value in graph.inputs:
        define(value)
    for node in graph.nodes:
        try:
            for value in node.operands:
                use(value)
            for value in node.results:
                define(value)
            node.op.check(node)
        except InvalidGraph as error:
            types = ", ".join(str(x.type) for x in node.operands)
            message = f"{format_node(node)} on ({types}) breaks the rule that {error}"
            raise InvalidGraph(f"{message}, at {node.source}" if node.source else message) from None
    for value in graph.outputs:
        use(value)
