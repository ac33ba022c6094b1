"""Ends an annotated loop where a node needs what only its last iteration completes.

All the annotations with one number of chunks name one loop. In `y = x * 2; y / y.sum()` with `x`
streamed, the quotient cannot run beside the sum:

    for stream in range(4):            for stream in range(4):
      y = x[stream] * 2                  y[stream] = x[stream] * 2
      total += sum(y)          ->        total += sum(y[stream])
      out[stream] = y / total          for stream_1 in range(4):
                                         out[stream_1] = y[stream_1] / total
"""

from __future__ import annotations

from dataclasses import replace

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.sharding import Axis, Piece, Sharding
from fuser_dist.sharding.tiles import TileBuilder, loop_of, sharding_of
from host_ir.integers import Variable


def separate_loops(graph: Graph) -> Graph:
    """A node's round is the most loops that end on a path to it. Each round has its own loops."""
    if not any(map(loop_of, graph.nodes)):
        return graph
    build = TileBuilder(graph.values)
    rounds = dict.fromkeys(graph.inputs, 0)
    chunks = {(value, 0): value for value in graph.values}

    def emit(node: Node, number: int) -> None:
        operands = [chunk(x, number) if sharding_of(x).loop else x for x in node.operands]
        results = [
            build.tile(x.name, x.dtype, _in_round(sharding_of(x), number))
            if sharding_of(x).loop
            else x
            for x in node.results
        ]
        chunks.update({(old, number): new for old, new in zip(node.results, results, strict=True)})
        if isinstance(node.op, Reshard):
            build.add(Reshard(sharding_of(operands[0]), sharding_of(results[0])), operands, results)
        else:
            build.add(node.op, operands, results)

    def chunk(value: Value, number: int) -> Value:
        if (value, number) not in chunks:
            maker, sharding = graph.producers[value], sharding_of(value)
            if isinstance(maker.op, Reshard) and maker.op.kind is Kind.SLICE:
                emit(maker, number)
            else:
                whole = build.reshard(chunks[value, rounds[value]], sharding.outside_loops())
                chunks[value, number] = build.reshard(whole, _in_round(sharding, number))
        return chunks[value, number]

    for node in graph.nodes:
        build.source, loop = node.source, loop_of(node)
        number = max((rounds[x] for x in node.operands), default=0)
        for value in node.results:
            rounds[value] = number + bool(loop and not sharding_of(value).loop)
        if loop and number:
            emit(node, number)
        else:
            build.nodes.append(node)
    return build.finish(graph.inputs, graph.outputs)


def _in_round(sharding: Sharding, number: int) -> Sharding:
    def renamed(axis: Axis) -> Axis:
        if not axis.is_loop:
            return axis
        return replace(axis, variable=Variable(f"{axis.variable.name}_{number}", axis.size))

    dimensions = tuple(
        tuple(Piece(piece.extent, tuple(map(renamed, piece.axes))) for piece in tiling)
        for tiling in sharding.dimensions
    )
    return Sharding(dimensions, tuple(map(renamed, sharding.partial)), sharding.operator)
