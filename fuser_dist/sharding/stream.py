"""Carries out the plans that run a contraction in a loop.

A loop is one more axis of the shardings. Each operand is resharded straight from its source to the
chunk that an iteration needs, and each chunk of the result straight to where it is wanted.
"""

from __future__ import annotations

from collections.abc import Mapping

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.sharding.contraction import Plan
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.tiles import TileBuilder, sharding_of


def stream_contractions(graph: Graph, plans: Mapping[Node, Plan]) -> Graph:
    build, outputs = TileBuilder(graph.values), set(graph.outputs)
    renamed: dict[Value, Value] = {}
    loops = 0

    def is_private(value: Value) -> bool:
        return len(graph.users[value]) == 1 and value not in outputs

    def source(value: Value, user: Node) -> Value:
        """What `value` was resharded from, unless it has to exist before this loop."""
        maker = graph.producers.get(value)
        if not maker or not isinstance(maker.op, Reshard) or graph.users[value][0] is not user:
            return value
        (earlier,) = maker.operands
        if sharding_of(earlier).partial or sharding_of(earlier).loop or value in renamed:
            return value
        return source(earlier, maker) if is_private(earlier) else earlier

    def destination(value: Value) -> Value:
        if is_private(value) and isinstance((user := graph.users[value][0]).op, Reshard):
            return value if sharding_of(user.result).loop else destination(user.result)
        return value

    for node in graph.nodes:
        if node not in plans or plans[node].choice.stream is None:
            if node.results[0] not in renamed:
                build.repeat(node, renamed)
            continue
        build.source, loops = node.source, loops + 1
        looped = plans[node].choice.looped("step" if loops == 1 else f"step{loops}")
        operands, kept = [], {}
        for index, value in enumerate(node.operands):
            start = source(value, node) if looped.operand(index).loop else value
            operands.append(build.reshard(renamed.get(start, start), looped.operand(index)))
            if start is not value and not is_private(value):
                kept[value] = build.reshard(operands[-1], sharding_of(value))
        dtype = looped.result_dtype()
        chunk = build.emit(node.op, operands, node.result.name, dtype, looped.result())
        end = destination(node.result)
        renamed |= {**kept, end: build.cast(build.reshard(chunk, sharding_of(end)), end.dtype)}
    return build.finish(graph.inputs, [renamed.get(x, x) for x in graph.outputs])
