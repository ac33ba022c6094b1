"""Finds the residual stream between layers that row tiles compute.

    z1 = z0 + layer(z0)
    z2 = z1 + layer(z1)        z1 is stored, and no kernel has products of both layers

Such a kernel would save one read of z1. But its weights would no longer stay in shared memory, and
in backward it would have no registers left to store what the weights' gradients need.
"""

from __future__ import annotations

from collections.abc import Collection

from fuser_dist.ir.behind import unviewed
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange


def residuals(graph: Graph, fusible: Collection[Node]) -> set[Value]:
    """`fusible` has the nodes that a scheduler takes."""
    depths = dict.fromkeys(graph.inputs, 0)
    after_products: set[Value] = set()
    """What a kernel with a product could go on to compute."""
    found: set[Value] = set()
    for node in graph.nodes:
        depth = max((depths[x] for x in node.operands), default=0)
        depths.update(dict.fromkeys(node.results, depth + node.op.expensive))
        if node not in fusible and not isinstance(node.op, Rearrange):
            continue
        if isinstance(node.op, Contract) or not after_products.isdisjoint(node.operands):
            after_products.update(node.results)
        if node.op == Elementwise("add"):
            skipping = (unviewed(graph.producers, x) for x in node.operands if depths[x] < depth)
            found.update(x for x in skipping if x in after_products and _is_shared_sum(graph, x))
    return found


def _is_shared_sum(graph: Graph, value: Value) -> bool:
    return graph.producers[value].op == Elementwise("add") and len(graph.users[value]) > 1
