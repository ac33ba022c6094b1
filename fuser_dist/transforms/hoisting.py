"""Takes out of a loop's graph the work that is the same in every turn.

A value is *steady* if it is made from inputs that the loop does not change. In a denoiser those are
the weights and the conditioning:

    once:  bias = linear(norm(z))        step:  a = attention(q(a), k(a), v(a), bias)
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fuser_dist.ir.behind import widens
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Elementwise, Rearrange, Reshape, Slice
from fuser_dist.ir.ops.attention import Attention
from fuser_dist.ir.ops.attention_scores import KEY, QUERY
from fuser_dist.ir.ops.views import resized
from fuser_dist.transforms.attention import is_float_cast
from fuser_dist.transforms.substitution import substituted

_ALIGNMENT = 16
"""In bytes, of the lines of a bias that attention reads quickly."""


@dataclass(frozen=True)
class Hoisted:
    once: Graph
    """It takes some of the steady inputs."""
    step: Graph
    """It takes all the inputs, and then the first results of `once`. It has no steady outputs."""
    passed: Mapping[int, int]
    """For each steady output by its place, which result of `once` it is."""


def steady_values(graph: Graph, places: Iterable[int]) -> set[Value]:
    """Those made from the inputs at `places` alone. Constants are among them."""
    steady = {graph.inputs[place] for place in places}
    for node in graph.nodes:
        if steady.issuperset(node.operands):
            steady.update(node.results)
    return steady


def hoist(graph: Graph, places: Collection[int]) -> Hoisted:
    """`places` are those of the steady inputs."""
    graph = _with_biases_stored(graph, places)
    steady = steady_values(graph, places)
    constants = steady_values(graph, ())
    varying = (
        node for node in graph.nodes if node.results[0] not in steady or node.op.is_assertion
    )
    read = [x for node in varying for x in node.operands]
    stored = dict.fromkeys(_worth_storing(graph, x) for x in read if x in steady)
    kept = [x for x in stored if x in graph.producers and x not in constants]
    outputs = tuple(x for x in graph.outputs if x not in steady)
    nodes = graph.cone(outputs + graph.assertions, given=kept).nodes
    results, passed = kept.copy(), dict[int, int]()
    for place, x in enumerate(graph.outputs):
        if x in steady:
            is_kept = x in kept and kept.index(x) not in passed.values()
            passed[place] = kept.index(x) if is_kept else len(results)
            results += [] if is_kept else [x]
    return Hoisted(graph.cone(results), Graph((*graph.inputs, *kept), nodes, outputs), passed)


def _worth_storing(graph: Graph, x: Value) -> Value:
    """What `x` is a view or a widening of."""
    node = graph.producers.get(x)
    is_free = node and (isinstance(node.op, Rearrange | Reshape | Slice) or _widens_floats(node))
    return _worth_storing(graph, node.operands[0]) if node and is_free else x


def _widens_floats(node: Node) -> bool:
    return is_float_cast(node) and widens(node)


def _with_biases_stored(graph: Graph, places: Collection[int]) -> Graph:
    """Each steady bias with queries and keys gets a copy that lies as attention reads it."""
    steady = steady_values(graph, places)

    def varies(node: Node) -> bool:
        return isinstance(node.op, Attention) and node.result not in steady

    def emit(build: Builder, node: Node, given: Sequence[Value]) -> Sequence[Value]:
        assert isinstance(node.op, Attention)
        operands = list(given)
        for place, labels in enumerate(node.op.biases, 3):
            if labels[-2:] == (QUERY, KEY) and node.operands[place] in steady:
                operands[place] = _stored(build, operands[place])
        return build.repeat(node, operands)

    return substituted(graph, varies, emit)


def _stored(build: Builder, bias: Value) -> Value:
    narrow = _narrowest(build, bias)
    last, keys = bias.ndim - 1, bias.shape[-1]
    room = -keys % (_ALIGNMENT // narrow.dtype.itemsize)
    padding = build.full(0, narrow.dtype, resized(bias.shape, last, room))
    padded = build.concat([narrow, padding], last)
    copy = build.emit(Elementwise("copy"), [padded], padded.type, bias.name)
    return build.cast(build.slice(copy, last, 0, keys), bias.dtype)


def _narrowest(build: Builder, x: Value) -> Value:
    """The same numbers, in the type from which they were widened."""
    node = build.producers.get(x)
    if node and _widens_floats(node):
        return _narrowest(build, node.operands[0])
    if node and isinstance(node.op, Rearrange | Reshape | Slice):
        inner = _narrowest(build, node.operands[0])
        return build.emit(node.op, [inner], TensorType(x.shape, inner.dtype), x.name)
    return x
