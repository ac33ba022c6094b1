"""Finds the one loop nest that covers a segment, or says why there is none."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from itertools import starmap

from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise, Full, Iota, Rearrange, Reduce, Reshape, Scan
from fuser_dist.ir.ops.views import runs
from fuser_dist.schedulers.axes import Axes, Dimension
from fuser_dist.schedulers.nest.affine import Index, SplitNeeded, reshaped, row_major
from fuser_dist.schedulers.nest.domain import Domain
from fuser_dist.schedulers.nest.ops import (
    Reduction,
    Scatter,
    check_ops,
    instructions_for,
    iterated_operands,
    reductions_in,
    scans_in,
)
from fuser_dist.schedulers.scheduler import Refused

_MOST_REPEATED_OPS = 16
"""That are computed again for another slice, or part of a concatenation."""
MOST_SLICES = 4
"""A value that is read through more is taken to lie under a sliding window."""
_LONGEST_LONE_SCAN = 1 << 15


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
            return _domain(graph, Axes(graph, loose=_free_to_repeat(graph)))
    except Refused as refusal:
        return str(refusal)


def _free_to_repeat(graph: Graph) -> set[Value]:
    """What may be read in two ways: an input, as in x + x.T, and an iota or a function of these and
    of small inputs, as in a causal mask or the coordinates of a square image."""
    looped = _looped(graph)
    size = max(math.prod(x.shape) for x in looped)
    light = {x for x in graph.inputs if math.prod(x.shape) < size}
    for node in graph.nodes:
        is_map = isinstance(node.op, Elementwise | Rearrange | Full) and node.result not in looped
        if isinstance(node.op, Iota) or (is_map and light.issuperset(node.operands)):
            light.add(node.result)
    return {*graph.inputs, *light}


def _looped(graph: Graph) -> list[Value]:
    """The values that the loops run over."""
    scatters = {node.result for node in graph.nodes if isinstance(node.op, Scatter)}
    found = [x for x in graph.outputs if x not in scatters]
    for node in graph.nodes:
        if isinstance(node.op, Reduction | Scatter):
            found += iterated_operands(node)
        elif isinstance(node.op, Scan):
            found.append(node.result)
    return found


def _domain(graph: Graph, axes: Axes) -> Domain:
    """It starts with an axis for each dimension of the largest value, which reshapes may split."""
    looped = _looped(graph)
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
    of_largest: dict[int, Index] = {}
    for dim in dict(pieces):
        own = [axis for axis, (whole, _) in enumerate(pieces) if whole == dim]
        factors = row_major([extents[axis] for axis in own])
        of_largest[dim] = Index(tuple(zip(own, factors, strict=True)))
    indices: dict[Dimension, Index] = {}
    # Work that shares no dimension with the rest can run beside it, if it has the same shape.
    for twin in (x for x in _looped(graph) if x.shape == largest.shape):
        found = {axes.find((twin, dim)): index for dim, index in of_largest.items()}
        if indices.keys().isdisjoint(found):
            indices |= found
            _follow_reshapes(graph, axes, indices, extents)
    return Domain(graph, extents, axes, indices)


def _follow_reshapes(
    graph: Graph, axes: Axes, indices: dict[Dimension, Index], extents: Sequence[int]
) -> None:
    """Adds the indices on the other side of each reshape that has them on one."""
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


def _checked(domain: Domain, looped: Sequence[Value], largest: Value) -> Domain:
    """With the axes that it reduces."""
    graph, spans = domain.graph, dict[Value, set[int]]()
    for value in [*looped, *(node.results[0] for node in reductions_in(graph))]:
        own = domain.axes_of(value)
        spans[value] = set(own)
        covered = math.prod(domain.extents[axis] for axis in own)
        if len(spans[value]) < len(own) or covered != math.prod(value.shape):
            raise Refused(f"no one loop nest covers both {value} and {largest}")
    domain = _with_scans(_with_reductions(domain, spans))
    every = set(range(len(domain.extents)))
    for value in looped:
        is_once = value in graph.outputs and every - spans[value] in (domain.reduced, domain.summed)
        if spans[value] != every and not is_once:
            raise Refused(f"{value} would be computed once for each element of {largest}")
    if domain.reindexes:
        _check_uses(domain)
    return domain


def _with_reductions(domain: Domain, spans: Mapping[Value, set[int]]) -> Domain:
    """All run along the same axes, but for sums across rows that no work on the rows waits for."""
    graph, along = domain.graph, defaultdict[frozenset[int], list[Node]](list)
    for node in reductions_in(graph):
        along[frozenset(spans[node.operands[0]] - spans[node.results[0]])].append(node)
    if len(along) < 2:
        return replace(domain, reduced=next(iter(along), frozenset()))
    summed, reduced, *others = sorted(along, key=max)
    sums = along[summed]
    are_sums = all(isinstance(node.op, Reduce) and node.op.operator == "sum" for node in sums)
    if others or not are_sums or not summed.isdisjoint(reduced):
        raise Refused("it reduces along different dimensions")
    domain = replace(domain, reduced=reduced, summed=summed, column_sums=tuple(sums))
    later: set[Value] = set()
    for node in graph.nodes:
        waits = not later.isdisjoint(node.operands)
        if waits and isinstance(node.op, Reduction):
            raise Refused(f"{node.op} waits for a sum across rows")
        if waits or node in sums:
            later.update(node.results)
    if later.intersection(graph.outputs) != set(domain.per_column):
        raise Refused("the work on a row waits for a sum across rows")
    return domain


def _with_scans(domain: Domain) -> Domain:
    """They run one way along one axis, which is also that of any reductions."""
    for node in scans_in(domain.graph):
        assert isinstance(node.op, Scan)
        axes = frozenset(domain.use(node.result).indices[node.op.dim].axes)
        if len(axes) != 1 or domain.summed or domain.reduced not in (frozenset(), axes):
            raise Refused(f"{node.op} does not run along the kernel's one inner axis")
        if node.op.is_reversed != domain.scans[0].is_reversed:
            raise Refused("its scans run both ways")
        if node.result.shape[node.op.dim] == math.prod(node.result.shape) > _LONGEST_LONE_SCAN:
            raise Refused("ATen shares one long scan among many blocks")
        domain = replace(domain, reduced=axes)
    return domain


def _check_uses(domain: Domain) -> None:
    producers = domain.graph.producers
    computed = Counter[Node]()
    for use in (use for use in domain.uses if use.value in producers):
        op = producers[use.value].op
        is_of_rows = domain.is_total(use.value) or domain.is_scan(use.value)
        if is_of_rows and use != domain.use(use.value):
            raise Refused(f"{use.value} is wanted for other rows than those that make it")
        if isinstance(op, Elementwise):
            computed[producers[use.value]] += 1
    if sum(starmap(_repeats_of, computed.items())) > _MOST_REPEATED_OPS:
        raise Refused("too much would be computed for each part of a concatenation")


def _repeats_of(node: Node, count: int) -> float:
    """The windows of a vector's lanes overlap, so those share most of their cheap ops."""
    if node.op in (Elementwise("copy"), Elementwise("cast")):
        return 0
    is_shared = count > MOST_SLICES and instructions_for(node) == 1
    return (count - 1) / 2 if is_shared else count - 1
