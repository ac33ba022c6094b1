"""Makes nodes of the copies that lowering would add, so that they can share a kernel.

A value that is returned twice, as the gradient of both terms of a sum, is then stored twice by the
kernel that computes it. A constant part of a concatenation is filled without storing the constant.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Concat, Elementwise, Full
from fuser_dist.segment.inlining import unviewed
from fuser_dist.sharding.tiles import TileBuilder, sharding_of


def with_copies(graph: Graph, returned: int) -> Graph:
    """The first `returned` outputs each need memory of their own."""
    build = TileBuilder(graph.values)

    def copy(x: Value) -> Value:
        return build.emit(Elementwise("copy"), [x], x.name, x.dtype, sharding_of(x))

    def needs_copy(place: int, parts: Sequence[Value]) -> bool:
        """A kernel can then store each part of a concatenation in its place."""
        maker = graph.producers.get(unviewed(graph, parts[place]))
        is_repeated = parts[place] in parts[:place] and maker and isinstance(maker.op, Elementwise)
        return bool(is_repeated or (maker and isinstance(maker.op, Full)))

    for node in graph.nodes:
        build.source, given = node.source, node.operands
        if isinstance(node.op, Concat) and any(needs_copy(i, given) for i in range(len(given))):
            parts = [copy(x) if needs_copy(i, given) else x for i, x in enumerate(given)]
            build.add(node.op, parts, node.results)
        else:
            build.nodes.append(node)
    outputs = list(graph.outputs)
    for index, value in enumerate(graph.outputs[:returned]):
        if value in graph.outputs[:index] and value in graph.producers:
            build.source = graph.producers[value].source
            outputs[index] = copy(value)
    return Graph(graph.inputs, tuple(build.nodes), tuple(outputs))
