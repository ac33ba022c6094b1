"""Sums the gradients of replicated parameters in one AllReduce, in fp32."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence

from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Elementwise, Reshape, Slice
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.sharding import Sharding
from fuser_dist.sharding.tiles import TileBuilder, sharding_of


def bucket_gradients(backward: Graph) -> Graph:
    """Moves to the end, and merges, the AllReduces on which nothing sharded waits."""
    # Reversed, so that a node is seen after all its users. A node can wait if they all can.
    patient: set[Node] = set()
    buckets: dict[object, list[Node]] = defaultdict(list)
    for node in reversed(backward.nodes):
        users = [user for value in node.results for user in backward.users[value]]
        if not patient.issuperset(users) or any(sharding_of(x).axes for x in node.results):
            continue
        if not isinstance(node.op, Reshard):
            patient.add(node)
        elif node.op.kind is Kind.ALL_REDUCE and node.op.source.operator == "sum":
            buckets[node.op.group, widened(node.result.dtype)].insert(0, node)

    sums = {node for bucket in buckets.values() for node in bucket}
    late = {node.result for node in sums}
    build, waiting = TileBuilder(backward.values), []
    for node in backward.nodes:
        if not late.isdisjoint(node.operands):
            late.update(node.results)
            waiting.append(node)
        elif node not in sums:
            build.nodes.append(node)
    for bucket in buckets.values():
        _sum_together(build, bucket)
    build.nodes += waiting
    return build.finish(backward.inputs, backward.outputs)


def _sum_together(build: TileBuilder, sums: Sequence[Node]) -> None:
    dtype, axes = widened(sums[0].result.dtype), sharding_of(sums[0].operands[0]).partial

    def flat(size: int, partial: bool = False) -> Sharding:
        return Sharding.replicated((size,)).with_partial(axes if partial else ())

    sizes = [math.prod(node.result.shape) for node in sums]
    parts: list[Value] = []
    for node, size in zip(sums, sizes, strict=True):
        wide = build.cast(node.operands[0], dtype)
        parts.append(build.emit(Reshape(), [wide], wide.name, dtype, flat(size, True)))
    bucket = build.emit(Concat(0), parts, "gradients", dtype, flat(sum(sizes), True))
    bucket = build.reshard(bucket, flat(sum(sizes)))
    start = 0
    for node, size in zip(sums, sizes, strict=True):
        result = node.result
        part = build.emit(Slice(0, start, start + size), [bucket], result.name, dtype, flat(size))
        if result.dtype == dtype:
            build.add(Reshape(), [part], [result])
        else:
            wide = build.emit(Reshape(), [part], result.name, dtype, sharding_of(result))
            build.add(Elementwise("cast"), [wide], [result])
        start += size
