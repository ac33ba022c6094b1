"""Which values to keep in memory and which to compute again: a minimum cut."""

from __future__ import annotations

from collections.abc import Callable

import networkx

from fuser_dist.ir.graph import Graph, Node, Value


def cheapest_cut(
    graph: Graph,
    keep: Callable[[Value], int | None],
    compute: Callable[[Node], int | None],
) -> list[Value]:
    """The values from which the outputs cost least to compute.

    `keep` is the cost of starting from a value and `compute` that of running a node; None forbids
    it. Of equally cheap cuts, this is the one that leaves the least to compute.
    """
    network: networkx.DiGraph[object] = networkx.DiGraph()
    network.add_nodes_from(["source", "sink"])

    def connect(start: object, end: object, capacity: int | None = None) -> None:
        # To networkx, an edge with no capacity has an infinite one.
        network.add_edge(start, end, **({} if capacity is None else {"capacity": capacity}))

    for value in graph.values:
        connect(graph.producers.get(value, "source"), ("made", value))
        connect(("made", value), value, keep(value))
    for node in graph.nodes:
        if (cost := compute(node)) != 0:
            connect("source", node, cost)
        for operand in node.operands:
            connect(operand, node)
    for value in graph.outputs:
        connect(value, "sink")
    flow = networkx.algorithms.flow.boykov_kolmogorov
    _, (_, after) = networkx.minimum_cut(network, "source", "sink", flow_func=flow)
    return [value for value in graph.values if value in after and ("made", value) not in after]
