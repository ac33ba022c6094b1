"""Puts steps in an order in which they can run, with those of one loop together."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable

import networkx

from fuser_dist.errors import Unsupported
from fuser_dist.ir.graph import Node, Value
from fuser_dist.sharding.tiles import loop_of, sharding_of


def in_order(nodes: Iterable[Node], position: Callable[[Value], int]) -> tuple[Node, ...]:
    """Of the steps that are ready, the one whose first result has the least `position` goes.

    A step is as urgent as any that waits for it. Else a kernel that has taken on later work would
    wait for that work's operands, while all the steps in between ran and held their results.
    """
    nodes = sorted(nodes, key=lambda node: min(map(position, node.results)))
    makers = {value: node for node in nodes for value in node.results}
    ranks = {node: rank for rank, node in enumerate(nodes)}
    units = {node: loop.variable if (loop := loop_of(node)) else node for node in nodes}
    members: dict[Hashable, list[Node]] = defaultdict(list)
    needs: networkx.DiGraph[Hashable] = networkx.DiGraph()
    for node in nodes:
        members[units[node]].append(node)
        needs.add_node(units[node])
        # A chunk passes within an iteration. Any other value is ready when its loop has ended.
        whole = (x for x in node.operands if x in makers and not sharding_of(x).loop)
        needs.add_edges_from((units[makers[x]], units[node]) for x in whole)
    if not networkx.is_directed_acyclic_graph(needs):
        raise Unsupported("a stream-parallel loop needs a result of its own last step")
    own = {unit: ranks[steps[0]] for unit, steps in members.items()}
    urgency = own.copy()
    for unit in reversed(list(networkx.topological_sort(needs))):
        urgency[unit] = min(urgency[x] for x in (unit, *needs.successors(unit)))
    order = networkx.lexicographical_topological_sort(needs, lambda x: (urgency[x], own[x]))
    return tuple(node for unit in order for node in members[unit])
