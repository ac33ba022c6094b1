"""Makes nodes of the copies that lowering would add, so that they can share a kernel.

A value that is returned twice, as the gradient of both terms of a sum, is then stored twice by the
kernel that computes it. A constant part of a concatenation is filled without storing the constant.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.ir.behind import unviewed
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Concat, Elementwise, Full
from fuser_dist.sharding.tiles import TileBuilder, sharding_of


def with_copies(graph: Graph, returned: int) -> Graph:
    """The first `returned` outputs each need memory of their own."""
    build = TileBuilder(graph.values)

    def copy(x: Value) -> Value:
        return build.emit(Elementwise("copy"), [x], x.name, x.dtype, sharding_of(x))

    def storable(part: Value, earlier: Sequence[Value]) -> Value:
        """A part of a concatenation, or its copy, which a kernel can store in its place."""
        maker = graph.producers.get(unviewed(graph.producers, part))
        op = maker.op if maker else None
        needs_copy = isinstance(op, Full) or (isinstance(op, Elementwise) and part in earlier)
        return copy(part) if needs_copy else part

    for node in graph.nodes:
        build.source, given = node.source, node.operands
        parts = given
        if isinstance(node.op, Concat):
            parts = tuple(storable(x, given[:place]) for place, x in enumerate(given))
        if parts != given:
            build.add(node.op, parts, node.results)
        else:
            build.nodes.append(node)
    outputs = list(graph.outputs)
    for index, value in enumerate(graph.outputs[:returned]):
        if value in graph.outputs[:index] and value in graph.producers:
            build.source = graph.producers[value].source
            outputs[index] = copy(value)
    return Graph(graph.inputs, tuple(build.nodes), tuple(outputs))
