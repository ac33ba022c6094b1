"""The loops of a segment: one axis for each set of dimensions that run together."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Concat, Rearrange, Reshape, Scan, Slice, Take
from fuser_dist.ir.ops.views import runs
from fuser_dist.schedulers.axes import Axes, Dimension
from fuser_dist.schedulers.nest.affine import ZERO, Index, reshaped
from fuser_dist.schedulers.nest.ops import (
    Reduction,
    Reindexing,
    Scatter,
    iterated_operands,
    reductions_in,
)
from fuser_dist.schedulers.scheduler import Refused

_MOST_REPEATS = 9
"""At how many indices one kernel may read a value, through slices and concatenations."""


class Use(NamedTuple):
    """One element of a value. An index may lie outside the part of a concatenation, and what is
    computed from that is never selected."""

    value: Value
    indices: tuple[Index, ...]


@dataclass(frozen=True, eq=False)
class Domain:
    graph: Graph
    extents: tuple[int, ...]
    _axes: Axes
    _indices: Mapping[Dimension, Index]
    reduced: frozenset[int] = frozenset()
    """The axes that reductions and scans run along."""
    summed: frozenset[int] = frozenset()
    """The axes of the `column_sums`, beside those that the other reductions run along."""
    column_sums: tuple[Node, ...] = ()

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
        if isinstance(node.op, Scatter) or self.is_total(value):
            return list(map(self.use, iterated_operands(node)))
        if isinstance(node.op, Reduction):  # Of extents of 1.
            kept, (x,) = iter(indices), node.operands
            return [Use(x, tuple(ZERO if d in node.op.dims else next(kept) for d in range(x.ndim)))]
        return [Use(x, indices) for x in iterated_operands(node)]

    def cone(self, roots: Iterable[Use], known: Collection[Use] = ()) -> list[Use]:
        """Operands first, and no further back than the results of reductions, or the `known`."""
        found = dict.fromkeys(roots)
        pending, counts = list(found), Counter[Value]()
        while pending:
            use = pending.pop()
            counts[use.value] += use.value.ndim > 0
            if counts[use.value] > _MOST_REPEATS and self.reindexes:
                raise Refused(f"{use.value} would be read at too many places")
            for operand in () if self.is_total(use.value) or use in known else self.operands(use):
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
        reductions = [*self.reductions, *self.column_sums]
        looped = [*self.graph.outputs, *(node.operands[0] for node in reductions)]
        return self.cone(map(self.use, looped))

    @cached_property
    def reindexes(self) -> bool:
        return any(isinstance(node.op, Reindexing) for node in self.graph.nodes)

    def outside(self, use: Use) -> list[int]:
        """The dimensions whose indices may be out of range."""
        pairs = enumerate(zip(use.indices, use.value.shape, strict=True))
        return [dim for dim, (index, n) in pairs if not index.is_within(n, self.extents)]

    def is_total(self, value: Value) -> bool:
        node = self.graph.producers.get(value)
        return node in self.reductions or node in self.column_sums

    def is_scan(self, value: Value) -> bool:
        node = self.graph.producers.get(value)
        return node is not None and isinstance(node.op, Scan)

    @cached_property
    def scans(self) -> list[Scan]:
        return [node.op for node in self.graph.nodes if isinstance(node.op, Scan)]

    def is_loaded(self, value: Value) -> bool:
        node = self.graph.producers.get(value)
        return node is None or isinstance(node.op, Take)

    def are_alike(self, one: int, other: int) -> bool:
        """Whether two axes are reduced by the same ops."""
        return all((one in axes) == (other in axes) for axes in (self.reduced, self.summed))

    @cached_property
    def reductions(self) -> dict[Node, int]:
        """Each with its level: how many passes over the reduced axes must come before its own."""
        nodes = (node for node in reductions_in(self.graph) if node not in self.column_sums)
        return {node: self.levels[node.operands[0]] for node in nodes}

    @cached_property
    def levels(self) -> dict[Value, int]:
        levels, reductions = dict.fromkeys(self.graph.inputs, 0), set(reductions_in(self.graph))
        for node in self.graph.nodes:
            level = max((levels[x] for x in node.operands), default=0) + (node in reductions)
            levels.update(dict.fromkeys(node.results, level))
        return levels

    def is_per_element(self, output: Value) -> bool:
        """Whether an output is stored in the loop over the reduced axes, and not after it."""
        if output in self.per_column:
            return False
        return not self.reduced or not self.reduced.isdisjoint(self.axes_of(output))

    @cached_property
    def per_column(self) -> list[Value]:
        """The outputs that are stored once the column sums are known."""
        outputs = self.graph.outputs if self.summed else ()
        return [x for x in outputs if self.summed.isdisjoint(self.axes_of(x))]

    def _reshaped(self, use: Use, x: Value) -> Use:
        indices = [ZERO] * x.ndim
        for old, new in runs(use.value.shape, x.shape):
            known = [use.indices[dim] for dim in old]
            shapes = [use.value.shape[dim] for dim in old], [x.shape[dim] for dim in new]
            for dim, index in zip(new, reshaped(known, *shapes, self.extents), strict=True):
                indices[dim] = index
        return Use(x, tuple(indices))


def _moved(use: Use, x: Value, dim: int, step: int, shift: int) -> Use:
    index = Index.sum([use.indices[dim]], [step], shift) if x.shape[dim] > 1 else ZERO
    return Use(x, (*use.indices[:dim], index, *use.indices[dim + 1 :]))
