"""Gives every value a sharding, from those of the inputs.

Tilings flow along factors, both ways, to a fixed point. A reduction or contraction joins in as long
as it needs no communication; otherwise it waits until nothing else moves, and then decides what is
still open of its result. So a triangle product is tiled by the gate that multiplies it. No cost is
consulted: the outputs' shardings depend on the graph alone.
"""

from __future__ import annotations

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fuser_dist.ir.factors import Dimension
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise, Rearrange
from fuser_dist.sharding.assignment import Assignment, Offer, Site
from fuser_dist.sharding.constrain import Pin
from fuser_dist.sharding.sharding import Piece, Sharding, axes_of, can_combine, in_mesh_order


@dataclass
class Shardings:
    """Each value's sharding so far, and the reason for it."""

    graph: Graph
    pins: Mapping[Node, Pin]
    second_operand_wins: bool = False
    """How a contraction settles two operands that want one axis: nvFuser's way, or by position."""
    of: dict[Value, Sharding] = field(init=False)
    reasons: dict[Value, str] = field(default_factory=dict)
    sites: dict[Node, Site] = field(init=False)
    broadcasts: set[Value] = field(default_factory=set)
    """Values that hold less information than their shape: they are cheap in any sharding."""
    _fixed: set[Value] = field(default_factory=set)
    _tiled: set[Value] = field(default_factory=set)
    """The values that depend on a sharded one. The others follow their users, last of all."""

    def __post_init__(self) -> None:
        self.of = {value: Sharding.replicated(value.shape) for value in self.graph.values}
        self.sites = {node: Site(node) for node in self.graph.nodes}
        for node in self.graph.nodes:
            if node in self.pins:
                self.fix(node.result, self.pins[node].result, "annotated")
            elif self._is_broadcast(node):
                self.broadcasts.update(node.results)

    def fix(self, value: Value, sharding: Sharding, reason: str) -> None:
        self.of[value], self.reasons[value] = sharding, reason
        self._fixed.add(value)
        if sharding.axes or sharding.partial:
            self._tiled.add(value)

    def is_fixed(self, value: Value) -> bool:
        return value in self._fixed

    def propagate(self, outputs: Sequence[Value]) -> None:
        """Settles every value that `outputs` need and that an earlier call did not."""
        cone = self.graph.cone(outputs)
        nodes = [
            node
            for node in cone.nodes
            if node in self.pins or not self._fixed.issuperset(node.results)
        ]
        for node in nodes:
            if not self._tiled.isdisjoint(node.operands):
                self._tiled.update(node.results)
        active = dict.fromkeys(node for node in nodes if not self._tiled.isdisjoint(node.results))
        self._settle(active, active)
        for node in active:
            if self.local(node) is None:
                self._settle(self._decide(self.sites[node]), active)
        wanted = set(outputs)
        for node in reversed(nodes):
            for value in node.results:
                if value not in self._tiled and value not in self._fixed and value not in wanted:
                    self._follow_users(value, cone.users[value])
        self._fixed.update(cone.values)

    def local(self, node: Node) -> Assignment | None:
        """The assignment that a node takes, unless it reduces and must communicate."""
        site = self.sites[node]
        operands = sorted(site.operands, key=lambda pair: pair[0] in self.broadcasts)
        from_operands, from_results = self._offers(site, operands), self._offers(site, site.results)
        # A slice of what every rank has is cut out whole, with no messages.
        if site.shifted not in dict(from_operands):
            from_results = [offer for offer in from_results if offer[0] != site.shifted]
        assignment = Assignment.first_come(site, from_results + from_operands)
        if site.reduced or node.op.expensive:
            for factor, tiling in from_operands:
                if factor in site.reduced or assignment.tilings.get(factor) != tiling:
                    return None
        return assignment

    def _settle(self, start: Iterable[Node], active: Mapping[Node, None]) -> None:
        """Visits nodes, the earliest first, until none changes a value."""
        pending = {self.graph.positions[node] for node in start if node in active}
        queue = sorted(pending)
        while queue:
            pending.remove(position := heapq.heappop(queue))
            node = self.graph.nodes[position]
            assignment = self.local(node)
            if assignment is None:
                continue
            site = assignment.site
            for neighbour in self._apply(assignment, site.results + site.operands, ""):
                if neighbour in active and self.graph.positions[neighbour] not in pending:
                    pending.add(self.graph.positions[neighbour])
                    heapq.heappush(queue, self.graph.positions[neighbour])

    def _decide(self, site: Site) -> list[Node]:
        """Tiles the open result dimensions of a node that has to communicate."""
        kept = {f: dim for dim, factors in enumerate(site.rule.results[0]) for f in factors}
        offers = self._offers(site, site.operands[::-1])
        free = [offer for offer in offers if offer[0] in kept]
        if not self.second_operand_wins:
            in_place = {
                factor
                for _, dimensions in site.operands
                for dim, factors in enumerate(dimensions)
                for factor in factors
                if kept.get(factor) == dim
            }
            free.sort(key=lambda offer: offer[0] not in in_place)
            free = _dealt(site, offers, kept) + free
        assignment = Assignment.first_come(site, self._offers(site, site.results) + free)
        return self._apply(assignment, site.results, "decided ")

    def _apply(
        self,
        assignment: Assignment,
        values: Iterable[tuple[Value, Sequence[Dimension]]],
        verb: str,
    ) -> list[Node]:
        """Tiles the open dimensions of `values`, and returns the nodes next to those it changed."""
        node, touched = assignment.site.node, []
        for value, dimensions in values:
            if value in self._fixed or value not in self._tiled or not assignment.tilings:
                continue
            before = sharding = self.of[value]
            for dim, tiling in enumerate(assignment.sharding(value, dimensions).dimensions):
                is_open = not axes_of(sharding.dimensions[dim])
                if is_open and can_combine(sharding.axes, axes_of(tiling)):
                    sharding = sharding.with_tiling(dim, tiling)
            if sharding != before:
                self.of[value] = sharding
                origin = "its operands" if value in node.results else f"its user {node.results[0]}"
                self.reasons[value] = f"{verb}from {origin}"
                touched += [self.graph.producers[value], *self.graph.users[value]]
        return touched

    def _follow_users(self, value: Value, users: Sequence[Node]) -> None:
        """Every rank could compute all of `value`: it computes the part that all users read."""
        wanted = set()
        for user in users:
            if (assignment := self.local(user)) is None:
                return
            wanted |= {assignment.operand(i) for i, v in enumerate(user.operands) if v is value}
        if len(wanted) == 1 and (sharding := wanted.pop()).axes:
            self.of[value], self.reasons[value] = sharding, f"from its user {users[0].results[0]}"

    def _offers(
        self, site: Site, values: Iterable[tuple[Value, Sequence[Dimension]]]
    ) -> list[Offer]:
        return [offer for value, dims in values for offer in site.offers(self.of[value], dims)]

    def _is_broadcast(self, node: Node) -> bool:
        if (
            isinstance(node.op, Rearrange)
            and node.result.type.nbytes > node.operands[0].type.nbytes
        ):
            return True
        return not node.operands or (
            isinstance(node.op, Rearrange | Elementwise)
            and self.broadcasts.issuperset(node.operands)
        )


def _dealt(site: Site, offers: Sequence[Offer], kept: Mapping[int, int]) -> list[Offer]:
    """Where two result dimensions want one axis and a reduced factor leaves another spare, deals
    both axes out in mesh order. A product of two tiled matrices is then tiled like them."""
    claims = {(factor, axis) for factor, tiling in offers for axis in axes_of(tiling)}
    counts = Counter(axis for factor, axis in claims if factor in kept)
    contested = [axis for axis, count in counts.items() if count > 1]
    spare = in_mesh_order({axis for _, axis in claims if axis not in counts})
    if len(contested) != 1 or not spare:
        return []
    rivals = sorted(
        (f for f, axis in claims if axis == contested[0] and f in kept), key=kept.__getitem__
    )
    axes = in_mesh_order([contested[0], spare[0]])
    return [
        (f, (Piece(site.rule.extents[f], (axis,)),)) for f, axis in zip(rivals, axes, strict=False)
    ]
