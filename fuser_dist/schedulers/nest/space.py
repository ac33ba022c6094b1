"""A domain once its tensors have strides: how each moves along each axis."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Iota, Take
from fuser_dist.schedulers.access import Access, can_merge
from fuser_dist.schedulers.nest.domain import Domain, Scatter, Use, table_of
from fuser_dist.schedulers.scheduler import Segment

_SHORTEST_TRANSPOSED = 8
_SMALL_BYTES = 1 << 18
LONGEST_STAGED_ROW = 512


@dataclass(frozen=True, eq=False)
class Space:
    domain: Domain
    segment: Segment
    extents: Mapping[int, int]
    """Outermost first. An axis that was merged into an inner one is gone."""
    reads: Mapping[Use, Access]
    writes: Mapping[Value, Access]

    @property
    def accesses(self) -> list[Access]:
        return [*self.reads.values(), *self.writes.values()]

    @cached_property
    def reduced(self) -> list[int]:
        return [axis for axis in self.extents if axis in self.domain.reduced]

    @cached_property
    def along(self) -> int | None:
        """The axis of a thread's vectors: the one that most bytes are contiguous along."""
        votes = self._votes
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
        if self.reduced and self.extents[self.along] > LONGEST_STAGED_ROW:
            return None
        turned = Counter[int]()
        for access in self.accesses:
            for axis, stride in access.strides.items():
                if stride == 1 and self.is_turnable(access) and axis != self.along:
                    turned[axis] += self.size(access)
        for axis, size in turned.most_common(1):
            is_long = min(self.extents[axis], self.extents[self.along]) >= _SHORTEST_TRANSPOSED
            # A narrow tile idles most of its threads, which only a small tensor can afford.
            if (is_long or size < _SMALL_BYTES) and 16 * size >= max(map(self.size, self.accesses)):
                return axis
        return None

    def is_turnable(self, access: Access) -> bool:
        return bool(access.tensor) and not access.indexed and access.stride(self.along or 0) > 1

    def size(self, access: Access) -> int:
        """In bytes."""
        count = math.prod(self.extents[axis] for axis in access.strides)
        return count * access.tensor.dtype.itemsize if access.tensor else 0

    @cached_property
    def _votes(self) -> Counter[int]:
        votes = Counter[int]()
        for access in self.accesses:
            for axis, stride in access.strides.items():
                if stride == 1:
                    # A store that is not contiguous costs more than such a load, so it wins a tie.
                    is_store = access in self.writes.values()
                    votes[axis] += self.size(access) + (1 if is_store else 0)
        return votes


def space_of(domain: Domain, segment: Segment) -> Space:
    graph = domain.graph

    def access(
        tensor: Value,
        dims: Sequence[int | None],
        axes: Sequence[int | None],
        indexed: Sequence[int] = (),
    ) -> Access:
        placement = segment.placements[tensor]
        steps = [0 if dim is None else placement.strides[dim] for dim in dims]
        looked_up = tuple(steps[dim] for dim in indexed)
        return Access.of(tensor, placement, zip(axes, dims, strict=True), looked_up)

    roots, writes = [], {}
    for output in graph.outputs:
        node = graph.producers[output]
        roots.append(use := domain.use(output))
        if isinstance(node.op, Scatter):
            items, lookup = domain.operands(use)[0][1], node.op.lookup
            shared = [dim if dim is None else items[dim] for dim in lookup.dims]
            writes[output] = access(output, range(output.ndim), shared, lookup.indexed)
        else:
            writes[output] = access(output, range(output.ndim), use[1])
    reads = {}
    for use in domain.cone([*roots, *(domain.use(node.operands[0]) for node in domain.reductions)]):
        value, axes = use
        maker = graph.producers.get(value)
        if maker is None:
            reads[use] = access(value, range(value.ndim), axes)
        elif isinstance(maker.op, Iota):
            reads[use] = Access(None, {axis: 1 for axis in axes if axis is not None})
        elif isinstance(maker.op, Take):
            shared = [dim if dim is None else axes[dim] for dim in maker.op.lookup.dims]
            reads[use] = access(*table_of(graph, maker), shared, maker.op.lookup.indexed)
    return _merged(Space(domain, segment, dict(enumerate(domain.extents)), reads, writes))


def _merged(space: Space) -> Space:
    """Orders the axes as the largest tensor has them, and joins those that all tensors allow."""
    lead = max(reversed(space.accesses), key=space.size)
    order = sorted(space.extents, key=lambda axis: -lead.strides.get(axis, math.inf))
    extents: dict[int, int] = {}
    for axis in reversed(order):
        inner = next(iter(extents), None)
        if (
            inner is not None
            and (axis in space.domain.reduced) == (inner in space.domain.reduced)
            and can_merge(space.accesses, axis, inner, extents[inner])
        ):
            extents[inner] *= space.extents[axis]
        else:
            extents = {axis: space.extents[axis], **extents}
    reads = {use: access.along(extents) for use, access in space.reads.items()}
    writes = {value: access.along(extents) for value, access in space.writes.items()}
    return replace(space, extents=extents, reads=reads, writes=writes)
