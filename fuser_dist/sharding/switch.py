"""Which of some items to switch, when their choices cost something in pairs: a minimum cut."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable

import networkx

Table = tuple[tuple[int, int], tuple[int, int]]
"""A cost by whether a first item switches, and then by whether a second does."""

_STAYS, _SWITCHES = "stays", "switches"


class Switches:
    def __init__(self) -> None:
        self._alone: Counter[Hashable] = Counter()
        self._edges: Counter[tuple[Hashable, Hashable]] = Counter()
        """What it costs if the first stays and the second switches."""

    def add_cost(self, item: Hashable, staying: int, switching: int) -> None:
        self._alone[item] += switching - staying

    def add_pair(self, first: Hashable, second: Hashable, costs: Table) -> None:
        """A pair that gains by disagreeing has no cut, and is taken to gain nothing."""
        (neither, second_only), (first_only, both) = costs
        self.add_cost(first, neither, first_only)
        self.add_cost(second, first_only, both)
        self._edges[first, second] += max(second_only + first_only - neither - both, 0)

    def add_group(self, leader: Hashable, members: Iterable[Hashable], cost: int) -> None:
        """Paid once, however many of the members choose otherwise than the leader."""
        some_switch, some_stay = object(), object()
        self._edges[leader, some_switch] = self._edges[some_stay, leader] = cost
        for member in members:
            self._edges[some_switch, member] = self._edges[member, some_stay] = cost

    def cheapest(self) -> set[Hashable]:
        """The fewest items that switch at the least cost."""
        network: networkx.DiGraph[Hashable] = networkx.DiGraph()
        network.add_nodes_from([_STAYS, _SWITCHES])
        for item, cost in self._alone.items():
            if cost:
                ends = (_STAYS, item) if cost > 0 else (item, _SWITCHES)
                network.add_edge(*ends, capacity=abs(cost))
        for (first, second), cost in self._edges.items():
            if cost:
                network.add_edge(first, second, capacity=cost)
        flow = networkx.algorithms.flow.boykov_kolmogorov
        _, (_, switched) = networkx.minimum_cut(network, _STAYS, _SWITCHES, flow_func=flow)
        return set(switched)
