"""Plans a contraction by enumeration: each mesh axis goes to one of its factors.

The known algorithms fall out. Axes on a free and on a reduced factor give AllGather, a local
product and ReduceScatter; in a loop over one axis' panels that is SUMMA, and with a swizzle a ring.
Axes on a batch factor give two all-to-alls around whole products.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fuser_dist.ir.ops import Contract
from fuser_dist.sharding import cost
from fuser_dist.sharding.assignment import Assignment, Site
from fuser_dist.sharding.cost import Topology, elements
from fuser_dist.sharding.reshard import Kind, Reshard, route
from fuser_dist.sharding.sharding import (
    Axis,
    Piece,
    Sharding,
    Tiling,
    axes_of,
    in_mesh_order,
    subdivide,
)
from host_ir.integers import Variable

STRATEGIES = ("auto", "gather", "ring", "broadcast", "all_to_all")
_SLACK_PERCENT = 15
"""The cost model cannot tell plans apart that are nearer than this, so memory decides."""
_STREAMED_PER_STRATEGY = 2
"""How many of each strategy's fastest assignments are also tried in loops."""
_LAYOUTS_OFFERED = 3


@dataclass(frozen=True)
class Contraction:
    """A node that has to communicate, and the shardings around it."""

    site: Site
    operands: tuple[Sharding, ...]
    results: tuple[Sharding, ...]
    at_hand: tuple[frozenset[Sharding], ...]
    """For each operand, the other shardings in which it already exists."""
    trained: bool
    """Whether a backward program will want the operands again."""
    topology: Topology


@dataclass(frozen=True)
class Stream:
    """A loop over chunks of a factor."""

    factor: int
    chunks: int
    style: str
    """`ring` or `broadcast` over one mesh axis' panels, or plain `chunks`."""
    swizzle: Axis | None = None

    def axis(self, name: str) -> Axis:
        return Axis(Variable(name, self.chunks), swizzle=self.swizzle)


@dataclass(frozen=True)
class Candidate:
    """One way to run a contraction, with estimates for the busiest rank."""

    contraction: Contraction
    assignment: Assignment
    stream: Stream | None = None

    @cached_property
    def strategy(self) -> str:
        kinds = {step.kind for step, _ in self._transfers(self.assignment)}
        names = ["all_to_all"] * (Kind.ALL_TO_ALL in kinds)
        if self.stream and self.stream.style != "chunks":
            names.append(self.stream.style)
        elif kinds - {Kind.ALL_TO_ALL}:
            names.append("gather")
        return " + ".join(names) or "local"

    @cached_property
    def bytes_sent(self) -> int:
        return sum(cost.elements_sent(s) * size for s, size in self._transfers(self.assignment))

    @cached_property
    def scratch(self) -> int:
        """The bytes that it holds beside the operands and results as they are tiled."""
        total = 0
        for step, size in self._transfers(self._looped):
            larger = max(elements(step.source), elements(step.target))
            if chunk := next((s for s in (step.source, step.target) if s.loop), None):
                larger = elements(chunk) * 2
            staged = step.kind not in (Kind.BROADCAST, Kind.ALL_REDUCE)
            total += larger * size * (1 + staged)
        result = elements(self.assignment.result())
        if self.stream and result > 2 * sum(map(elements, self.contraction.operands)):
            # Without this loop, one over rows can keep so large a result from being stored.
            total += result * self.assignment.result_dtype().itemsize
        return total + self._accumulator_bytes

    @cached_property
    def time(self) -> int:
        """Picoseconds. In training it includes the operands' second trip, in backward."""
        compute = cost.compute_time(self.assignment)
        looped = [step for step, _ in self._transfers(self._looped) if _in_loop(step)]
        hidden = exposed = 0
        for step, size in self._transfers(self.assignment):
            group = [axis.number for axis in step.group if axis.number is not None]
            chunked = [
                s for s in looped if step.source == s.source or step.target.axes == s.target.axes
            ]
            on_rings = cost.runs_on_rings(chunked[0] if chunked else step)
            nbytes = cost.elements_sent(step) * size
            traffic = self.contraction.topology.traffic_time(nbytes, group, on_rings)
            if self.contraction.trained and step.kind is not Kind.ALL_TO_ALL:
                traffic = traffic * 3 // 2
            compute += cost.packing_time(step, size)
            if chunked:
                hidden += traffic
            else:
                exposed += traffic
        if self.stream is None:
            return compute + exposed
        chunks = self.stream.chunks
        compute += cost.memory_time(2 * self._accumulator_bytes * chunks)
        # The shorter stream hides behind the longer but for its first chunk. It still takes
        # multiprocessors and memory bandwidth from the other: half of its time is charged.
        shorter, longer = sorted((compute, hidden))
        latency = cost.LATENCY * len(looped) * (chunks - 1)
        device = longer + shorter // 2 + shorter // (2 * chunks) + latency
        host = (chunks - 1) * sum(map(cost.issue_time, looped))
        return exposed + max(device, host)

    def streamed(self) -> Iterator[Candidate]:
        """The loops that this assignment can run in."""
        site = self.contraction.site
        around = self.contraction.operands + self.contraction.results
        if not isinstance(site.node.op, Contract) or any(each.loop for each in around):
            return
        moves = [(step, site.rule.operands[i]) for i, step in self._incoming(self.assignment)]
        moves += [(step, site.rule.results[i]) for i, step in self._outgoing(self.assignment)]
        panels = [
            (dimensions[side.dim][0], axis)
            for step, dimensions in moves
            if step.kind in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER)
            for side in step.sides
            for axis in axes_of(side.source + side.target)
            if axis in step.group
        ]
        for factor, axis in dict.fromkeys(panels):
            yield replace(self, stream=Stream(factor, axis.size, "ring", axis))
            yield replace(self, stream=Stream(factor, axis.size, "broadcast"))
        if "all_to_all" in self.strategy:
            tile = self.assignment.result().largest_tile
            for (factor,), extent in zip(site.rule.results[0], tile, strict=True):
                # Otherwise a chunk would come from only a few ranks, or go to only a few.
                own = set(axes_of(self.assignment.tilings.get(factor, ())))
                is_even = all(
                    own.issuperset(axes_of(side.source + side.target))
                    for step, dimensions in moves
                    for side in step.sides
                    if dimensions[side.dim] == (factor,)
                )
                if is_even and all((factor,) in dimensions for _, dimensions in moves):
                    for chunks in (2**n for n in range(1, min(extent.bit_length(), 6))):
                        yield replace(self, stream=Stream(factor, chunks, "chunks"))

    def looped(self, index: str) -> Assignment:
        """The assignment within the loop, whose index has this name."""
        if self.stream is None:
            return self.assignment
        factor, tilings = self.stream.factor, self.assignment.tilings
        tiling = tilings.get(factor, (Piece(self.contraction.site.rule.extents[factor]),))
        chunked = subdivide(tiling, self.stream.axis(index))
        return Assignment(self.contraction.site, {**tilings, factor: chunked})

    @cached_property
    def _looped(self) -> Assignment:
        return self.looped("step")

    @property
    def _accumulator_bytes(self) -> int:
        result = route(self._looped.result(), self.contraction.results[0])
        width = max(self.contraction.site.node.results[0].dtype.itemsize, 4)
        return sum(elements(s.target) * width for s in result if s.kind is Kind.ACCUMULATE)

    def _incoming(self, assignment: Assignment) -> list[tuple[int, Reshard]]:
        return [
            (index, step)
            for index, source in enumerate(self.contraction.operands)
            if self.assignment.operand(index) not in self.contraction.at_hand[index]
            for step in route(source, assignment.operand(index))
            if step.group
        ]

    def _outgoing(self, assignment: Assignment) -> list[tuple[int, Reshard]]:
        return [
            (index, step)
            for index, target in enumerate(self.contraction.results)
            for step in route(assignment.result(index), target)
            if step.group
        ]

    def _transfers(self, assignment: Assignment) -> list[tuple[Reshard, int]]:
        """Each step that communicates, with the bytes of one of its elements."""
        node = self.contraction.site.node
        return [(s, node.operands[i].dtype.itemsize) for i, s in self._incoming(assignment)] + [
            (s, assignment.result_dtype(i).itemsize) for i, s in self._outgoing(assignment)
        ]

    def __str__(self) -> str:
        tilings = ", ".join(
            str(self.assignment.operand(index)) for index in range(len(self.contraction.operands))
        )
        loop = f" in {self.stream.chunks} steps" if self.stream else ""
        return f"{self.strategy}{loop}, on {tilings}"


@dataclass(frozen=True)
class Plan:
    choice: Candidate
    candidates: Sequence[Candidate]
    """Fastest first."""
    reason: str


def candidates_for(contraction: Contraction) -> list[Candidate]:
    """The plans worth comparing, fastest first."""
    plain = [Candidate(contraction, assignment) for assignment in _assignments(contraction)]
    plain.sort(key=lambda candidate: (candidate.strategy, candidate.time))
    kept = [
        candidate
        for _, alike in itertools.groupby(plain, key=lambda candidate: candidate.strategy)
        for candidate in itertools.islice(alike, _STREAMED_PER_STRATEGY)
    ]
    kept += [streamed for candidate in kept for streamed in candidate.streamed()]
    return sorted(kept, key=lambda candidate: (candidate.time, candidate.scratch))


def layouts_for(contraction: Contraction) -> list[Assignment]:
    """The best assignments for a node whose neighbours would follow it.

    The axes that do not already suit it all go to one factor, with the smallest tiles first.
    """
    site = contraction.site
    shardings = contraction.operands + contraction.results
    offers = [
        site.offers(sharding, dimensions)
        for sharding, (_, dimensions) in zip(shardings, site.operands + site.results, strict=True)
        if sharding.axes
    ]
    settled = set.intersection(*map(set, offers)) if offers else set()
    found = [
        assignment
        for assignment in _assignments(contraction)
        if len(assignment.tilings.items() - settled) == 1
        and settled <= assignment.tilings.items()
        and not assignment.result().partial
    ]

    def size(assignment: Assignment) -> int:
        return sum(elements(sharding) * x.dtype.itemsize for x, sharding in assignment.layouts)

    return sorted(found, key=size)[:_LAYOUTS_OFFERED]


def choose(candidates: Sequence[Candidate], strategy: str, scratch: int | None) -> Plan:
    """The fastest of the strategy's plans that holds at most `scratch`, else the leanest."""
    allowed, reason = candidates, "the fastest"
    if strategy != "auto" and isinstance(candidates[0].contraction.site.node.op, Contract):
        pure = [candidate for candidate in candidates if candidate.strategy == strategy]
        mixed = [candidate for candidate in candidates if strategy in candidate.strategy]
        allowed = pure or mixed or candidates
        reason += f" with {strategy}" if pure or mixed else f"; none uses {strategy}"
    fitting = [c for c in allowed if scratch is None or c.scratch <= scratch]
    near = [
        c
        for c in fitting
        if c.time * 100 <= fitting[0].time * (100 + _SLACK_PERCENT)
        and c.bytes_sent <= fitting[0].bytes_sent
    ]
    choice = min(near or allowed, key=lambda candidate: candidate.scratch)
    if not fitting or fitting[0] is not allowed[0]:
        reason += " that fits the memory limit"
    if fitting and choice is not fitting[0]:
        reason = f"the leanest within {_SLACK_PERCENT}% of {reason}"
    return Plan(choice, candidates, reason)


def _assignments(contraction: Contraction) -> Iterator[Assignment]:
    """Every way to give each axis that splits an operand or a result to a factor."""
    site = contraction.site
    shardings = contraction.operands + contraction.results
    offers = [
        offer
        for sharding, (_, dimensions) in zip(shardings, site.operands + site.results, strict=True)
        for offer in site.offers(sharding, dimensions)
    ]

    def tiling(factor: int, axes: Sequence[Axis]) -> Tiling:
        """Refines a tiling that the factor has somewhere, so that less has to move."""
        known = [t for f, t in offers if f == factor and set(axes_of(t)) <= set(axes)]
        tiling = max(known, key=lambda t: len(axes_of(t)), default=(Piece(extents[factor]),))
        for axis in axes:
            if axis not in axes_of(tiling):
                tiling = subdivide(tiling, axis)
        return tiling

    extents = site.rule.extents
    loops = [sharding.loop for sharding in shardings if sharding.loop]
    spatial = {axis for sharding in shardings for axis in sharding.axes if not axis.is_loop}
    axes = in_mesh_order([*spatial, *loops[:1]])
    factors = [factor for factor in range(len(extents)) if factor not in site.rule.whole]
    for choice in itertools.product(factors, repeat=len(axes) if factors else 0):
        taken = {f: [a for a, g in zip(axes, choice, strict=True) if g == f] for f in choice}
        yield Assignment(site, {factor: tiling(factor, over) for factor, over in taken.items()})


def _in_loop(step: Reshard) -> bool:
    return bool(step.source.loop or step.target.loop)
