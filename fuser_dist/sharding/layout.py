"""Gives every node its assignment, and every value the sharding in which it is kept."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Contract
from fuser_dist.sharding.assignment import Assignment, Assignments, Site
from fuser_dist.sharding.contraction import (
    Candidate,
    Contraction,
    candidates_for,
    choose,
    layouts_for,
)
from fuser_dist.sharding.cost import Topology, elements
from fuser_dist.sharding.propagate import Shardings
from fuser_dist.sharding.regions import Regions
from fuser_dist.sharding.reshard import Kind, route
from fuser_dist.sharding.sharding import Sharding, mesh_axes

_SMALL_SUM = 1 << 20
"""Partial results of at most this many elements are all-reduced without looking for better."""


@dataclass
class Layout:
    """What does not depend on how much memory there is."""

    shardings: Shardings
    outputs: Sequence[Sharding]
    forward_outputs: int
    """How many of the graph's outputs are not gradients."""
    topology: Topology
    strategy: str
    _candidates: dict[object, list[Candidate]] = field(default_factory=dict)

    @cached_property
    def forward(self) -> Mapping[Node, int]:
        """The nodes that need no cotangent."""
        graph = self.shardings.graph
        return graph.cone(graph.outputs[: self.forward_outputs] + graph.assertions).positions

    @cached_property
    def contested(self) -> Mapping[Node, Contraction]:
        """The nodes that have a real choice of how to communicate, among propagated shardings."""
        return {
            node: self.contraction(node, self._propagated, {})
            for node, assignment in self._obvious.items()
            if assignment is None
        }

    @cached_property
    def assignments(self) -> Assignments:
        if not self.contested or any(each.loop for each in self._propagated.values()):
            return self._first
        graph, demanded = self.shardings.graph, defaultdict(list)
        given = {x: self._propagated[x] for x in graph.inputs}
        for node, pin in self.shardings.pins.items():
            given[node.result] = self._propagated[node.result]
            demanded[node.operands[0]].append(self.effective(pin.operand))
        for value, sharding in zip(graph.outputs, self.outputs, strict=True):
            demanded[value].append(self.effective(sharding))
        # A strategy that the user has chosen is not up for change.
        products = {node for node in self.contested if isinstance(node.op, Contract)}
        pinned = products if self.strategy != "auto" else set()
        regions = Regions(
            self.shardings, self.topology, given, demanded, self.contested, pinned, self.forward
        )
        free = (each for node, each in self.contested.items() if node not in pinned)
        return regions.improved(self._first, (x for each in free for x in layouts_for(each)))

    @cached_property
    def moved(self) -> Collection[Node]:
        """The nodes that have switched with a region."""
        return {node for node, each in self.assignments.items() if each != self._first[node]}

    @cached_property
    def homes(self) -> Mapping[Value, Sharding]:
        """A value stays as it is made, unless a collective makes it anyway: then it goes straight
        to where it is wanted, in the largest tiles."""
        homes, users = dict(self._propagated), self.shardings.graph.users
        for node, assignment in self.assignments.items():
            for value, made in assignment.layouts[len(node.operands) :]:
                if not any(each in self.moved for each in (node, *users[value])):
                    continue
                if node not in self.contested and not made.partial:
                    homes[value] = made
                    continue
                readers = (self.assignments[x] for x in users[value] if x in self._local)
                wanted = (each for x in readers for y, each in x.layouts if y is value)
                homes[value] = max(wanted, key=elements, default=homes[value])
        return homes

    def contraction(
        self,
        node: Node,
        homes: Mapping[Value, Sharding],
        at_hand: Mapping[Value, Mapping[Sharding, Value]],
    ) -> Contraction:
        is_trained = len(self.outputs) > self.forward_outputs and node in self.forward
        return Contraction(
            self.shardings.sites[node],
            tuple(homes[x] for x in node.operands),
            tuple(homes[x] for x in node.results),
            tuple(frozenset(at_hand.get(x, [homes[x]])) for x in node.operands),
            is_trained,
            self.topology,
        )

    def candidates(self, contraction: Contraction) -> list[Candidate]:
        """Like nodes share them, so each one's assignment is for some node that is like this."""
        node = contraction.site.node
        dtypes = tuple(value.dtype for value in node.operands + node.results)
        around = contraction.operands, contraction.results, contraction.at_hand
        key = type(node.op), contraction.site.rule, dtypes, around, contraction.trained
        if key not in self._candidates:
            self._candidates[key] = candidates_for(contraction)
        return self._candidates[key]

    def effective(self, sharding: Sharding) -> Sharding:
        """An axis of one rank splits nothing; it only names a placement of the outputs."""
        idle = [axis for axis in sharding.axes + sharding.partial if axis.size == 1]
        return sharding.without(idle) if idle else sharding

    @cached_property
    def _propagated(self) -> Mapping[Value, Sharding]:
        return {value: self.effective(each) for value, each in self.shardings.of.items()}

    @cached_property
    def _obvious(self) -> Mapping[Node, Assignment | None]:
        sites, pins = self.shardings.sites.items(), self.shardings.pins
        return {node: self._only_choice(site) for node, site in sites if node not in pins}

    @cached_property
    def _local(self) -> Assignments:
        return {node: each for node, each in self._obvious.items() if each is not None}

    @cached_property
    def _first(self) -> Assignments:
        """Each node's best, if no other were to change."""
        first = dict(self._local)
        for node, each in self.contested.items():
            choice = choose(self.candidates(each), self.strategy, None).choice
            first[node] = Assignment(each.site, choice.assignment.tilings)
        return {node: first[node] for node in self._obvious}

    def _only_choice(self, site: Site) -> Assignment | None:
        node, homes = site.node, self._propagated
        assignment = self.shardings.local(node)
        if assignment is not None:
            axes = [axis for axis in mesh_axes(self.topology.mesh) if axis.size == 1]
            tilings = {f: Sharding((t,)).without(axes) for f, t in assignment.tilings.items()}
            local = Assignment(site, {f: x.dimensions[0] for f, x in tilings.items() if x.axes})
            # Keys that are split along their sequence offer nothing, and would be gathered.
            operands = local.layouts[: len(node.operands)] if node.op.expensive else []
            gathers = any(set(homes[x].axes) - set(each.axes) for x, each in operands)
            return None if gathers and local.axes else local
        offers = [o for x, dims in site.operands for o in site.offers(homes[x], dims)]
        assignment = Assignment.first_come(site, offers)
        tiles = [assignment.operand(index) for index in range(len(node.operands))]
        results = [assignment.result(index) for index in range(len(node.results))]
        incoming = map(route, (homes[x] for x in node.operands), tiles)
        outgoing = map(route, results, (homes[x] for x in node.results))
        stays = all(step.kind is Kind.SLICE for steps in incoming for step in steps)
        summing = (Kind.SLICE, Kind.ALL_REDUCE, Kind.ACCUMULATE)
        sums = all(step.kind in summing for steps in outgoing for step in steps)
        small = sum(map(elements, results)) <= max(sum(map(elements, tiles)), _SMALL_SUM)
        is_local = not any(result.partial for result in results)
        return assignment if stays and sums and (small or is_local) else None
