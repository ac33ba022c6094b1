"""Makes every resharding explicit, so that every other node works on its rank's tiles alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange, Reshape
from fuser_dist.sharding.assignment import Assignment, Site
from fuser_dist.sharding.constrain import Constrain
from fuser_dist.sharding.contraction import Candidate, Contraction, Plan, candidates_for, choose
from fuser_dist.sharding.cost import Topology, elements
from fuser_dist.sharding.loops import separate_loops
from fuser_dist.sharding.propagate import Shardings
from fuser_dist.sharding.reshard import Kind, route
from fuser_dist.sharding.sharding import Sharding, mesh_axes
from fuser_dist.sharding.tiles import TileBuilder, sharding_of

_SMALL_SUM = 1 << 20
"""Partial results of at most this many elements are all-reduced without looking for better."""


@dataclass(frozen=True)
class Planned:
    graph: Graph
    plans: Mapping[Node, Plan]
    """For the nodes of `graph` that had a choice of how to communicate."""


@dataclass
class Planner:
    """Plans one graph, as often as it takes to find plans that fit in memory."""

    shardings: Shardings
    outputs: Sequence[Sharding]
    forward_outputs: int
    """How many of the graph's outputs are not gradients."""
    topology: Topology
    strategy: str
    _candidates: dict[object, list[Candidate]] = field(default_factory=dict)

    def plan(self, scratch: int | None) -> Planned:
        """No contraction holds more than `scratch` bytes of its own, if it can help it."""
        graph = self.shardings.graph
        self._scratch, self._build = scratch, TileBuilder()
        self._plans: dict[Node, Plan] = {}
        self._tiles: dict[Value, dict[Sharding, Value]] = {}
        inputs = [self._build.tile(x.name, x.dtype, self._wanted(x)) for x in graph.inputs]
        for value, tile in zip(graph.inputs, inputs, strict=True):
            self._keep(value, tile)

        forward = graph.cone(graph.outputs[: self.forward_outputs] + graph.assertions)
        for node in forward.nodes:
            self._place(node, trained=len(graph.outputs) > self.forward_outputs)
        self._forget_gathered()
        for node in graph.nodes:
            if node not in forward.positions:
                self._place(node, trained=False)

        wanted = map(self._effective, self.outputs)
        outputs = list(map(self._fetch, graph.outputs, wanted))
        planned = separate_loops(self._build.finish(inputs, outputs))
        return Planned(planned, {n: p for n, p in self._plans.items() if n in planned.positions})

    def _place(self, node: Node, trained: bool) -> None:
        self._build.source = node.source
        if isinstance(node.op, Constrain):
            self._tiles[node.result] = {}
            self._keep(node.result, self._fetch(node.operands[0], self._wanted(node.result)))
            return
        site = self.shardings.sites[node]
        assignment = self._obvious(site)
        plan = None
        if assignment is None:
            plan = choose(self._compare(site, trained), self.strategy, self._scratch)
            assignment = Assignment(site, plan.choice.assignment.tilings)
        # An operand that passes through a loop in panels is never whole, so it cannot be shared.
        stream = plan.choice.stream if plan else None
        local = self._emit(assignment, shared=not stream or stream.style == "chunks")
        if plan:
            self._plans[local] = plan
        for value, tile in zip(node.results, local.results, strict=True):
            self._keep(value, tile)

    def _obvious(self, site: Site) -> Assignment | None:
        """The assignment of a node that has no real choice."""
        node = site.node
        assignment = self.shardings.local(node)
        if assignment is not None:
            axes = [axis for axis in mesh_axes(self.topology.mesh) if axis.size == 1]
            tilings = assignment.tilings.items()
            return Assignment(
                site, {f: Sharding((t,)).without(axes).dimensions[0] for f, t in tilings}
            )
        offers = [o for x, dims in site.operands for o in site.offers(self._wanted(x), dims)]
        assignment = Assignment.first_come(site, offers)
        operands = [assignment.operand(index) for index in range(len(node.operands))]
        results = [assignment.result(index) for index in range(len(node.results))]
        incoming = map(route, map(self._wanted, node.operands), operands)
        outgoing = map(route, results, map(self._wanted, node.results))
        stays = all(step.kind is Kind.SLICE for steps in incoming for step in steps)
        summing = (Kind.SLICE, Kind.ALL_REDUCE, Kind.ACCUMULATE)
        sums = all(step.kind in summing for steps in outgoing for step in steps)
        small = sum(map(elements, results)) <= max(sum(map(elements, operands)), _SMALL_SUM)
        is_local = not any(result.partial for result in results)
        return assignment if stays and sums and (small or is_local) else None

    def _compare(self, site: Site, trained: bool) -> list[Candidate]:
        node = site.node
        operands = tuple(map(self._wanted, node.operands))
        results = tuple(map(self._wanted, node.results))
        at_hand = tuple(frozenset(self._tiles[value]) for value in node.operands)
        dtypes = tuple(value.dtype for value in node.operands + node.results)
        key = (type(node.op), site.rule, dtypes, operands, results, at_hand, trained)
        if key not in self._candidates:
            contraction = Contraction(site, operands, results, at_hand, trained, self.topology)
            self._candidates[key] = candidates_for(contraction)
        return self._candidates[key]

    def _emit(self, assignment: Assignment, shared: bool = True) -> Node:
        node = assignment.site.node
        operands = [
            self._fetch(value, assignment.operand(index), shared)
            for index, value in enumerate(node.operands)
        ]
        results = [
            self._build.tile(value.name, assignment.result_dtype(index), assignment.result(index))
            for index, value in enumerate(node.results)
        ]
        self._build.source = node.source
        return self._build.add(node.op, operands, results)

    def _keep(self, value: Value, tile: Value) -> None:
        """Records a tile of `value`. Others come from the first that is recorded."""
        tiles = self._tiles.setdefault(value, {})
        home = self._wanted(value).with_partial(())
        tiles[home] = self._build.cast(self._build.reshard(tile, home), value.dtype)
        if not sharding_of(tile).partial:
            tiles[sharding_of(tile)] = tile

    def _fetch(self, value: Value, sharding: Sharding, shared: bool = True) -> Value:
        tiles = self._tiles[value]
        if sharding in tiles:
            return tiles[sharding]
        if assignment := self._redone(value, sharding):
            tile = self._emit(assignment, shared).result
        else:
            free = (
                t for s, t in tiles.items() if not any(step.group for step in route(s, sharding))
            )
            tile = self._build.reshard(next(free, next(iter(tiles.values()))), sharding)
        if shared:
            tiles[sharding] = tile
        return tile

    def _redone(self, value: Value, sharding: Sharding) -> Assignment | None:
        """How to compute `value` again in `sharding`, where that moves no more than resharding it.

        A broadcast is made where it is needed. And three projections of one tensor, as for
        attention, reshard that tensor once.
        """
        node = self.shardings.graph.producers.get(value)
        if node is None or len(node.results) > 1:
            return None
        site = self.shardings.sites[node]
        assignment = Assignment.first_come(site, site.offers(sharding, site.rule.results[0]))
        if assignment.result() != sharding:
            return None
        if value in self.shardings.broadcasts or isinstance(node.op, Rearrange):
            return assignment
        return assignment if self._is_projection(assignment) else None

    def _is_projection(self, assignment: Assignment) -> bool:
        """Whether a result comes, by local steps, from one of several products of one tensor."""
        node, graph = assignment.site.node, self.shardings.graph
        tiled = [
            index
            for index, operand in enumerate(node.operands)
            if self._wanted(operand).axes and operand not in self.shardings.broadcasts
        ]
        if len(tiled) != 1 or not self.shardings.local(node):
            return False
        operand, sharding = node.operands[tiled[0]], assignment.operand(tiled[0])
        if (
            not set(sharding.axes)
            == set(assignment.result().axes)
            == set(self._wanted(operand).axes)
        ):
            return False
        if isinstance(node.op, Contract):
            products = [
                user.result for user in graph.users[operand] if isinstance(user.op, Contract)
            ]
            return 2 * operand.type.nbytes <= sum(x.type.nbytes for x in products)
        maker = graph.producers.get(operand)
        if (
            not maker
            or len(maker.results) > 1
            or not isinstance(node.op, Elementwise | Rearrange | Reshape)
        ):
            return False
        site = self.shardings.sites[maker]
        earlier = Assignment.first_come(site, site.offers(sharding, site.rule.results[0]))
        return earlier.result() == sharding and self._is_projection(earlier)

    def _forget_gathered(self) -> None:
        """Backward gathers a value again rather than have it saved in more than one copy."""
        for tiles in self._tiles.values():
            home, *others = tiles
            for sharding in others:
                if set(home.axes) - set(sharding.axes):
                    del tiles[sharding]

    def _wanted(self, value: Value) -> Sharding:
        return self._effective(self.shardings.of[value])

    def _effective(self, sharding: Sharding) -> Sharding:
        """An axis of one rank splits nothing; it only names a placement of the outputs."""
        idle = [axis for axis in sharding.axes + sharding.partial if axis.size == 1]
        return sharding.without(idle) if idle else sharding
