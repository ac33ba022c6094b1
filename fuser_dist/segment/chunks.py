"""Runs neighbouring kernels on chunks of their rows, so that what lies between them stays small."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from fuser_dist.ir.dtypes import partial_dtype, widened
from fuser_dist.ir.follow import Thread, follow
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise, Rearrange
from fuser_dist.schedulers import choose
from fuser_dist.schedulers.scheduler import Segment, Target
from fuser_dist.segment.fused import Fused
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.sharding import Axis, Sharding, is_one_range, subdivide
from fuser_dist.sharding.tiles import TileBuilder, is_view, loop_of, sharding_of
from host_ir.integers import Variable

_MOST_CHUNKS = 64


@dataclass(frozen=True)
class _Run:
    """Steps that can work on chunks of one dimension. Those between them go before the loop."""

    steps: Sequence[Node]
    thread: Thread
    hidden: int
    """The bytes of the values that only these steps see."""


def with_constants_apart(graph: Graph) -> Graph:
    """Each node gets its own broadcast of a scalar.

    One that is shared by work on a square matrix and on its transpose has no dimension to chunk.
    """
    build = TileBuilder(graph.values)
    for node in graph.nodes:
        own = {}
        for x in node.operands:
            maker = graph.producers.get(x)
            if maker and isinstance(maker.op, Rearrange) and not maker.operands[0].ndim:
                own[x] = build.emit(maker.op, maker.operands, x.name, x.dtype, sharding_of(x))
        build.repeat(node, own)
    return build.finish(graph.inputs, graph.outputs)


def stream_rows(graph: Graph, scratch: int, target: Target) -> Graph:
    """Where the values within a run of steps take more than `scratch` bytes, the run is a loop."""
    inner_values = (x for node in graph.nodes for inner in _inner(node) for x in inner.results)
    build, done = TileBuilder([*graph.inputs, *inner_values]), 0
    for number, run in enumerate(_best_runs(graph, scratch), start=1):
        end = graph.positions[run.steps[-1]] + 1
        build.nodes += [node for node in graph.nodes[done:end] if node not in run.steps]
        extent = min(x.shape[dim] for x, dim in run.thread.dims.items())
        chunks = min(-(-run.hidden // max(scratch, 1)), extent, _MOST_CHUNKS)
        _emit_loop(build, graph, run, Axis(Variable(f"chunk{number}", chunks)), target)
        done = end
    build.nodes += graph.nodes[done:]
    return build.finish(graph.inputs, graph.outputs)


def _best_runs(graph: Graph, scratch: int) -> Sequence[_Run]:
    """Runs that do not overlap and hide the most bytes, chosen from the last step backward."""
    made = (x for node in graph.nodes if not is_view(node) for x in node.results)
    # A chunk of the largest value is held in any case, so less than that is not worth a loop.
    least = max((x.type.nbytes for x in made), default=0) // _MOST_CHUNKS
    best: dict[int, tuple[int, tuple[_Run, ...]]] = {len(graph.nodes): (0, ())}
    for start in reversed(range(len(graph.nodes))):
        best[start] = best[start + 1]
        for run in _runs_from(graph, start, least):
            hidden, later = best[graph.positions[run.steps[-1]] + 1]
            if run.hidden > max(scratch, least) and run.hidden + hidden > best[start][0]:
                best[start] = run.hidden + hidden, (run, *later)
    return best[0][1]


def _runs_from(graph: Graph, start: int, least: int) -> Iterator[_Run]:
    """Ever longer ones, along each long dimension of that step's largest result."""
    first = graph.nodes[start]
    seed = max(first.results, key=lambda x: x.type.nbytes)
    if not isinstance(first.op, Fused) or loop_of(first) or seed.type.nbytes < least:
        return
    longest = sorted(range(seed.ndim), key=lambda dim: -seed.shape[dim])[:3]
    for dim in (dim for dim in longest if seed.shape[dim] > 1):
        steps: list[Node] = []
        made: set[Value] = set()
        for node in graph.nodes[start:]:
            is_slight = is_view(node) or all(_is_small(x, seed) for x in node.results)
            if steps and made.isdisjoint(node.operands) and is_slight:
                continue
            if isinstance(node.op, Reshard) or loop_of(node):
                break
            steps = [*steps, node]
            thread = follow(dict.fromkeys(x for step in steps for x in _inner(step)), seed, dim)
            if not thread or not _covers(thread, node):
                break
            # A sum is complete only after the loop, and every iteration passes over all of it.
            reads_sum = not made.isdisjoint(thread.summed.intersection(node.operands))
            if reads_sum or not all(_is_small(x, seed) for x in thread.summed):
                break
            made.update(node.results)
            hidden = (x for x in made if x in thread.dims and _is_hidden(graph, x, steps))
            yield _Run(steps, thread, sum(x.type.nbytes for x in hidden))


def _emit_loop(build: TileBuilder, graph: Graph, run: _Run, loop: Axis, target: Target) -> None:
    thread = run.thread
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
        if value not in thread.summed or widened(value.dtype) == value.dtype:
            reshard(chunk(value), value)
            return
        total = build.tile(value.name, widened(value.dtype), sharding_of(value))
        reshard(chunk(value), total)
        cast = Graph((total,), (Node(Elementwise("cast"), (total,), (value,)),), (value,))
        roundings.append(Fused(cast, choose(Segment(cast), target)).node())

    ready = {x for step in run.steps for x in step.results}
    for step in run.steps:
        build.source = step.source
        for value in step.operands:
            if value not in ready and chunk(value) is not value:
                reshard(value, chunk(value))
                ready.add(value)
        build.nodes.append(looped(step))
        for value in step.results:
            if _escapes(graph, value, run.steps):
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


def _is_small(value: Value, seed: Value) -> bool:
    return 16 * value.type.nbytes < seed.type.nbytes


def _is_hidden(graph: Graph, value: Value, steps: Sequence[Node]) -> bool:
    """Whether its memory is its own, and is not needed after the steps under any view."""

    def stays(x: Value) -> bool:
        views = (user.result for user in graph.users[x] if is_view(user))
        return not _escapes(graph, x, steps) and all(map(stays, views))

    return not is_view(graph.producers[value]) and stays(value)


def _escapes(graph: Graph, value: Value, steps: Sequence[Node]) -> bool:
    return value in graph.outputs or any(user not in steps for user in graph.users[value])
