"""Where the tensors of attention's kernels should lie. They take any strides, and these best."""

from __future__ import annotations

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Rearrange
from fuser_dist.ir.ops.attention_scores import KEY, KEY_WIDTH, QUERY, VALUE_WIDTH
from fuser_dist.ir.ops.online_attention import Online
from fuser_dist.lower.views import fresh
from host_ir.program import View


def as_projected(value: Value) -> View:
    """[..., heads, sequence, width], with the heads side by side as a projection leaves them."""
    *batch, heads, sequence, width = range(value.ndim)
    return fresh(value, [*batch, sequence, heads, width])


def online_wishes(graph: Graph, node: Node) -> list[tuple[Value, View | None]]:
    """Biases and statistics get room at their lines' ends, so that cp.async finds those aligned."""
    assert isinstance(node.op, Online)
    operands, results = node.op.labels(node.operands[0].ndim)
    wishes: list[tuple[Value, View | None]] = []
    for value, labels in zip(node.operands + node.results, operands + results, strict=True):
        order = list(range(value.ndim))
        if KEY_WIDTH in labels or VALUE_WIDTH in labels:
            wishes.append((value, as_projected(value)))
        elif QUERY in labels or KEY in labels:
            if labels[-2:] == (QUERY, KEY) and _is_transposed(graph, value):
                order[-2:] = reversed(order[-2:])
            wishes.append((value, fresh(value, order, padded=order[-1:])))
    return wishes


def _is_transposed(graph: Graph, plane: Value) -> bool:
    """Whether its producer has the keys outside the queries, and so stores best that way."""
    node = graph.producers.get(plane)
    if not node or not isinstance(node.op, Rearrange):
        return False
    queries, keys = node.op.dims[-2:]
    return queries is not None and keys is not None and keys < queries
