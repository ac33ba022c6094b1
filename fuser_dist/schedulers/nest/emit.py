"""Writes a loop nest: one pass over the inner axes for each level of reductions, and a last one."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace

from fuser_dist.ir.graph import Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, convert, equal, lift
from fuser_dist.kernel.schedule import Schedule
from fuser_dist.schedulers.nest.combine import Accumulator, Team
from fuser_dist.schedulers.nest.domain import Use
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors
from fuser_dist.schedulers.nest.reducers import reducer_for
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.staging import Stage
from fuser_dist.schedulers.nest.tiling import Tiling, positions
from fuser_dist.schedulers.nest.values import Position, Values


def emit(name: str, space: Space, tiling: Tiling) -> Schedule:
    return _Nest(name, space, tiling).schedule()


class _Nest:
    def __init__(self, name: str, space: Space, tiling: Tiling) -> None:
        self._space, self._domain, self._tiling = space, space.domain, tiling
        resident = 2 if tiling.is_cooperative else None
        self._build = build = KernelBuilder(
            f"{name}_{space.domain.graph.outputs[0].name}", tiling.threads, resident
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
        across = space.extents[tiling.outer[-1]] if tiling.staged else 1
        self._groups = (
            positions(space, tiling.outer[:-1], tiling.width) * -(-across // tiling.rows)
            if tiling.staged
            else -(-positions(space, tiling.outer, tiling.width) // tiling.outer_threads)
        )

    def schedule(self) -> Schedule:
        build, tiling, indexer = self._build, self._tiling, self._indexer
        group = convert(self._group, indexer.type)
        if not tiling.staged:
            position = build.let("position", group * tiling.outer_threads + self._team.number)
            exists = build.let("exists", position < indexer.count(tiling.outer, self._vectors))
            self._passes(indexer.indices(position, tiling.outer, self._vectors), exists)
        else:
            across, (along,) = tiling.outer[-1], tiling.inner
            corner = indexer.indices(group, tiling.outer, Vectors(across, tiling.rows))
            column = build.let("corner", convert(self._split, indexer.type) * tiling.columns)
            stage = Stage(build, self._space, tiling, indexer, corner | {along: column})
            self._values.stage = stage
            stage.fill()
            with build.loop("first_row", tiling.rows, 0, tiling.outer_threads) as first:
                row = build.let("row", corner[across] + first + self._team.number)
                self._passes(corner | {across: row}, row < indexer.extents[across])
            stage.drain()
        return build.finish((self._groups * tiling.splits,), tiling.is_cooperative)

    def _passes(self, outer: Indices, exists: Expression) -> None:
        domain, values, tiling = self._domain, self._values, self._tiling
        outputs = [x for x in domain.graph.outputs if domain.is_per_element(x)]
        held = None
        if tiling.is_held:
            roots = [
                *self._roots(outputs),
                *(domain.use(node.operands[0]) for node in domain.reductions),
            ]
            held = self._load(roots, outer, exists, self._split)
        lanes = tiling.width if self._space.along in tiling.outer else 1
        with ExitStack() as later:
            for level in sorted(
                {*domain.reductions.values(), *(domain.levels[x] for x in outputs)}
            ):
                accumulators = [
                    Accumulator(reducer_for(self._build, node), lanes)
                    for node, own in domain.reductions.items()
                    if own == level
                ]
                self._pass(
                    [x for x in outputs if domain.levels[x] == level],
                    accumulators,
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
            self._finish([x for x in domain.graph.outputs if x not in outputs], outer, exists)

    def _pass(
        self,
        outputs: Sequence[Value],
        accumulators: Sequence[Accumulator],
        outer: Indices,
        exists: Expression,
        held: dict[Use, Buffer] | None,
    ) -> None:
        build, tiling = self._build, self._tiling
        reduced = [self._domain.use(each.reducer.node.operands[0]) for each in accumulators]
        roots = list(dict.fromkeys([*self._roots(outputs), *reduced]))
        spans = (self._count + (tiling.span - 1)) // tiling.span
        loop = (
            nullcontext(self._split)
            if held is not None
            else build.loop("span", spans, self._split, self._splits)
        )
        with loop as span:
            loaded = self._load(roots, outer, exists, span) if held is None else held
            with self._steps(outer, exists, span) as at:
                at = replace(at, loaded=loaded)
                vectors = dict(zip(roots, self._values.vectors(roots, at), strict=True))
                for output in outputs:
                    self._values.store(output, vectors, at)
                for accumulator, use in zip(accumulators, reduced, strict=True):
                    with accumulator.each_lane() as lane:
                        own = [lane] if accumulator.lanes > 1 else range(tiling.width)
                        accumulator.add(
                            lane, accumulator.reducer.of([vectors[use][i] for i in own])
                        )

    def _finish(self, outputs: Sequence[Value], outer: Indices, exists: Expression) -> None:
        """One thread of each team stores what has no reduced axis."""
        is_first = equal(self._team.member, 0) & (
            equal(self._split, 0) if self._tiling.is_cooperative else True
        )
        if outputs:
            with self._build.when(exists & is_first):
                roots = self._roots(outputs)
                at = Position(outer, loaded=self._values.registers(roots, 1))
                self._values.load(at)
                vectors = dict(zip(roots, self._values.vectors(roots, at), strict=True))
                for output in outputs:
                    self._values.store(output, vectors, at)

    def _load(
        self, roots: Sequence[Use], outer: Indices, exists: Expression, span: Expression
    ) -> dict[Use, Buffer]:
        """All steps' loads come first, so that they are in flight together."""
        loaded = self._values.registers(roots, self._tiling.steps)
        with self._steps(outer, exists, span) as at:
            self._values.load(replace(at, loaded=loaded))
        return loaded

    @contextmanager
    def _steps(self, outer: Indices, exists: Expression, span: Expression) -> Iterator[Position]:
        build, tiling, indexer = self._build, self._tiling, self._indexer
        with build.loop("step", tiling.steps, unroll=True) as step:
            within = step * tiling.inner_threads + self._team.member
            position = build.let("position", convert(span, indexer.type) * tiling.span + within)
            with build.when(exists & (position < self._count)):
                yield Position(
                    {**outer, **indexer.indices(position, tiling.inner, self._vectors)}, step
                )

    def _roots(self, outputs: Sequence[Value]) -> list[Use]:
        return list(dict.fromkeys(use for output in outputs for use in self._values.stored(output)))
