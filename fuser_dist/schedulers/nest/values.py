"""A segment's values at one position of its loops: loaded, computed lane by lane, and stored."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch

from fuser_dist.ir.dtypes import HALVES, widened
from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Accumulate, Concat, Elementwise, Full, Iota, Take
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.elementwise import (
    already_rounded,
    constant,
    constant_reciprocals,
    elementwise,
)
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert, lift, select
from fuser_dist.kernel.grid import ATOMICS
from fuser_dist.kernel.threads import CheckIndex
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.bounds import Bounds, bounds_in, narrowed_nodes
from fuser_dist.schedulers.nest.domain import Use
from fuser_dist.schedulers.nest.draws import WORDS, shared_draws
from fuser_dist.schedulers.nest.indexer import Indexer, Indices, Vectors, zero
from fuser_dist.schedulers.nest.ops import Scatter
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.staging import Stage
from fuser_dist.schedulers.nest.steady import steady_parts


@dataclass(frozen=True)
class Position:
    """A vector's indices, and the registers that hold what has been loaded for it."""

    indices: Indices
    step: Expression = field(default_factory=lambda: lift(0))
    loaded: Mapping[Use, Buffer] = field(default_factory=dict)
    exists: Expression = field(default_factory=lambda: lift(True))
    """If not, the indices are those of the nearest vector that does."""
    known: Mapping[Use, Buffer] = field(default_factory=dict)
    """What was computed once for its whole row, and its running sums."""


class Values:
    def __init__(
        self, build: KernelBuilder, space: Space, indexer: Indexer, vectors: Vectors
    ) -> None:
        self.totals: dict[Value, Buffer] = {}
        """The results of the reductions that are done."""
        self.stage: Stage | None = None
        self._build, self._space, self._indexer, self._vectors = build, space, indexer, vectors
        self._domain, self._producers = space.domain, space.domain.graph.producers
        self._rounded = already_rounded(space.domain.graph)
        self._reciprocals = constant_reciprocals(space.domain.graph)
        self._bounds = bounds_in(space.domain.graph)
        self._narrowed = narrowed_nodes(space.domain.graph, self._bounds)
        self._scalars: dict[tuple[Node, str], Expression] = {}
        self._draws = shared_draws(space, vectors)
        self._constants = {
            node.result: constant(build, node)
            for node in space.domain.graph.nodes
            if isinstance(node.op, Full)
        }

    def registers(
        self, roots: Sequence[Use], steps: int, known: Collection[Use] = ()
    ) -> dict[Use, Buffer]:
        """For all that `roots` read and that can be loaded a vector at a time. Alternatives, such
        as the two halves of a rolled tensor, share theirs."""
        groups: list[list[Use]] = []
        for use in self._domain.cone(roots, known):
            access = self._space.reads.get(use)
            if not access or not access.tensor or use in known:
                continue
            if group := next((each for each in groups if self._can_join(access, each)), None):
                group.append(use)
            elif not access.indexed or self._looks_up_vectors(use):
                groups.append([use])
        found: dict[Use, Buffer] = {}
        for group in groups:
            value, lanes = group[0].value, self._lanes(self._space.reads[group[0]])
            registers = self._build.registers(f"{value.name}_in", value.dtype, steps * lanes)
            found |= dict.fromkeys(group, registers)
        return found

    def load(self, at: Position) -> None:
        groups: dict[Buffer, list[Use]] = {}
        for use, registers in at.loaded.items():
            groups.setdefault(registers, []).append(use)
        for registers, group in groups.items():
            accesses = [self._space.reads[each] for each in group]
            use, access = group[0], accesses[0]
            start = at.step * self._lanes(access)
            if self.stage and self._is_staged(access):
                with self._build.loop("i", self._vectors.width, unroll=True) as lane:
                    element = self.stage.element(access, at.indices, lane)
                    self._build.assign(registers[start + lane], element)
                continue
            if not access.indexed:
                self._indexer.load(accesses, registers, start, at.indices, self._vectors)
                continue
            exists = self._indexer.is_within(access.ranges, at.indices, self._vectors)
            indices = [
                select(exists, x, 0) for x in self.compute(self._domain.operands(use), at, 0)
            ]
            with self._looked_up(self._producers[use.value], indices) as within:
                self._indexer.load(accesses, registers, start, at.indices, self._vectors, within)
            with (
                self._build.otherwise(),
                self._build.loop("i", self._lanes(access), unroll=True) as lane,
            ):
                self._build.assign(registers[start + lane], zero(registers.dtype))

    def compute(self, roots: Sequence[Use], at: Position, lane: Operand) -> list[Expression]:
        """One lane of each root, in its compute type or, for a small integer, in 32 bits."""
        found: dict[Use, Expression] = {}
        for use in self._domain.cone(roots, at.known):
            is_known = self._domain.is_total(use.value) or use in at.known
            operands = [] if is_known else [found[x] for x in self._domain.operands(use)]
            found[use] = self._element(use, operands, at, lift(lane))
        return [found[root] for root in roots]

    def vectors(self, roots: Sequence[Use], at: Position) -> list[Buffer]:
        """All lanes of each root."""
        axis, width = self._vectors.axis, self._vectors.width
        if axis is None or axis not in at.indices or width == 1:
            return self._lanes_of(roots, at, 1)
        have_lanes = any(x.size != 1 for x in (*self.totals.values(), *at.known.values()))
        shared = steady_parts(self._space, roots, [axis], at.known, have_lanes)
        known = dict(zip(shared, self._lanes_of(shared, at, 1), strict=True))
        return self._lanes_of(roots, replace(at, known={**at.known, **known}), width)

    def once_for_row(
        self, roots: Sequence[Use], at: Position, inner: Sequence[int]
    ) -> dict[Use, Buffer]:
        """Adds to what is known `at` the outer indices, which is the same along the inner axes."""
        wanted = steady_parts(self._space, roots, inner, at.known)
        at = replace(at, loaded=self.registers(wanted, 1, at.known))
        self.load(at)
        return {**at.known, **dict(zip(wanted, self.vectors(wanted, at), strict=True))}

    def stored(self, output: Value) -> list[Use]:
        """What must be computed to store an output: itself, a scatter's items and indices, or the
        operand of a cast that the store does anyway."""
        use, node = self._domain.use(output), self._producers[output]
        is_rounding = node.op == Elementwise("cast") and node.operands[0].dtype == torch.float32
        if isinstance(node.op, Scatter) or (is_rounding and output.dtype in HALVES):
            return self._domain.operands(use)
        return [use]

    def roots(self, outputs: Sequence[Value]) -> list[Use]:
        return list(dict.fromkeys(use for output in outputs for use in self.stored(output)))

    def store_once(self, outputs: Sequence[Value], indices: Indices) -> None:
        """Loads for the outputs, computes and stores them, outside the passes over a row."""
        roots = self.roots(outputs)
        at = Position(indices, loaded=self.registers(roots, 1))
        self.load(at)
        vectors = dict(zip(roots, self.vectors(roots, at), strict=True))
        for output in outputs:
            self.store(output, vectors, at)

    def store(self, output: Value, vectors: Mapping[Use, Buffer], at: Position) -> None:
        access, node = self._space.writes[output], self._producers[output]
        items, *indices = (vectors[use] for use in self.stored(output))
        if self.stage and self._is_staged(access):
            with self._build.loop("i", self._vectors.width, unroll=True) as lane:
                self._build.assign(
                    self.stage.element(access, at.indices, lane), convert(items[lane], output.dtype)
                )
        elif not indices:
            self._indexer.store(access, items, at.indices, self._vectors)
        elif access.is_vector(self._vectors.axis, self._vectors.width) and not any(
            map(self._varies, self.stored(output)[1:])
        ):
            with self._looked_up(node, [index[0] for index in indices]) as within:
                self._scatter(node, items, at.indices, self._vectors, within)
        else:
            with (
                self._build.loop("i", self._vectors.width, unroll=True) as lane,
                self._looked_up(node, [index[lane] for index in indices]) as within,
            ):
                item = self._build.registers("item", items.dtype, 1)
                self._build.assign(item[0], items[lane])
                self._scatter(
                    node, item, self._vectors.shifted(at.indices, lane), Vectors(None, 1), within
                )

    def _lanes_of(self, roots: Sequence[Use], at: Position, width: int) -> list[Buffer]:
        build = self._build
        results = [build.registers(f"{x.name}_out", widened(x.dtype), width) for x, _ in roots]
        with build.loop("i", width, unroll=True) as lane:
            for registers, value in zip(results, self.compute(roots, at, lane), strict=True):
                build.assign(registers[lane], convert(value, registers.dtype))
        return results

    def _scatter(
        self, node: Node, items: Buffer, at: Indices, vectors: Vectors, within: Sequence[Expression]
    ) -> None:
        access = self._space.writes[node.result]
        if isinstance(node.op, Accumulate):
            memory = self._indexer.tensors[node.result].at(self._indexer.offset(access, at, within))
            self._build.do(ATOMICS[node.op.operator, items.dtype](vectors.width, memory, items))
        else:
            self._indexer.store(access, items, at, vectors, within)

    def _element(
        self, use: Use, operands: Sequence[Expression], at: Position, lane: Expression
    ) -> Expression:
        build, (value, _) = self._build, use
        type, access = widened(value.dtype), self._space.reads.get(use)
        if (known := self.totals.get(value, at.known.get(use))) is not None:
            return known[lane if known.size != 1 else 0]
        if access and use in at.loaded:
            lanes = self._lanes(access)
            return convert(at.loaded[use][at.step * lanes + (lane if lanes > 1 else 0)], type)
        node = self._narrowed.get(self._producers[value], self._producers[value])
        match node.op:
            case Elementwise() if node in self._reciprocals:
                build.comment(node.source)
                factor = self._scalar(node, "reciprocal", self._reciprocals[node], type)
                return build.let(value.name, operands[0] * factor)
            case Elementwise():
                build.comment(node.source)
                if use in self._draws:
                    operands = [*operands[:-1], self._draw_position(use, at, lane)]
                operands = list(map(convert, operands, (widened(x.dtype) for x in node.operands)))
                return elementwise(build, node, operands, are_rounded=self._rounded)
            case Full():
                return self._constants[value]
            case Iota(start) if access:
                offset = self._indexer.offset(access, self._vectors.shifted(at.indices, lane))
                type = node.result.dtype
                return convert(offset, type) + self._scalar(node, "start", start, type)
            case Concat() if access:
                chosen = convert(operands[-1], type)
                for span, part in zip(access.ranges, operands, strict=True):
                    # Both ends of a pad are one constant.
                    if part is not operands[-1]:
                        is_here = self._indexer.is_within([span], at.indices, self._vectors, lane)
                        chosen = build.let(value.name, select(is_here, convert(part, type), chosen))
                return chosen
            case Take() if access and access.tensor:
                taken = build.variable(value.name, convert(zero(value.dtype), type))
                # A row that does not exist has reduced nothing, so its totals are no indices.
                is_real = at.exists if self._follows_totals(use) else lift(True)
                is_real &= self._indexer.is_within(access.ranges, at.indices, self._vectors, lane)
                with build.when(is_real), self._looked_up(node, operands) as within:
                    offset = self._indexer.offset(
                        access, self._vectors.shifted(at.indices, lane), within
                    )
                    build.assign(taken, convert(self._indexer.tensors[access.tensor][offset], type))
                return taken
        return operands[0]

    def _draw_position(self, use: Use, at: Position, lane: Expression) -> Expression:
        """In a form that shows the compiler which lanes have the same counter."""
        word = lane % WORDS
        first = self._vectors.shifted(at.indices, lane - word)
        return (self._indexer.offset(self._draws[use], first) & -WORDS) | convert(word, torch.int64)

    @contextmanager
    def _looked_up(self, node: Node, indices: Sequence[Expression]) -> Iterator[list[Expression]]:
        """Checks the indices, and is entered with them if they fall in this tile of the table."""
        assert isinstance(node.op, Take | Scatter)
        build, lookup = self._build, node.op.lookup
        table = node.operands[0] if isinstance(node.op, Take) else node.result
        inside, within = lift(True), []
        values = node.operands[-len(indices) :]
        for value, index, extent, start, dim in zip(
            values, indices, lookup.extents, lookup.starts, lookup.indexed, strict=True
        ):
            if not self._bounds[value].is_within(Bounds(0, extent - 1)):
                limit = self._scalar(node, f"limit_{dim}", extent)
                build.do(CheckIndex(convert(index, torch.int64), limit))
            if table.shape[dim] != extent:
                first = self._scalar(node, f"first_{dim}", start)
                index = build.let("row", convert(index, torch.int64) - first)
                rows = self._scalar(node, f"rows_{dim}", table.shape[dim])
                inside &= (index >= 0) & (index < rows)
            within.append(index)
        with build.when(inside):
            yield within

    def _scalar(
        self, node: Node, name: str, value: float, type: torch.dtype = torch.int64
    ) -> Expression:
        """One argument for all passes, so that the compiler can keep what follows from it."""
        if (node, name) not in self._scalars:
            self._scalars[node, name] = self._build.scalar(name, value, type)
        return self._scalars[node, name]

    def _can_join(self, access: Access, group: Sequence[Use]) -> bool:
        others = [self._space.reads[use] for use in group]
        if access.indexed or others[0].indexed or self._is_staged(access):
            return False
        if not all(map(access.is_alternative_to, others)):
            return False
        own, theirs = (self._indexer.piece(each, self._vectors) for each in (access, others[0]))
        return own is not None and own == theirs

    def _looks_up_vectors(self, use: Use) -> bool:
        """Whether all lanes have the same indices, and lie in the same part of a concatenation."""
        axis, width = self._vectors.axis, self._vectors.width
        is_whole = all(each.is_uniform(axis, width) for each in self._space.reads[use].ranges)
        return is_whole and not any(map(self._varies, self._domain.operands(use)))

    def _lanes(self, access: Access) -> int:
        return self._vectors.width if self._vectors.axis in access.strides else 1

    def _varies(self, root: Use) -> bool:
        """Whether it differs between a vector's lanes, or is not known before the passes are."""
        reads = (self._space.reads.get(use) for use in self._domain.cone([root]))
        runs_along = any(access and self._vectors.axis in access.strides for access in reads)
        return runs_along or self._follows_totals(root)

    def _follows_totals(self, root: Use) -> bool:
        domain = self._domain
        return any(domain.is_total(x) or domain.is_scan(x) for x, _ in domain.cone([root]))

    def _is_staged(self, access: Access) -> bool:
        return self.stage is not None and access in self.stage.tiles
