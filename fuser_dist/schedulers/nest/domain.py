"""The loops of a segment: one axis for each set of dimensions that run together."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import (
    Accumulate,
    Elementwise,
    Full,
    Iota,
    Put,
    Rearrange,
    Reduce,
    Summarize,
    Take,
)
from fuser_dist.kernel.grid import ATOMICS
from fuser_dist.kernel.types import NAMES
from fuser_dist.schedulers.axes import Axes, Dimension
from fuser_dist.schedulers.scheduler import Refused

Reduction = Reduce | Summarize
Scatter = Put | Accumulate

Use = tuple[Value, tuple[int | None, ...]]
"""A value, with the axis of each of its dimensions; None where the index is always zero."""

_MOST_TENSORS = 64
"""A launch has 4 KB for addresses and strides."""


@dataclass(frozen=True, eq=False)
class Domain:
    graph: Graph
    extents: tuple[int, ...]
    reduced: frozenset[int]
    _axes: Axes
    _numbers: Mapping[Dimension, int]

    def use(self, value: Value) -> Use:
        dims = enumerate(value.shape)
        return value, tuple(
            self._numbers.get(self._axes.find((value, d))) if n > 1 else None for d, n in dims
        )

    def operands(self, use: Use) -> list[Use]:
        """What one element of a value is computed from, tables aside."""
        value, axes = use
        node = self.graph.producers.get(value)
        match node and node.op:
            case Rearrange(dims):
                (x,) = node.operands  # type: ignore[union-attr]
                return [
                    (x, tuple(axes[dims.index(d)] if d in dims else None for d in range(x.ndim)))
                ]
            case Reduce() | Summarize() | Put() | Accumulate():
                return list(map(self.use, _iterated_operands(node)))  # type: ignore[arg-type]
        return [(x, axes) for x in _iterated_operands(node)] if node else []

    def cone(self, roots: Iterable[Use]) -> list[Use]:
        """Operands first, and no further back than the results of reductions."""
        found, pending = dict.fromkeys(roots), list(roots)
        while pending:
            if not self.is_total((use := pending.pop())[0]):
                pending += [each for each in self.operands(use) if each not in found]
                found.update(dict.fromkeys(self.operands(use)))
        producers, positions = self.graph.producers, self.graph.positions
        return sorted(
            found, key=lambda use: positions[producers[use[0]]] if use[0] in producers else -1
        )

    def is_total(self, value: Value) -> bool:
        return self.graph.producers.get(value) in self.reductions

    @cached_property
    def reductions(self) -> dict[Node, int]:
        """Each with its level: how many passes over the reduced axes must come before its own."""
        return {node: self.levels[node.operands[0]] for node in _reductions(self.graph)}

    @cached_property
    def levels(self) -> dict[Value, int]:
        levels, reductions = dict.fromkeys(self.graph.inputs, 0), set(_reductions(self.graph))
        for node in self.graph.nodes:
            level = max((levels[x] for x in node.operands), default=0) + (node in reductions)
            levels.update(dict.fromkeys(node.results, level))
        return levels

    def is_per_element(self, output: Value) -> bool:
        """Whether an output is stored in the loop over the reduced axes, and not after it."""
        return not self.reduced or not self.reduced.isdisjoint(self.use(output)[1])


def domain_of(graph: Graph, deterministic: bool) -> Domain:
    """Raises `Refused`."""
    found = _domain_or_refusal(graph, deterministic)
    if isinstance(found, str):
        raise Refused(found)
    return found


@lru_cache(maxsize=4)
def _domain_or_refusal(graph: Graph, deterministic: bool) -> Domain | str:
    try:
        _check_ops(graph, deterministic)
        try:
            return _domain(graph, Axes(graph))
        except Refused:
            # As in x + x.T, an input may be read in two ways.
            return _domain(graph, Axes(graph, loose=graph.inputs))
    except Refused as refusal:
        return str(refusal)


def _check_ops(graph: Graph, deterministic: bool) -> None:
    if len(graph.inputs + graph.outputs) > _MOST_TENSORS:
        raise Refused(f"it has more than {_MOST_TENSORS} tensors")
    for node in graph.nodes:
        op, values = node.op, node.operands + node.results
        if not isinstance(op, Elementwise | Rearrange | Full | Iota | Take | Reduction | Scatter):
            caveat = op.caveat(node)
            raise Refused(f"no kernel is generated for {op}" + (f"; {caveat}" if caveat else ""))
        moves = isinstance(op, Rearrange | Full | Take | Put) or str(op) in ("copy", "where")
        for value in values:
            if value.dtype not in NAMES or (value.dtype.is_complex and not moves):
                raise Refused(f"kernels do not compute in {value.dtype}")
            if 0 in value.shape:
                raise Refused(f"{value} is empty")
        if isinstance(op, Take | Put) and table_of(graph, node)[0] in graph.producers:
            raise Refused(f"the table of {op} is computed")
        if isinstance(op, Accumulate) and (op.operator, node.result.dtype) not in ATOMICS:
            raise Refused(f"there is no atomic {op.operator} of {node.result.dtype}")
        if isinstance(op, Scatter):
            if deterministic and (isinstance(op, Put) or node.result.dtype.is_floating_point):
                raise Refused("torch.use_deterministic_algorithms is on")
            if graph.users[node.result] or any(_reductions(graph)):
                raise Refused(f"{op} must end a kernel that reduces nothing")
        if isinstance(op, Summarize) and node not in _reductions(graph):
            raise Refused(f"{op} is of one element")
        if (
            isinstance(op, Reduce)
            and op.operator in ("sum", "prod")
            and node.result.dtype == torch.bool
        ):
            raise Refused(f"{op} is of bools")


def _domain(graph: Graph, axes: Axes) -> Domain:
    scatters = {node.result for node in graph.nodes if isinstance(node.op, Scatter)}
    looped = [x for x in graph.outputs if x not in scatters]
    for node in graph.nodes:
        if isinstance(node.op, Reduction | Scatter):
            looped += _iterated_operands(node)
    largest = max(looped, key=lambda value: math.prod(value.shape))
    proper = [dim for dim, extent in enumerate(largest.shape) if extent > 1]
    numbers = {axes.find((largest, dim)): number for number, dim in enumerate(proper)}
    domain = Domain(graph, tuple(largest.shape[dim] for dim in proper), frozenset(), axes, numbers)

    def axes_of(value: Value) -> set[int | None]:
        own = [axis for axis, n in zip(domain.use(value)[1], value.shape, strict=True) if n > 1]
        if None in own or len(set(own)) < len(own):
            raise Refused(f"no one loop nest covers both {value} and {largest}")
        return set(own)

    for value in looped:
        axes_of(value)
    sets = {frozenset(axes_of(n.operands[0]) - axes_of(n.results[0])) for n in _reductions(graph)}
    if len(sets) > 1:
        raise Refused("it reduces along different dimensions")
    reduced: frozenset[int] = sets.pop() if sets else frozenset()  # type: ignore[assignment]
    every = set(range(len(proper)))
    for value in looped:
        if axes_of(value) != every and (
            value not in graph.outputs or axes_of(value) != every - reduced
        ):
            raise Refused(f"{value} would be computed once for each element of {largest}")
    return Domain(graph, domain.extents, reduced, axes, numbers)


def table_of(graph: Graph, node: Node) -> tuple[Value, list[int | None]]:
    """The tensor behind a lookup's table, and its dimension for each of the table's."""
    table = node.operands[0]
    dims: list[int | None] = list(range(table.ndim))
    while (view := graph.producers.get(table)) and isinstance(view.op, Rearrange):
        table, dims = view.operands[0], [dim if dim is None else view.op.dims[dim] for dim in dims]
    return table, dims


def _iterated_operands(node: Node) -> tuple[Value, ...]:
    """All but a lookup's table."""
    return node.operands[1:] if isinstance(node.op, Take | Put) else node.operands


def _reductions(graph: Graph) -> list[Node]:
    """A reduction of extents of 1 is none."""
    return [
        node
        for node in graph.nodes
        if isinstance(node.op, Reduction)
        and any(node.operands[0].shape[d] > 1 for d in node.op.dims)
    ]
