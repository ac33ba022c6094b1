"""Has cuBLAS add a bias to its product, which then need not be stored in float32.

    %p: float32 = contract(%x, %w)
    %b: float32 = cast(%bias)          ->    %y: float16 = add_product(%x, %w, %bias)
    %y: float16 = cast(add(%p, %b))

A row tile does as much in its registers, so the products that it takes are left as they are.
"""

from __future__ import annotations

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import AddProduct, Contract, Elementwise
from fuser_dist.schedulers import choose
from fuser_dist.schedulers.scheduler import Segment, Target


def fold_addends(graph: Graph, target: Target) -> Graph:
    folded = {node: new for node in graph.nodes if (new := _folded(graph, node, target))}
    if not folded:
        return graph
    nodes = tuple(folded.get(node, node) for node in graph.nodes)
    return Graph(graph.inputs, nodes, graph.outputs).pruned()


def _folded(graph: Graph, rounding: Node, target: Target) -> Node | None:
    def private_maker(value: Value) -> Node | None:
        is_private = len(graph.users[value]) == 1 and value not in graph.outputs
        return graph.producers.get(value) if is_private else None

    if rounding.op != Elementwise("cast"):
        return None
    total = private_maker(rounding.operands[0])
    if total is None or total.op != Elementwise("add"):
        return None
    product, widening = private_maker(total.operands[0]), graph.producers.get(total.operands[1])
    if product is None or not isinstance(product.op, Contract):
        return None
    if widening is None or widening.op != Elementwise("cast"):
        return None
    operands = product.operands + widening.operands
    if any(x.dtype != rounding.result.dtype for x in operands):
        return None
    alone = Graph(tuple(dict.fromkeys(product.operands)), (product,), product.results)
    if choose(Segment(alone), target).scheduler:
        return None
    return Node(AddProduct(product.op), operands, rounding.results, product.source)
