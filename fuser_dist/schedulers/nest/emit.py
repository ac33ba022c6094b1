"""Writes a loop nest: one pass over the inner axes for each level of reductions, and a last one.

A thread that is past an end loads and computes the nearest position, and keeps nothing of it. With
no branch around them, the compiler starts all of a thread's loads before it waits for one.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from fuser_dist.ir.graph import Node, Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, convert, equal, lift, minimum, select
from fuser_dist.kernel.schedule import Schedule
from fuser_dist.kernel.threads import SyncBlock
from fuser_dist.schedulers.nest.combine import Accumulator, Team
from fuser_dist.schedulers.nest.domain import Use
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors
from fuser_dist.schedulers.nest.reducers import reducer_for
from fuser_dist.schedulers.nest.scans import Scanner
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.staging import Stage
from fuser_dist.schedulers.nest.sums import ColumnSums
from fuser_dist.schedulers.nest.tilings.tiling import Tiling, row_groups
from fuser_dist.schedulers.nest.values import Position, Values

Held = dict[Use, Buffer] | None
"""A row's inputs, if they stay in registers for all of its passes."""


def emit(name: str, space: Space, tiling: Tiling) -> Schedule:
    return _Nest(name, space, tiling).schedule()


class _Nest:
    def __init__(self, name: str, space: Space, tiling: Tiling) -> None:
        self._space, self._domain, self._tiling = space, space.domain, tiling
        self._build = build = KernelBuilder(
            f"{name}_{space.domain.graph.outputs[0].name}", tiling.threads, tiling.resident
        )
        build.comment(tiling)
        self._vectors = Vectors(space.along, tiling.width)
        self._indexer = Indexer(build, space)
        self._values = Values(build, space, self._indexer, self._vectors)
        self._team = Team(build, tiling, reduces_rows=space.along not in tiling.outer)
        is_split = tiling.splits > 1 or not space.reduced
        self._splits = build.scalar("splits", tiling.splits) if is_split else lift(1)
        alone = not tiling.outer
        self._group = build.let("group", 0 if alone else build.block() // self._splits)
        self._split = build.let("split", build.block() if alone else build.block() % self._splits)
        self._count = self._indexer.count(tiling.inner, self._vectors)
        self._known: dict[Use, Buffer] = {}
        """What the passes so far have computed once for the row."""
        self._runs_backwards = False
        self._groups = -(-row_groups(space, tiling) // tiling.turns)
        self._sums = ColumnSums(build, space, tiling, self._indexer) if tiling.shares else None

    def schedule(self) -> Schedule:
        build, tiling, sums = self._build, self._tiling, self._sums
        if sums is None:
            self._rows(self._group, {})
            return build.finish((self._groups * tiling.splits,), tiling.is_cooperative)
        groups = build.scalar("groups", self._groups)
        with build.loop("row_group", groups, sums.share, sums.shares) as group:
            if not tiling.staged:
                sums.prefetch(group + sums.shares, self._team)
            self._rows(group, sums.batch_indices)
            if tiling.staged:
                build.do(SyncBlock())
        sums.finish()
        return build.finish((sums.blocks,), cooperative=True)

    def _rows(self, group: Expression, batch: Indices) -> None:
        """The positions among the outer axes that a block has at one time."""
        build, tiling, indexer = self._build, self._tiling, self._indexer
        group = convert(group, indexer.type)
        if not tiling.staged:
            turns = [self._row(group * tiling.turns + turn, batch) for turn in range(tiling.turns)]
            for outer, exists, held in turns:
                self._passes(outer, exists, held)
            return
        across, (along,) = tiling.outer[-1], tiling.inner
        corner = {**batch, **indexer.indices(group, tiling.outer, Vectors(across, tiling.rows))}
        column = build.let("corner", convert(self._split, indexer.type) * tiling.columns)
        stage = Stage(build, self._space, tiling, indexer, corner | {along: column})
        self._values.stage = stage
        stage.fill()
        with build.loop("first_row", tiling.rows, 0, tiling.outer_threads) as first:
            row = build.let("row", corner[across] + first + self._team.number)
            nearest = build.let("nearest", minimum(row, indexer.extents[across] - 1))
            outer, exists = corner | {across: nearest}, row < indexer.extents[across]
            self._passes(outer, exists, self._held(outer, exists))
        stage.drain()

    def _row(self, group: Expression, batch: Indices) -> tuple[Indices, Expression, Held]:
        """A team's position among a group's: its indices, whether it exists, and its inputs."""
        build, tiling, indexer = self._build, self._tiling, self._indexer
        position = build.let("position", group * tiling.outer_threads + self._team.number)
        count = indexer.count(tiling.outer, self._vectors)
        exists = build.let("exists", position < count)
        nearest = build.let("nearest", minimum(position, count - 1))
        outer = {**batch, **indexer.indices(nearest, tiling.outer, self._vectors)}
        return outer, exists, self._held(outer, exists)

    def _held(self, outer: Indices, exists: Expression) -> Held:
        domain = self._domain
        if not self._tiling.is_held:
            return None
        reductions = *domain.reductions, *domain.column_sums
        roots = [
            *self._values.roots([x for x in domain.graph.outputs if domain.is_per_element(x)]),
            *(domain.use(node.operands[0]) for node in reductions),
        ]
        return self._load(roots, outer, exists, self._split)

    def _passes(self, outer: Indices, exists: Expression, held: Held) -> None:
        domain, values, tiling = self._domain, self._values, self._tiling
        outputs = [x for x in domain.graph.outputs if domain.is_per_element(x)]
        sums = {node: domain.levels[node.operands[0]] for node in domain.column_sums}
        self._known = {}
        values.totals.clear()
        lanes = tiling.width if self._space.along in tiling.outer else 1
        with ExitStack() as later:
            for level in sorted(
                {*domain.reductions.values(), *sums.values(), *(domain.levels[x] for x in outputs)}
            ):
                accumulators = [
                    Accumulator(reducer_for(self._build, node), lanes)
                    for node, own in domain.reductions.items()
                    if own == level
                ]
                self._pass(
                    [x for x in outputs if domain.levels[x] == level],
                    accumulators,
                    [node for node, own in sums.items() if own == level],
                    outer,
                    exists,
                    held,
                )
                self._team.merge(accumulators)
                if accumulators and tiling.splits > 1:
                    later.enter_context(
                        self._team.across_blocks(
                            accumulators, self._group, self._split, self._splits, self._groups
                        )
                    )
                for each in accumulators:
                    values.totals.update(
                        zip(each.reducer.node.results, each.registers, strict=True)
                    )
            others = {*outputs, *domain.per_column}
            self._finish([x for x in domain.graph.outputs if x not in others], outer, exists)

    def _pass(
        self,
        outputs: Sequence[Value],
        accumulators: Sequence[Accumulator],
        sums: Sequence[Node],
        outer: Indices,
        exists: Expression,
        held: Held,
    ) -> None:
        build, tiling = self._build, self._tiling
        reduced = [self._domain.use(each.reducer.node.operands[0]) for each in accumulators]
        summed = {node: self._domain.use(node.operands[0]) for node in sums}
        roots = list(dict.fromkeys([*self._values.roots(outputs), *reduced, *summed.values()]))
        self._known = self._values.once_for_row(
            roots, Position(outer, exists=exists, known=self._known), tiling.inner
        )
        scanners = self._scanners(roots)
        with self._spans(is_held=held is not None) as span:
            loaded = self._load(roots, outer, exists, span) if held is None else held
            with self._steps(outer, exists, span) as at:
                at = replace(at, loaded=loaded, known=self._known)
                for use, scanner in scanners.items():
                    (elements,) = self._values.vectors(self._domain.operands(use), at)
                    at = replace(at, known={**at.known, use: scanner.step(elements, at.exists)})
                vectors = dict(zip(roots, self._values.vectors(roots, at), strict=True))
                with build.when(at.exists):
                    for output in outputs:
                        self._values.store(output, vectors, at)
                    for node, use in summed.items():
                        assert self._sums
                        self._sums.add(node, vectors[use], at.step)
                    for accumulator, use in zip(accumulators, reduced, strict=True):
                        self._accumulate(accumulator, vectors[use], at.indices)

    @contextmanager
    def _spans(self, is_held: bool) -> Iterator[Expression]:
        """A pass starts where the last one ended, since the cache still has what lies there."""
        if is_held:
            yield self._split
            return
        spans = (self._count + (self._tiling.span - 1)) // self._tiling.span
        with self._build.loop("span", spans, self._split, self._splits) as span:
            yield self._build.let("span", spans - 1 - span) if self._runs_backwards else span
        self._runs_backwards = not (self._runs_backwards or self._domain.scans)

    def _scanners(self, roots: Sequence[Use]) -> dict[Use, Scanner]:
        domain, space = self._domain, self._space
        vectors = self._tiling.width, space.along in space.reduced
        return {
            use: Scanner(self._build, domain.graph.producers[use.value], self._team, *vectors)
            for use in domain.cone(roots)
            if domain.is_scan(use.value)
        }

    def _accumulate(self, accumulator: Accumulator, elements: Buffer, at: Indices) -> None:
        build, width = self._build, self._tiling.width
        if accumulator.lanes > 1:
            accumulator.take_one_each(elements)
            return
        is_whole = lift(True)
        if self._space.skew:
            first, last = (self._indexer.exists(at, self._vectors, i) for i in (0, width - 1))
            is_whole = first & last
        with build.when(is_whole):
            accumulator.take([elements[i] for i in range(width)])
        if self._space.skew:
            with (
                build.otherwise(),
                build.loop("i", width, unroll=True) as lane,
                build.when(self._indexer.exists(at, self._vectors, lane)),
            ):
                accumulator.take([elements[lane]])

    def _finish(self, outputs: Sequence[Value], outer: Indices, exists: Expression) -> None:
        """One thread of each team stores what has no reduced axis."""
        is_first = equal(self._team.member, 0) & (
            equal(self._split, 0) if self._tiling.is_cooperative else True
        )
        if outputs:
            with self._build.when(exists & is_first):
                self._values.store_once(outputs, outer)

    def _load(
        self, roots: Sequence[Use], outer: Indices, exists: Expression, span: Expression
    ) -> dict[Use, Buffer]:
        """All steps' loads come first, so that they are in flight together."""
        loaded = self._values.registers(roots, self._tiling.steps)
        for uses in self._values.rounds(loaded):
            with self._steps(outer, exists, span) as at:
                self._values.load(replace(at, loaded=loaded), uses)
        return loaded

    @contextmanager
    def _steps(self, outer: Indices, exists: Expression, span: Expression) -> Iterator[Position]:
        build, tiling, indexer = self._build, self._tiling, self._indexer
        with build.loop("step", tiling.steps, unroll=True) as step:
            within = step * tiling.inner_threads + self._team.member
            position = build.let("position", convert(span, indexer.type) * tiling.span + within)
            # Where the steps just cover a row, only the last one can pass its end.
            is_covered = tiling.is_held and tiling.splits == 1 and bool(self._space.reduced)
            is_early = step < tiling.steps - 1 if is_covered else lift(False)
            nearest = select(is_early, position, minimum(position, self._count - 1))
            if any(scan.is_reversed for scan in self._domain.scans):
                nearest = self._count - 1 - nearest
            inner = indexer.indices(build.let("nearest", nearest), tiling.inner, self._vectors)
            is_within = is_early | (position < self._count)
            yield Position(indexer.aligned({**outer, **inner}), step, exists=exists & is_within)
