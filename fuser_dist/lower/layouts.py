"""Proposes where each value should lie, from what its users want: the reorder pass.

cuBLAS wants planes, a collective wants its axis outermost, and a concatenation wants its parts in
place. A generated kernel stores wherever it is asked to, so most wishes cost nothing. A wish that
the producer cannot meet costs a generated copy.
"""

from __future__ import annotations

from collections.abc import Mapping

from fuser_dist.ir.behind import op_behind
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import AddProduct, Aten, AtenGradient, Concat, Contract, Reshape
from fuser_dist.ir.ops.convolution import Convolving
from fuser_dist.ir.ops.cudnn_attention import Cudnn
from fuser_dist.ir.ops.formats import memory_order
from fuser_dist.ir.ops.online_attention import Online
from fuser_dist.lower.attention import as_projected, online_wishes
from fuser_dist.lower.messages import part, wire_order
from fuser_dist.lower.products import Matrices
from fuser_dist.lower.views import Order, back_through, fresh, narrowed, order_of
from fuser_dist.segment.fused import Fused
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.shift import Shift
from fuser_dist.sharding.tiles import is_view
from host_ir.program import View


def propose(graph: Graph, outputs: Mapping[Value, View]) -> dict[Value, View]:
    """`outputs` has where the caller wants some."""
    proposals = dict(outputs)
    for node in reversed(graph.nodes):
        if _stores_a_kernels_chunks(graph, node):
            proposals.setdefault(node.result, fresh(node.result))
        if _stores_received_chunks(graph, node) and (wanted := proposals.get(node.operands[0])):
            # A chunk can arrive in the whole, if that lies as the chunk's other users want.
            whole = in_order(node.result, order_of(wanted), padded=2)
            if proposals.setdefault(node.result, whole) is whole:
                del proposals[node.operands[0]]
        if inner := _adds_in_place(graph, node):
            place = proposals.setdefault(inner.result, Matrices(inner).planes(2))
            proposals.setdefault(inner.operands[2], place)
        for operand, view in _wishes(graph, node, proposals):
            if view is not None:
                proposals.setdefault(operand, view)
    return proposals


def left_to_aten(node: Node) -> Node | None:
    """The one op of a step that no scheduler takes."""
    if (
        isinstance(node.op, Fused)
        and not node.op.choice.scheduler
        and len(node.op.graph.nodes) == 1
    ):
        return node.op.graph.nodes[0]
    return None


def in_order(value: Value, order: Order, padded: int = 1) -> View:
    """Planes are padded, so that kernels and cuBLAS find `padded` extents aligned."""
    proper = [dim for dim in order if value.shape[dim] > 1]
    is_planar = len(proper) > 2 and proper[-1] != max(proper)
    return fresh(value, order, proper[-padded:] * is_planar)


def _stores_a_kernels_chunks(graph: Graph, node: Node) -> bool:
    """A generated kernel can put them straight into the whole, wherever that lies."""
    if not isinstance(node.op, Reshard) or node.op.kind is not Kind.STORE:
        return False
    maker = graph.producers[node.operands[0]].op
    return isinstance(maker, Fused) and maker.choice.scheduler is not None


def _stores_received_chunks(graph: Graph, node: Node) -> bool:
    if not _stores_whole_chunks(node):
        return False
    maker = graph.producers[node.operands[0]].op
    return isinstance(maker, Reshard) and maker.kind is Kind.ALL_TO_ALL


def _stores_whole_chunks(node: Node) -> bool:
    if not isinstance(node.op, Reshard) or node.op.kind is not Kind.STORE:
        return False
    sides = node.op.sides
    return len(sides) == node.result.ndim and not any(side.cuts_source for side in sides)


def _is_received(graph: Graph, value: Value) -> bool:
    """Whether it is a view of what a collective gave, which can arrive in any order."""
    op = op_behind(graph.producers, value)
    return isinstance(op, Reshard) and bool(op.group)


def _adds_in_place(graph: Graph, node: Node) -> Node | None:
    """The step's op, if it adds its product to another one that nothing else reads."""
    inner = left_to_aten(node)
    if inner is None or not isinstance(inner.op, AddProduct):
        return None
    *matrices, addend = inner.operands
    if len(graph.users[addend]) > 1 or addend in graph.outputs or addend in matrices:
        return None
    maker = graph.producers.get(addend)
    earlier = maker and left_to_aten(maker)
    return inner if earlier and isinstance(earlier.op, Contract | AddProduct) else None


def _wishes(
    graph: Graph, node: Node, proposals: dict[Value, View]
) -> list[tuple[Value, View | None]]:
    if inner := left_to_aten(node):
        if isinstance(inner.op, Contract | AddProduct):
            return [(inner.operands[index], Matrices(inner).planes(index)) for index in (0, 1)]
        if isinstance(inner.op, Cudnn):
            return [(x, as_projected(x)) for x in inner.operands + inner.results if x.shape[-1] > 1]
        op = inner.op.forward if isinstance(inner.op, AtenGradient) else inner.op
        if isinstance(op, Convolving) or (isinstance(op, Aten) and op.is_channels_last):
            values = inner.operands + inner.results
            return [(x, fresh(x, memory_order(x.ndim, op.is_channels_last))) for x in values]
        return []
    if isinstance(node.op, Fused) and isinstance(node.op.graph.nodes[0].op, Online):
        return online_wishes(graph, node.op.graph.nodes[0])
    if isinstance(node.op, Fused | Shift):
        return []
    operand, wanted = node.operands[0], proposals.get(node.result)
    if isinstance(node.op, Concat):
        whole = proposals.setdefault(node.result, fresh(node.result))
        spans = zip(node.operands, node.op.spans(node), strict=True)
        return [
            (x, narrowed(whole, node.op.dim, start, stop - start)) for x, (start, stop) in spans
        ]
    if isinstance(node.op, Reshape) and _is_received(graph, operand):
        wanted = wanted or fresh(node.result)
    if not isinstance(node.op, Reshard):
        return [(operand, wanted and back_through(node, wanted))]
    if wanted and _stores_whole_chunks(node):
        return [(operand, part(node.op, wanted, of_source=False))]
    if not node.op.group:
        return [(operand, wanted and in_order(operand, order_of(wanted)))] * is_view(node)
    order = wire_order(node.op, order_of(wanted) if wanted else range(operand.ndim))
    return [(operand, in_order(operand, order))]
