"""Runs neighbouring kernels on chunks of their rows, so that what lies between them stays small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fuser_dist.ir.dtypes import partial_dtype
from fuser_dist.ir.follow import Thread, follow
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise
from fuser_dist.schedulers import choose
from fuser_dist.schedulers.scheduler import Segment, Target
from fuser_dist.segment.fused import Fused
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.sharding import Axis, Sharding, is_one_range, subdivide
from fuser_dist.sharding.tiles import TileBuilder, loop_of, sharding_of
from host_ir.integers import Variable

_MOST_CHUNKS = 64


@dataclass(frozen=True)
class _Region:
    steps: Sequence[Node]
    thread: Thread
    hidden: int
    """The bytes of the values that only these steps see."""


def stream_rows(graph: Graph, scratch: int | None, target: Target) -> Graph:
    """Where the values within a run of steps take more than `scratch` bytes, the run is a loop."""
    if scratch is None:
        return graph
    inner_values = (x for node in graph.nodes for inner in _inner(node) for x in inner.results)
    build = TileBuilder([*graph.inputs, *inner_values])
    pending, loops = list(graph.nodes), 0
    while pending:
        region = max(_regions(graph, pending), key=lambda each: each.hidden, default=None)
        if region is None or region.hidden <= scratch:
            build.nodes.append(pending.pop(0))
            continue
        # Steps in between that have nothing to do with the loop go before it.
        end = pending.index(region.steps[-1]) + 1
        build.nodes += [node for node in pending[:end] if node not in region.steps]
        pending, loops = pending[end:], loops + 1
        extent = min(x.shape[dim] for x, dim in region.thread.dims.items())
        chunks = min(-(-region.hidden // max(scratch, 1)), extent, _MOST_CHUNKS)
        _emit_loop(build, graph, region, Axis(Variable(f"chunk{loops}", chunks)), target)
    return build.finish(graph.inputs, graph.outputs)


def _regions(graph: Graph, pending: Sequence[Node]) -> Iterator[_Region]:
    """The longest run from the first pending step, along each dimension of its largest result."""
    first = pending[0]
    if not isinstance(first.op, Fused) or loop_of(first):
        return
    seed = max(first.results, key=lambda x: x.type.nbytes)
    for dim in sorted(range(seed.ndim), key=lambda dim: -seed.shape[dim])[:3]:
        steps: list[Node] = []
        thread, made = None, set[Value]()
        for node in pending:
            if steps and made.isdisjoint(node.operands) and _is_small(node, seed):
                continue
            if isinstance(node.op, Reshard) or loop_of(node):
                break
            nodes = dict.fromkeys(inner for step in (*steps, node) for inner in _inner(step))
            longer = follow(nodes, seed, dim)
            if (
                not longer
                or not _covers(longer, node)
                or not made.isdisjoint(longer.summed & set(node.operands))
            ):
                break
            steps, thread = [*steps, node], longer
            made.update(node.results)
        if thread and seed.shape[dim] > 1:
            hidden = (x for x in made if x in thread.dims and not _escapes(graph, x, steps))
            yield _Region(steps, thread, sum(x.type.nbytes for x in hidden))


def _emit_loop(
    build: TileBuilder, graph: Graph, region: _Region, loop: Axis, target: Target
) -> None:
    thread = region.thread
    chunks: dict[Value, Value] = {}

    def chunk(value: Value) -> Value:
        if value not in chunks:
            sharding, dim = sharding_of(value), thread.dims.get(value)
            looped: Sharding | None = None
            dtype = value.dtype
            if dim is not None:
                looped = sharding.with_tiling(dim, subdivide(sharding.dimensions[dim], loop))
            elif value in thread.summed:
                looped = sharding.with_partial((*sharding.partial, loop))
                dtype = partial_dtype(dtype)
            chunks[value] = build.tile(value.name, dtype, looped) if looped else value
        return chunks[value]

    def looped(node: Node) -> Node:
        operands, results = (tuple(map(chunk, each)) for each in (node.operands, node.results))
        if not isinstance(node.op, Fused):
            return replace(node, operands=operands, results=results)
        inner = Graph(operands, tuple(map(looped, node.op.graph.nodes)), results)
        return Fused(inner, node.op.choice).node()

    def reshard(source: Value, target: Value) -> None:
        build.add(Reshard(sharding_of(source), sharding_of(target)), [source], [target])

    roundings: list[Node] = []

    def collect(value: Value) -> None:
        if chunk(value).dtype == value.dtype:
            reshard(chunk(value), value)
            return
        total = build.tile(value.name, chunk(value).dtype, sharding_of(value))
        reshard(chunk(value), total)
        cast = Graph((total,), (Node(Elementwise("cast"), (total,), (value,)),), (value,))
        roundings.append(Fused(cast, choose(Segment(cast), target)).node())

    ready = {x for step in region.steps for x in step.results}
    for step in region.steps:
        build.source = step.source
        for value in step.operands:
            if value not in ready and chunk(value) is not value:
                reshard(value, chunk(value))
                ready.add(value)
        build.nodes.append(looped(step))
        for value in step.results:
            if _escapes(graph, value, region.steps):
                collect(value)
    build.nodes += roundings


def _inner(node: Node) -> Sequence[Node]:
    return node.op.graph.nodes if isinstance(node.op, Fused) else [node]


def _covers(thread: Thread, node: Node) -> bool:
    """Whether all that a step makes comes in chunks, each of them the same one range."""
    tilings = {sharding_of(x).dimensions[dim] for x, dim in thread.dims.items()}
    ranges = len(tilings) == 1 and all(map(is_one_range, tilings))
    sums = all(sharding_of(x).operator == "sum" for x in thread.summed)
    return ranges and sums and all(x in thread.dims or x in thread.summed for x in node.results)


def _is_small(node: Node, seed: Value) -> bool:
    return all(16 * x.type.nbytes < seed.type.nbytes for x in node.operands + node.results)


def _escapes(graph: Graph, value: Value, steps: Sequence[Node]) -> bool:
    return value in graph.outputs or any(user not in steps for user in graph.users[value])
