"""A domain once its tensors have strides: how each moves along each axis."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Concat, Iota, Take
from fuser_dist.schedulers.access import Access, Range, can_merge
from fuser_dist.schedulers.nest.affine import ZERO, Index
from fuser_dist.schedulers.nest.domain import Domain, Use
from fuser_dist.schedulers.nest.ops import Scatter, table_of
from fuser_dist.schedulers.scheduler import Segment

_SHORTEST_TRANSPOSED = 8
WINDOWS = range(9, 16)
"""Extents such as that of a 3 x 3 filter, which neither fill a tile nor move as vectors."""
_SMALL_BYTES = 1 << 18
LONGEST_STAGED_ROW = 512
_SHORTEST_SKEWED = 512
"""In a shorter row most warps would have a partial vector."""


class Skew(NamedTuple):
    """Vectors start where memory is aligned, which is before the start of most rows. With rows of
    11 elements and vectors of 4, the second row has the vectors at its indices -3, 1, 5 and 9."""

    lead: Access
    """The largest of the tensors that move along the rows."""
    along: int
    width: int

    def fits(self, access: Access) -> bool:
        """Whether its vectors are aligned wherever the lead's are."""
        steps = [
            access.stride(x) - self.lead.stride(x) for x in {*access.strides, *self.lead.strides}
        ]
        is_alike = not any(step % self.width for step in (*steps, access.start - self.lead.start))
        return is_alike and access.stride(self.along) == 1 and access.alignment >= 16


@dataclass(frozen=True, eq=False)
class Space:
    domain: Domain
    segment: Segment
    extents: Mapping[int, int]
    """Outermost first. An axis that was merged into an inner one is gone."""
    reads: Mapping[Use, Access]
    """A concatenation's has no tensor, and the range of each part."""
    writes: Mapping[Value, Access]

    @property
    def accesses(self) -> list[Access]:
        return [*self.reads.values(), *self.writes.values()]

    @cached_property
    def reduced(self) -> list[int]:
        return [axis for axis in self.extents if axis in self.domain.reduced]

    @cached_property
    def batch(self) -> tuple[int, ...]:
        """Where there are column sums, the axes that every result keeps."""
        domain = self.domain
        kept = (axis for axis in self.extents if axis not in domain.reduced | domain.summed)
        return tuple(kept) if domain.summed else ()

    @cached_property
    def along(self) -> int | None:
        """The axis of a thread's vectors: the one that most bytes are contiguous along."""
        votes = self._votes
        if self.domain.summed:
            return max(reversed(self.reduced), key=votes.__getitem__)
        is_short_row = (
            len(self.reduced) == 1 and self.extents[self.reduced[0]] <= LONGEST_STAGED_ROW
        )
        if is_short_row and 8 * votes[self.reduced[0]] > max(votes.values(), default=0):
            return self.reduced[0]
        return max(reversed(list(self.extents)), key=votes.__getitem__, default=None)

    @cached_property
    def across(self) -> int | None:
        """The axis along which other large tensors are contiguous, if a tile can turn them."""
        if self.along is None or self.reduced not in ([], [self.along]):
            return None
        if self.domain.scans or (self.reduced and self.extents[self.along] > LONGEST_STAGED_ROW):
            return None
        turned = Counter[int]()
        for access in self.accesses:
            for axis, stride in access.strides.items():
                if (
                    stride == 1
                    and self.is_turnable(access)
                    and axis not in (self.along, *self.batch)
                ):
                    turned[axis] += self.size(access)
        for axis, size in turned.most_common(1):
            shortest = min(self.extents[axis], self.extents[self.along])
            is_long = shortest >= _SHORTEST_TRANSPOSED and (shortest not in WINDOWS or self.reduced)
            # A narrow tile idles most of its threads, which only a small tensor can afford.
            if (is_long or size < _SMALL_BYTES) and 16 * size >= max(map(self.size, self.accesses)):
                return axis
        return None

    @cached_property
    def skew(self) -> Skew | None:
        """For long rows of an odd length, if all large tensors that move along them lie alike.
        Small ones, such as a bias, come from the cache an element at a time. So do shifted rows."""
        along = self.along
        if along is None or self.across is not None or self.domain.summed or self.domain.scans:
            return None
        is_inner = not self.reduced or along in self.reduced
        if not is_inner or self.extents[along] < _SHORTEST_SKEWED:
            return None
        if any(each.indexed or each.groups for each in self.accesses):
            return None
        if any(along in span.strides for each in self.accesses for span in each.ranges):
            return None
        moving = [each for each in self.accesses if each.tensor and along in each.strides]
        if not moving:
            return None
        lead = max(moving, key=self.size)
        # Those loads pay only where the rows would have no vectors at all, and are read once.
        is_lenient = not self.reduced and not lead.is_vector(along, 2)
        large = [x for x in moving if not is_lenient or 16 * self.size(x) > self.size(lead)]
        width = min(16 // min(each.tensor.dtype.itemsize for each in large if each.tensor), 8)
        skew, half = Skew(lead, along, width), width // 2
        misfits = [x for x in large if not skew.fits(x)]
        is_shift = is_lenient and all(x.ranges for x in misfits) and 3 * len(misfits) <= len(large)
        if half < 2 or (misfits and not is_shift):
            return None
        is_whole = not self.reduced or self.extents[along] % half == 0
        return None if is_whole and lead.is_vector(along, half) else skew

    def room_for_skew(self, width: int) -> int:
        """By how many elements a row's first vector may start early."""
        return width - 1 if self.skew else 0

    def positions(self, axis: int, width: int) -> int:
        """The vectors that cover an axis."""
        return -(-(self.extents[axis] + self.room_for_skew(width)) // width)

    def is_shifted(self, access: Access, axis: int | None, width: int) -> bool:
        """Whether it is loaded from two whole vectors of memory: see `Access.shift`."""
        if self.skew or axis is None or self.extents[axis] % width:
            return False
        return access in self.reads.values() and access.shift(axis, width) is not None

    def is_turnable(self, access: Access) -> bool:
        return bool(access.tensor) and not access.indexed and access.stride(self.along or 0) > 1

    def is_large(self, access: Access) -> bool:
        return 8 * self.size(access) >= max(map(self.size, self.accesses))

    def size(self, access: Access) -> int:
        """In bytes."""
        if access.tensor is None:
            return 0
        size = math.prod(self.extents[axis] for axis in access.axes) * access.tensor.dtype.itemsize
        repeats = access.ranges or access.groups or access.indexed
        return min(size, access.tensor.type.nbytes) if repeats else size

    @cached_property
    def _votes(self) -> Counter[int]:
        votes = Counter[int]()
        for access in self.accesses:
            for axis, stride in access.strides.items():
                if stride == 1:
                    votes[axis] += self._vote(access, axis)
        return votes

    def _vote(self, access: Access, axis: int) -> int:
        if access in self.writes.values():
            # A store that is not contiguous costs more than such a load, so it wins a tie.
            return self.size(access) + 1
        if self.extents[axis] < _SHORTEST_TRANSPOSED and not self.reduced:
            # The cache serves loads from short rows, such as a pixel's three colours.
            return self.size(access) // 4
        return self.size(access)


def space_of(domain: Domain, segment: Segment) -> Space:
    graph = domain.graph

    def access(
        tensor: Value,
        dims: Sequence[int | None],
        indices: Sequence[Index],
        indexed: Sequence[int] = (),
    ) -> Access:
        placement = segment.placements[tensor]
        steps = [0 if dim is None else placement.strides[dim] for dim in dims]
        terms, start = Index.sum(indices, steps)
        looked_up = tuple(steps[dim] for dim in indexed)
        pairs = zip(tensor.shape, placement.strides, strict=True)
        row_unit = math.gcd(*(n if step == 1 else step for n, step in pairs if n > 1))
        found = Access(tensor, dict(terms), placement.alignment, looked_up, start)
        return replace(found, row_unit=row_unit)

    def axes_behind(indices: Sequence[Use]) -> frozenset[int]:
        found = set[int]()
        for use in domain.cone(indices):
            if domain.is_total(use.value) or domain.is_scan(use.value):
                found.update(domain.axes_of(use.value))
            found.update(reads[use].axes if use in reads else ())
        return frozenset(found)

    reads: dict[Use, Access] = {}
    for use in domain.uses:
        value, indices = use
        maker = graph.producers.get(value)
        if maker is None:
            moving = (dim for dim in domain.outside(use) if segment.placements[value].strides[dim])
            ranges = tuple(_range(indices[dim], 0, value.shape[dim]) for dim in moving)
            reads[use] = replace(access(value, range(value.ndim), indices), ranges=ranges)
        elif isinstance(maker.op, Iota):
            reads[use] = Access(None, dict(indices[0].terms), start=indices[0].offset)
        elif isinstance(maker.op, Concat):
            index = indices[maker.op.dim]
            ranges = tuple(_range(index, *span) for span in maker.op.spans(maker))
            reads[use] = Access(None, dict(index.terms), ranges=ranges)
        elif isinstance(maker.op, Take):
            shared = [ZERO if dim is None else indices[dim] for dim in maker.op.lookup.dims]
            ranges = tuple(_range(indices[dim], 0, value.shape[dim]) for dim in domain.outside(use))
            whole = access(*table_of(graph, maker), shared, maker.op.lookup.indexed)
            index_axes = axes_behind(domain.operands(use))
            reads[use] = replace(whole, ranges=ranges, index_axes=index_axes)
    writes = {}
    for output in graph.outputs:
        node, use = graph.producers[output], domain.use(output)
        if isinstance(node.op, Scatter):
            items, lookup = domain.operands(use)[0].indices, node.op.lookup
            shared = [ZERO if dim is None else items[dim] for dim in lookup.dims]
            table = access(output, range(output.ndim), shared, lookup.indexed)
            writes[output] = replace(table, index_axes=axes_behind(domain.operands(use)[1:]))
        else:
            writes[output] = access(output, range(output.ndim), use.indices)
    space = _merged(Space(domain, segment, dict(enumerate(domain.extents)), reads, writes))
    return _grouped(space) if _needs_groups(space) else space


def _range(index: Index, start: int, stop: int) -> Range:
    return Range(None, dict(index.terms), start=index.offset - start, extent=stop - start)


def _merged(space: Space) -> Space:
    """Orders the axes as the largest tensor has them, and joins those that all tensors allow."""
    direct = [each for each in space.accesses if each.tensor and not each.indexed]
    lead = max(reversed(direct or space.accesses), key=space.size)
    order = sorted(space.extents, key=lambda axis: -lead.strides.get(axis, math.inf))
    extents: dict[int, int] = {}
    for axis in reversed(order):
        inner = next(iter(extents), None)
        if (
            inner is not None
            and space.domain.are_alike(axis, inner)
            and can_merge(space.accesses, axis, inner, extents[inner])
        ):
            extents[inner] *= space.extents[axis]
        else:
            extents = {axis: space.extents[axis], **extents}
    reads = {use: access.along(extents) for use, access in space.reads.items()}
    writes = {value: access.along(extents) for value, access in space.writes.items()}
    return replace(space, extents=extents, reads=reads, writes=writes)


def _needs_groups(space: Space) -> bool:
    """Whether the last axis is too short or too odd for vectors, which could run across its end."""
    if len(space.extents) < 2:
        return False
    *_, outer, inner = space.extents
    size, reads = space.extents[inner], [each for each in space.reads.values() if each.tensor]
    whole = [*space.writes.values(), *(each for each in reads if each.indexed)]
    if not space.domain.are_alike(outer, inner) or not can_merge(whole, outer, inner, size):
        return False
    if size in (2, 4):
        only_enlarges = bool(reads) and all(inner not in each.axes for each in reads)
        return space.domain.reindexes or (only_enlarges and not space.reduced)
    if size % 2 == 0 or size >= _SHORTEST_SKEWED or space.reduced or space.along != inner:
        return False
    if space.across is not None or any(each.indexed for each in space.accesses):
        return False
    if not all(x.grouped(outer, inner, size).is_vector(inner, 4) for x in space.writes.values()):
        return False
    # A warp reads a large tensor's own rows better if each thread takes one element.
    by_rows = [x for x in reads if space.is_large(x) and (x.stride(inner) == 1 or size in WINDOWS)]
    return can_merge(by_rows, outer, inner, size)


def _grouped(space: Space) -> Space:
    """Joins the last axis to the one before it, as for the pairs of `stack([-x[1::2], x[::2]], -1)`
    or the three coordinates of points. What does not lie so is then read an element at a time."""
    *_, outer, inner = space.extents
    size = space.extents[inner]
    extents = {axis: n for axis, n in space.extents.items() if axis != outer}
    extents[inner] *= space.extents[outer]
    reads = {use: access.grouped(outer, inner, size) for use, access in space.reads.items()}
    writes = {x: access.grouped(outer, inner, size) for x, access in space.writes.items()}
    return replace(space, extents=extents, reads=reads, writes=writes)
