"""Finds the partial sums that can be added on each rank, before one collective reduces them all.

In a tensor-parallel layer the gradients of the queries, keys and values each give a share of their
input's gradient, partial over the same ranks. One AllReduce does for the three.
"""

from __future__ import annotations

from collections import Counter

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange, Reshape
from fuser_dist.sharding.assignment import Assignment, Assignments, Site
from fuser_dist.sharding.sharding import Sharding

CAST, ADD = Elementwise("cast"), Elementwise("add")


def unreduced(graph: Graph, assignments: Assignments) -> dict[Value, Sharding]:
    """The sums that are made of partial values, and the values on the way to them."""
    partial: dict[Value, Sharding] = {}
    found: dict[Value, Sharding] = {}
    outputs = set(graph.outputs)
    for node, assignment in assignments.items():
        value, made = node.results[0], assignment.result()
        is_private = all(
            x in partial and len(graph.users[x]) == 1 and x not in outputs for x in node.operands
        )
        if node.operands and is_private and (passed := _passed_on(assignment.site, partial)):
            partial[value] = passed
            pending = [value] if node.op == ADD else []
            while pending:
                x = pending.pop()
                found[x] = partial[x]
                if is_linear(maker := graph.producers[x]):
                    pending += [each for each in maker.operands if each not in found]
        elif made.partial and made.operator == "sum" and not made.loop and len(node.results) == 1:
            partial[value] = made
    return found


def fellow_terms(graph: Graph) -> dict[Value, int]:
    """For each product, how many go into the sum that it goes into."""
    sums = {}
    for node in graph.nodes:
        if isinstance(node.op, Contract):
            value = node.result
            while len(users := graph.users[value]) == 1 and is_linear(users[0]):
                value = users[0].result
            sums[node.result] = value
    counts = Counter(sums.values())
    return {product: counts[total] for product, total in sums.items()}


def is_linear(node: Node) -> bool:
    if node.op == CAST:
        source, result = node.operands[0].dtype, node.result.dtype
        return source.is_floating_point and result.is_floating_point
    is_view = isinstance(node.op, Rearrange | Reshape)
    return node.op == ADD or (is_view and node.result.type.nbytes == node.operands[0].type.nbytes)


def _passed_on(site: Site, partial: dict[Value, Sharding]) -> Sharding | None:
    node = site.node
    sharding = partial[node.operands[0]]
    if not is_linear(node) or any(partial[x] != sharding for x in node.operands):
        return None
    assignment = Assignment.following(site, node.operands[0], sharding.with_partial(()))
    return assignment.result().with_partial(sharding.partial) if assignment else None
