"""Sums the gradients of replicated parameters in buckets, which leave while backward runs.

NCCL would round a half-precision sum at every rank that it passes. So such a bucket is dealt out,
each rank adds the shares of its part in float32, and the parts are gathered: the same bytes.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Reduce, Reshape, Slice
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.sharding import Piece, Sharding, size_of
from fuser_dist.sharding.tiles import TileBuilder, sharding_of

BUCKET_BYTES = 25 << 20
"""As in torch's DDP. A larger gradient has a bucket to itself."""

Bucket = Sequence[Node]


def bucket_gradients(backward: Graph) -> Graph:
    """Merges the AllReduces on which nothing sharded waits. What waits on them goes to the end."""
    buckets = _buckets(backward)
    sums = {node for bucket in buckets.values() for node in bucket}
    late = {node.result for node in sums}
    build, waiting = TileBuilder(backward.values), []
    sent: list[tuple[Bucket, Value]] = []
    for node in backward.nodes:
        if not late.isdisjoint(node.operands):
            late.update(node.results)
            waiting.append(node)
        elif node not in sums:
            build.nodes.append(node)
        elif node in buckets:
            # The bucket before this one has had time to arrive.
            sent[-1:] = [(bucket, _summed(build, value)) for bucket, value in sent[-1:]]
            sent.append((buckets[node], _sent(build, buckets[node])))
    for bucket, value in sent:
        _unpack(build, bucket, _summed(build, value))
    build.nodes += waiting
    return build.finish(backward.inputs, backward.outputs)


def _buckets(backward: Graph) -> Mapping[Node, Bucket]:
    """By their last sums."""
    # Reversed, so that a node is seen after all its users. A node can wait if they all can.
    patient: set[Node] = set()
    alike: dict[object, list[Node]] = defaultdict(list)
    for node in reversed(backward.nodes):
        users = [user for value in node.results for user in backward.users[value]]
        if not patient.issuperset(users) or any(sharding_of(x).axes for x in node.results):
            continue
        if not isinstance(node.op, Reshard):
            patient.add(node)
        elif node.op.kind is Kind.ALL_REDUCE and node.op.source.operator == "sum":
            alike[node.op.group, node.result.dtype].insert(0, node)
    buckets: list[list[Node]] = []
    for sums in alike.values():
        size = math.inf
        for node in sums:
            if (size := size + node.result.type.nbytes) > BUCKET_BYTES:
                buckets.append([])
                size = node.result.type.nbytes
            buckets[-1].append(node)
    return {bucket[-1]: bucket for bucket in buckets}


def _sent(build: TileBuilder, sums: Bucket) -> Value:
    """The sum, or else every rank's share of this rank's part of it."""
    dtype, axes = sums[0].result.dtype, sharding_of(sums[0].operands[0]).partial
    parts = [
        build.emit(Reshape(), [x], x.name, dtype, _flat(math.prod(x.shape)).with_partial(axes))
        for node in sums
        for x in node.operands
    ]
    size, bucket = sum(x.shape[0] for x in parts), parts[0]
    if len(parts) > 1:
        bucket = build.emit(Concat(0), parts, "gradients", dtype, _flat(size).with_partial(axes))
    if dtype not in HALVES:
        return build.reshard(bucket, _flat(size))
    ranks = size_of(axes)
    by_rank = Sharding(((Piece(ranks, axes),), (Piece(size),)))
    by_part = Sharding(((Piece(ranks),), (Piece(size, axes),)))
    return build.reshard(build.emit(Reshape(), [bucket], bucket.name, dtype, by_rank), by_part)


def _summed(build: TileBuilder, sent: Value) -> Value:
    if sent.ndim == 1:
        return sent
    part = Sharding(sharding_of(sent).dimensions[1:])
    total = build.emit(Reduce("sum", (0,)), [sent], "summed", sent.dtype, part)
    return build.reshard(total, _flat(part.shape[0]))


def _unpack(build: TileBuilder, sums: Bucket, total: Value) -> None:
    start = 0
    for result in (node.result for node in sums):
        part, size = total, math.prod(result.shape)
        if len(sums) > 1:
            op = Slice(0, start, start + size)
            part = build.emit(op, [total], result.name, total.dtype, _flat(size))
        build.add(Reshape(), [part], [result])
        start += size


def _flat(size: int) -> Sharding:
    return Sharding.replicated((size,))
