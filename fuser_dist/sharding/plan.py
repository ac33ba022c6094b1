"""Makes every resharding explicit, so that every other node works on its rank's tiles alone."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Rearrange, Retile
from fuser_dist.sharding.assignment import Assignment
from fuser_dist.sharding.contraction import Candidate, Plan, choose
from fuser_dist.sharding.layout import Layout
from fuser_dist.sharding.loops import separate_loops
from fuser_dist.sharding.partial_sums import CAST, is_linear, unreduced
from fuser_dist.sharding.reshard import route
from fuser_dist.sharding.sharding import Piece, Sharding, axes_of
from fuser_dist.sharding.shift import Shift
from fuser_dist.sharding.tiles import TileBuilder, is_slight, sharding_of


@dataclass(frozen=True)
class Planned:
    graph: Graph
    plans: Mapping[Node, Plan]
    """For the nodes of `graph` that had a choice of how to communicate."""


def plan(layout: Layout, scratch: int | None) -> Planned:
    """No contraction holds more than `scratch` bytes of its own, if it can help it."""
    return _Planner(layout, scratch).run()


class _Planner:
    def __init__(self, layout: Layout, scratch: int | None) -> None:
        self._layout, self._strategy, self._scratch = layout, layout.strategy, scratch
        self._graph, self._homes, self._build = layout.shardings.graph, layout.homes, TileBuilder()
        self._plans: dict[Node, Plan] = {}
        self._tiles: dict[Value, dict[Sharding, Value]] = {}
        is_free = layout.strategy == "auto"
        self._unreduced = unreduced(self._graph, layout.assignments) if is_free else {}
        self._shares: dict[Value, Value] = {}
        """This rank's, of the values that are unreduced."""

    def run(self) -> Planned:
        graph, layout = self._graph, self._layout
        inputs = [self._build.tile(x.name, x.dtype, self._homes[x]) for x in graph.inputs]
        for value, tile in zip(graph.inputs, inputs, strict=True):
            self._keep(value, tile)
        for node in layout.forward:
            self._place(node)
        self._forget_gathered(inputs)
        for node in graph.nodes:
            if node not in layout.forward:
                self._place(node)
        outputs = list(map(self._fetch, graph.outputs, map(layout.effective, layout.outputs)))
        planned = separate_loops(self._build.finish(inputs, outputs))
        return Planned(planned, {n: p for n, p in self._plans.items() if n in planned.positions})

    def _place(self, node: Node) -> None:
        self._build.source, layout = node.source, self._layout
        if pin := layout.shardings.pins.get(node):
            tile, result = self._fetch(node.operands[0], layout.effective(pin.operand)), node.result
            if isinstance(node.op, Retile):
                sharding = layout.effective(pin.result)
                tile = self._build.emit(node.op, [tile], result.name, result.dtype, sharding)
            self._keep(result, tile)
            return
        if node.results[0] in self._unreduced:
            self._shares[node.result] = self._share(node)
            self._keep(node.result, self._shares[node.result])
            return
        assignment, plan = layout.assignments[node], None
        if node in layout.contested:
            plan = self._choose(node)
            assignment = Assignment(assignment.site, plan.choice.assignment.tilings)
        stream = plan.choice.stream if plan else None
        in_panels = stream is not None and stream.style != "chunks"
        local = self._emit(assignment, shared=not in_panels or self._has_like_reader(assignment))
        if plan:
            self._plans[local] = plan
        for value, tile in zip(node.results, local.results, strict=True):
            self._keep(value, tile)

    def _choose(self, node: Node) -> Plan:
        """A node that has moved with its region counts on its neighbours, so it keeps its place."""
        layout = self._layout
        contraction = layout.contraction(node, self._homes, self._tiles)
        candidates = layout.candidates(contraction)
        if node in layout.moved and self._strategy == "auto":
            plain = Candidate(contraction, layout.assignments[node])
            own = sorted([plain, *plain.streamed()], key=lambda each: (each.time, each.scratch))
            choice = choose(own, self._strategy, self._scratch).choice
            if self._scratch is None or choice.scratch <= self._scratch:
                return Plan(choice, candidates, "the fastest together with its neighbours")
        return choose(candidates, self._strategy, self._scratch)

    def _has_like_reader(self, assignment: Assignment) -> bool:
        """An operand that passes through a loop in panels is only put together for another node
        that wants it so, and if memory allows."""
        node, layout = assignment.site.node, self._layout
        return self._scratch is None and any(
            (value, sharding) in layout.assignments[user].layouts
            for value, sharding in assignment.layouts[: len(node.operands)]
            if sharding not in self._tiles[value]
            for user in self._graph.users[value]
            if user is not node and user in layout.assignments
            if (user in layout.forward) == (node in layout.forward)
        )

    def _share(self, node: Node) -> Value:
        """Shares keep the dtype in which they were made, and would each have travelled."""
        if not is_linear(node):
            return self._emit(self._layout.assignments[node]).result
        shares = [self._shares[x] for x in node.operands]
        if node.op == CAST:
            return shares[0]
        dtype = torch.promote_types(shares[0].dtype, shares[-1].dtype)
        shares = [self._build.cast(x, dtype) for x in shares]
        sharding = self._unreduced[node.result]
        return self._build.emit(node.op, shares, node.result.name, dtype, sharding)

    def _emit(self, assignment: Assignment, shared: bool = True) -> Node:
        node, dim = assignment.site.node, assignment.site.shifted
        op, wanted = node.op, [assignment.operand(i) for i in range(len(node.operands))]
        if dim is not None and dim in assignment.tilings:
            op = Shift.of(node)
            for index, value in enumerate(node.operands):
                # What every rank has all of, or can make, need not be sent.
                is_whole = not axes_of(self._homes[value].dimensions[dim])
                if is_whole or value in self._layout.shardings.broadcasts:
                    wanted[index] = wanted[index].with_tiling(dim, (Piece(value.shape[dim]),))
        operands = [self._fetch(*each, shared) for each in zip(node.operands, wanted, strict=True)]
        results = [
            self._build.tile(value.name, assignment.result_dtype(index), assignment.result(index))
            for index, value in enumerate(node.results)
        ]
        self._build.source = node.source
        return self._build.add(op, operands, results)

    def _keep(self, value: Value, tile: Value) -> None:
        """Records the first tile of `value`, and one in its home."""
        home = self._homes[value].with_partial(())
        self._tiles[value] = {home: self._build.cast(self._build.reshard(tile, home), value.dtype)}
        if not sharding_of(tile).partial:
            self._tiles[value][sharding_of(tile)] = tile

    def _fetch(self, value: Value, sharding: Sharding, shared: bool = True) -> Value:
        tiles = self._tiles[value]
        if sharding in tiles:
            return tiles[sharding]
        if assignment := self._redone(value, sharding):
            tile = self._emit(assignment, shared).result
        else:
            free = (x for x in tiles if not any(step.group for step in route(x, sharding)))
            tile = self._build.reshard(tiles[next(free, next(iter(tiles)))], sharding)
        if shared:
            tiles[sharding] = tile
        return tile

    def _redone(self, value: Value, sharding: Sharding) -> Assignment | None:
        """A view or a broadcast is made where it is needed, which moves no more than it has."""
        node, shardings = self._graph.producers.get(value), self._layout.shardings
        if node is None or value in self._unreduced:
            return None
        if value in shardings.broadcasts or isinstance(node.op, Rearrange):
            return Assignment.following(shardings.sites[node], value, sharding)
        return None

    def _forget_gathered(self, inputs: Sequence[Value]) -> None:
        """Backward gathers a large value again rather than have it saved in more than one copy."""
        for tiles in self._tiles.values():
            home, *others = tiles
            for sharding in others:
                if set(home.axes) - set(sharding.axes) and not is_slight(tiles[sharding], inputs):
                    del tiles[sharding]
