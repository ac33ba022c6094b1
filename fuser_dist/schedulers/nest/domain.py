"""The loops of a segment: one axis for each set of dimensions that run together."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Elementwise, Iota, Rearrange, Reshape, Slice, Take
from fuser_dist.schedulers.axes import Axes, Dimension
from fuser_dist.schedulers.nest.affine import ZERO, Index, SplitNeeded, reshaped, row_major, runs
from fuser_dist.schedulers.nest.ops import (
    Reduction,
    Reindexing,
    Scatter,
    check_ops,
    iterated_operands,
    reductions_in,
)
from fuser_dist.schedulers.scheduler import Refused

_MOST_REPEATS = 8
"""At how many indices one kernel may read a value, through slices and concatenations."""
_MOST_REPEATED_OPS = 16


class Use(NamedTuple):
    """One element of a value. An index may lie outside the part of a concatenation, and what is
    computed from that is never selected."""

    value: Value
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Domain:
    graph: Graph
    extents: tuple[int, ...]
    reduced: frozenset[int]
    _axes: Axes
    _indices: Mapping[Dimension, Index]

    def use(self, value: Value) -> Use:
        """Of a value that the loops run over: an output, or the operand of a reduction."""
        found = (self._indices.get(self._axes.find((value, d)), ZERO) for d in range(value.ndim))
        return Use(value, tuple(found))

    def axes_of(self, value: Value) -> list[int]:
        return [axis for index in self.use(value).indices for axis in index.axes]

    def operands(self, use: Use) -> list[Use]:
        """What one element of a value is computed from, tables aside."""
        value, indices = use
        if (node := self.graph.producers.get(value)) is None:
            return []
        match node.op:
            case Rearrange(dims):
                (x,) = node.operands
                own = (indices[dims.index(d)] if d in dims else ZERO for d in range(x.ndim))
                return [Use(x, tuple(own))]
            case Reshape():
                return [self._reshaped(use, node.operands[0])]
            case Slice(dim, start, _, step):
                return [_moved(use, node.operands[0], dim, step, start)]
            case Concat(dim):
                parts = zip(node.operands, node.op.spans(node), strict=True)
                return [_moved(use, x, dim, 1, -start) for x, (start, _) in parts]
        if isinstance(node.op, Scatter) or node in self.reductions:
            return list(map(self.use, iterated_operands(node)))
        if isinstance(node.op, Reduction):  # Of extents of 1.
            kept, (x,) = iter(indices), node.operands
            return [Use(x, tuple(ZERO if d in node.op.dims else next(kept) for d in range(x.ndim)))]
        return [Use(x, indices) for x in iterated_operands(node)]

    def cone(self, roots: Iterable[Use]) -> list[Use]:
        """Operands first, and no further back than the results of reductions."""
        found = dict.fromkeys(roots)
        pending, counts = list(found), Counter[Value]()
        while pending:
            use = pending.pop()
            counts[use.value] += use.value.ndim > 0
            if counts[use.value] > _MOST_REPEATS and self.reindexes:
                raise Refused(f"{use.value} would be read at too many places")
            for operand in () if self.is_total(use.value) else self.operands(use):
                if operand not in found:
                    found[operand] = None
                    pending.append(operand)
        producers, positions = self.graph.producers, self.graph.positions
        return sorted(
            found, key=lambda use: positions[producers[use.value]] if use.value in producers else -1
        )

    @cached_property
    def uses(self) -> list[Use]:
        """All that the kernel reads or computes."""
        looped = [*self.graph.outputs, *(node.operands[0] for node in self.reductions)]
        return self.cone(map(self.use, looped))

    @cached_property
    def reindexes(self) -> bool:
        return any(isinstance(node.op, Reindexing) for node in self.graph.nodes)

    def outside(self, use: Use) -> list[int]:
        """The dimensions whose indices may be out of range."""
        pairs = enumerate(zip(use.indices, use.value.shape, strict=True))
        return [dim for dim, (index, n) in pairs if not index.is_within(n, self.extents)]

    def is_total(self, value: Value) -> bool:
        return self.graph.producers.get(value) in self.reductions

    @cached_property
    def reductions(self) -> dict[Node, int]:
        """Each with its level: how many passes over the reduced axes must come before its own."""
        return {node: self.levels[node.operands[0]] for node in reductions_in(self.graph)}

    @cached_property
    def levels(self) -> dict[Value, int]:
        levels, reductions = dict.fromkeys(self.graph.inputs, 0), set(reductions_in(self.graph))
        for node in self.graph.nodes:
            level = max((levels[x] for x in node.operands), default=0) + (node in reductions)
            levels.update(dict.fromkeys(node.results, level))
        return levels

    def is_per_element(self, output: Value) -> bool:
        """Whether an output is stored in the loop over the reduced axes, and not after it."""
        return not self.reduced or not self.reduced.isdisjoint(self.axes_of(output))

    def _reshaped(self, use: Use, x: Value) -> Use:
        indices = [ZERO] * x.ndim
        for old, new in runs(use.value.shape, x.shape):
            known = [use.indices[dim] for dim in old]
            shapes = [use.value.shape[dim] for dim in old], [x.shape[dim] for dim in new]
            for dim, index in zip(new, reshaped(known, *shapes, self.extents), strict=True):
                indices[dim] = index
        return Use(x, tuple(indices))


def domain_of(graph: Graph, deterministic: bool) -> Domain:
    """Raises `Refused`."""
    found = _domain_or_refusal(graph, deterministic)
    if isinstance(found, str):
        raise Refused(found)
    return found


@lru_cache(maxsize=4)
def _domain_or_refusal(graph: Graph, deterministic: bool) -> Domain | str:
    try:
        check_ops(graph, deterministic)
        try:
            return _domain(graph, Axes(graph))
        except Refused:
            # As in x + x.T or a causal mask, an input or an iota may be read in two ways.
            iotas = (node.result for node in graph.nodes if isinstance(node.op, Iota))
            return _domain(graph, Axes(graph, loose=[*graph.inputs, *iotas]))
    except Refused as refusal:
        return str(refusal)


def _domain(graph: Graph, axes: Axes) -> Domain:
    """It starts with an axis for each dimension of the largest value, which reshapes may split."""
    scatters = {node.result for node in graph.nodes if isinstance(node.op, Scatter)}
    looped = [x for x in graph.outputs if x not in scatters]
    for node in graph.nodes:
        if isinstance(node.op, Reduction | Scatter):
            looped += iterated_operands(node)
    largest = max(looped, key=lambda value: math.prod(value.shape))
    pieces = [(dim, extent) for dim, extent in enumerate(largest.shape) if extent > 1]
    while True:
        try:
            return _checked(_indexed(graph, axes, largest, pieces), looped, largest)
        except SplitNeeded as split:
            dim, extent = pieces[split.axis]
            pieces[split.axis : split.axis + 1] = (dim, extent // split.inner), (dim, split.inner)


def _indexed(graph: Graph, axes: Axes, largest: Value, pieces: Sequence[tuple[int, int]]) -> Domain:
    """`pieces` has each axis's dimension of the largest value, and its extent."""
    extents = tuple(extent for _, extent in pieces)
    indices: dict[Dimension, Index] = {}
    for dim in dict(pieces):
        own = [axis for axis, (whole, _) in enumerate(pieces) if whole == dim]
        factors = row_major([extents[axis] for axis in own])
        indices[axes.find((largest, dim))] = Index(tuple(zip(own, factors, strict=True)))
    pending = [
        ([(x, dim) for dim in old], [(y, dim) for dim in new])
        for node in graph.nodes
        if isinstance(node.op, Reshape)
        for x, y in ((node.operands[0], node.result), (node.result, node.operands[0]))
        for old, new in runs(x.shape, y.shape)
    ]
    while ready := [run for run in pending if all(axes.find(d) in indices for d in run[0])]:
        for run in ready:
            pending.remove(run)
            old, new = ([x.shape[dim] for x, dim in side] for side in run)
            found = reshaped([indices[axes.find(each)] for each in run[0]], old, new, extents)
            for dimension, index in zip(run[1], found, strict=True):
                indices.setdefault(axes.find(dimension), index)
    return Domain(graph, extents, frozenset(), axes, indices)


def _checked(domain: Domain, looped: Sequence[Value], largest: Value) -> Domain:
    """With the axes that it reduces."""
    graph, spans = domain.graph, dict[Value, set[int]]()
    for value in [*looped, *(node.results[0] for node in reductions_in(graph))]:
        own = domain.axes_of(value)
        spans[value] = set(own)
        covered = math.prod(domain.extents[axis] for axis in own)
        if len(spans[value]) < len(own) or covered != math.prod(value.shape):
            raise Refused(f"no one loop nest covers both {value} and {largest}")
    sets = {frozenset(spans[n.operands[0]] - spans[n.results[0]]) for n in reductions_in(graph)}
    if len(sets) > 1:
        raise Refused("it reduces along different dimensions")
    domain = replace(domain, reduced=sets.pop()) if sets else domain
    every = set(range(len(domain.extents)))
    for value in looped:
        is_per_row = value in graph.outputs and spans[value] == every - domain.reduced
        if spans[value] != every and not is_per_row:
            raise Refused(f"{value} would be computed once for each element of {largest}")
    if domain.reindexes:
        _check_uses(domain)
    return domain


def _check_uses(domain: Domain) -> None:
    producers = domain.graph.producers
    computed = []
    for use in (use for use in domain.uses if use.value in producers):
        op = producers[use.value].op
        if domain.is_total(use.value) and use != domain.use(use.value):
            raise Refused(f"{use.value} is wanted for other rows than those that make it")
        if isinstance(op, Take) and domain.outside(use):
            raise Refused(f"{use.value} would be looked up outside its part of a concatenation")
        if isinstance(op, Elementwise):
            computed.append(use.value)
    if len(computed) - len(set(computed)) > _MOST_REPEATED_OPS:
        raise Refused("too much would be computed for each part of a concatenation")


def _moved(use: Use, x: Value, dim: int, step: int, shift: int) -> Use:
    index = Index.sum([use.indices[dim]], [step], shift) if x.shape[dim] > 1 else ZERO
    return Use(x, (*use.indices[:dim], index, *use.indices[dim + 1 :]))
