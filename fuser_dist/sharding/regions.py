"""Decides where in the whole graph the reshards lie.

Propagation keeps each value tiled like the inputs, so an op that needs another layout would reshard
every operand and send its result back. Attention wants whole rows, and that would be four messages:

    n = norm(z);  q, k, v = project(n) | attention | out = project(gate(n) * attended);  z + out

Its layout is therefore offered to its *region*: all the local ops that could work in it too. A
minimum cut says which of them switch, with each value resharded once for all its readers:

    n = norm(z) | q, k, v = project(n);  attention;  out = project(gate(n) * attended) | z + out

In a stack the cut may as well lie at the stack's two ends. Each region is tried in turn, until none
saves time. The layers of a stack share their regions, so there are few that are large.
"""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Contract
from fuser_dist.sharding import cost
from fuser_dist.sharding.assignment import Assignment, Assignments
from fuser_dist.sharding.cost import Topology
from fuser_dist.sharding.partial_sums import fellow_terms
from fuser_dist.sharding.propagate import Shardings
from fuser_dist.sharding.reshard import route
from fuser_dist.sharding.sharding import Sharding
from fuser_dist.sharding.switch import Switches

_MOST_ROUNDS = 3


@dataclass
class Regions:
    shardings: Shardings
    topology: Topology
    given: Mapping[Value, Sharding]
    """How the values lie that no node with an assignment makes."""
    demanded: Mapping[Value, Sequence[Sharding]]
    """What the graph's outputs and the user's annotations want of a value."""
    contested: Collection[Node]
    """The nodes that must communicate."""
    pinned: Collection[Node]
    """Those that no region may hold."""
    forward: Collection[Node]
    """The others belong to backward, which gathers a value again rather than save it."""
    _times: dict[tuple[Sharding, Sharding, int], int] = field(default_factory=dict)

    def improved(self, current: Assignments, seeds: Iterable[Assignment]) -> Assignments:
        regions: list[Assignments] = []
        covered: dict[Node, list[Assignment]] = defaultdict(list)
        for seed in seeds:
            if seed not in covered[seed.site.node]:
                regions.append(self._region(seed, current))
                for node, assignment in regions[-1].items():
                    covered[node].append(assignment)
        current = dict(current)
        # Each node has the number of the last try that changed it or a neighbour.
        changed, tried = dict.fromkeys(current, 0), [-1] * len(regions)
        for number in range(_MOST_ROUNDS * len(regions)):
            region = regions[index := number % len(regions)]
            if any(changed[node] > tried[index] for node in region):
                tried[index], switched = number, self._switched(current, region)
                current |= switched
                neighbours = (x for value in self._values(switched) for x in self._around(value))
                changed |= dict.fromkeys(neighbours, number)
        return current

    def _region(self, seed: Assignment, current: Assignments) -> Assignments:
        """The layout spreads through each value that it splits by all of the seed's axes.

        Contested nodes pass it on last: a product of a matrix with itself would turn it round.
        """
        region, pending = {seed.site.node: seed}, deque([seed])
        while pending:
            for value, sharding in pending.popleft().layouts:
                if set(sharding.axes) != seed.axes or sharding.partial or not self._bytes[value]:
                    continue
                for node in self._around(value):
                    if node in current and node not in region and node not in self.pinned:
                        assignment = Assignment.following(current[node].site, value, sharding)
                        if assignment is not None:
                            region[node] = assignment
                            add = pending.append if node in self.contested else pending.appendleft
                            add(assignment)
        return region

    def _switched(self, current: Assignments, region: Assignments) -> Assignments:
        """The part of the region that should take its layout."""
        offered = {node: each for node, each in region.items() if each != current[node]}
        switches = Switches()
        for node, assignment in offered.items():
            switches.add_cost(node, self._compute(current[node]), self._compute(assignment))
        for value in self._values(offered):
            self._add_value(switches, value, current, offered)
        chosen = switches.cheapest()
        switched = {node: each for node, each in offered.items() if node in chosen}
        # The cut's costs are only nearly right where a value is wanted in several layouts.
        (time, sent), (new_time, new_sent) = (
            self._totals(switched, current, changes) for changes in ({}, switched)
        )
        # Fewer but larger messages would win on small tensors, and cost memory.
        return switched if new_time < time and new_sent <= sent else {}

    def _add_value(
        self, switches: Switches, value: Value, current: Assignments, offered: Assignments
    ) -> None:
        sources = self._made(value, current, {}), self._made(value, current, offered)
        readers: dict[tuple[Sharding, Sharding, bool], list[Node | None]] = defaultdict(list)
        staying, switching = (self._wanted(value, current, changes) for changes in ({}, offered))
        for (user, old), (_, new) in zip(staying, switching, strict=True):
            is_again = self._gathers_again(user, sources[0], max(old, new, key=cost.elements))
            readers[old, new, is_again].append(user)
        maker = self.shardings.graph.producers.get(value)
        for (old, new, _), users in readers.items():
            leader = users[0] if len(users) == 1 else object()
            if len(users) > 1 and old != new:
                switches.add_group(leader, users, self._reshard(value, old, new))
            made_as_now, made_anew = (
                (self._reshard(value, source, old), self._reshard(value, source, new))
                for source in sources
            )
            switches.add_pair(maker, leader, (made_as_now, made_anew))

    def _totals(
        self, nodes: Collection[Node], current: Assignments, changes: Assignments
    ) -> tuple[int, int]:
        """The time of these nodes with the reshards around them, and the bytes that those send."""
        time = sum(self._compute(changes.get(node, current[node])) for node in nodes)
        sent = 0
        for value in self._values(nodes):
            source = self._made(value, current, changes)
            wanted = self._wanted(value, current, changes)
            for target, _ in {(x, self._gathers_again(user, source, x)) for user, x in wanted}:
                time += self._reshard(value, source, target)
                elements = sum(map(cost.elements_sent, route(source, target)))
                sent += self._share(value, source, elements * value.dtype.itemsize)
        return time, sent

    def _made(self, value: Value, current: Assignments, changes: Assignments) -> Sharding:
        if value in self.given:
            return self.given[value]
        node = self.shardings.graph.producers[value]
        return changes.get(node, current[node]).result(node.results.index(value))

    def _wanted(
        self, value: Value, current: Assignments, changes: Assignments
    ) -> Iterator[tuple[Node | None, Sharding]]:
        for user in self.shardings.graph.users[value]:
            if user in current:
                layouts = changes.get(user, current[user]).layouts
                yield from ((user, sharding) for x, sharding in layouts if x is value)
        yield from ((None, sharding) for sharding in self.demanded.get(value, ()))

    def _gathers_again(self, user: Node | None, source: Sharding, target: Sharding) -> bool:
        return user not in self.forward and len(target.axes) < len(source.axes)

    def _compute(self, assignment: Assignment) -> int:
        """Most ops fuse with their neighbours, and pay for only a part of their memory."""
        if assignment.site.node.op.expensive:
            return cost.compute_time(assignment)
        return cost.compute_time(assignment) // 16

    def _reshard(self, value: Value, source: Sharding, target: Sharding) -> int:
        key = source, target, value.dtype.itemsize
        if key not in self._times:
            self._times[key] = cost.reshard_time(*key, self.topology)
        time = self._share(value, source, self._times[key])
        # A contested product can send in chunks, while it works on others.
        return time * 3 // 4 if value in self._beside_products else time

    def _share(self, value: Value, source: Sharding, whole: int) -> int:
        """Of a cost: less of a broadcast travels, and the terms of a sum travel as one."""
        terms = self._fellows.get(value, 1) if source.partial else 1
        return whole * self._bytes[value] // max(value.type.nbytes * terms, 1)

    @cached_property
    def _fellows(self) -> Mapping[Value, int]:
        return fellow_terms(self.shardings.graph)

    @cached_property
    def _beside_products(self) -> Collection[Value]:
        products = (node for node in self.contested if isinstance(node.op, Contract))
        return {value for node in products for value in node.operands + node.results}

    @cached_property
    def _bytes(self) -> Mapping[Value, int]:
        """What has to travel: a broadcast is made again from its operands."""
        graph, sizes = self.shardings.graph, {}
        for value in graph.values:
            sizes[value] = value.type.nbytes
            if value in self.shardings.broadcasts:
                operands = graph.producers[value].operands
                sizes[value] = min(sizes[value], sum(sizes[x] for x in operands))
        return sizes

    def _values(self, nodes: Iterable[Node]) -> Iterable[Value]:
        values = (x for node in nodes for x in node.operands + node.results)
        return dict.fromkeys(x for x in values if self._bytes[x])

    def _around(self, value: Value) -> list[Node]:
        graph = self.shardings.graph
        maker = [graph.producers[value]] if value in graph.producers else []
        return [*maker, *graph.users[value]]
