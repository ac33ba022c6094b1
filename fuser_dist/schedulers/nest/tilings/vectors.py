"""How many neighbouring elements a thread may move together."""

from __future__ import annotations

import torch

from fuser_dist.ir.ops import Accumulate
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.scheduler import Target


def widest(space: Space, target: Target) -> int:
    return min(_widest_in_memory(space), _widest_atomic(space, target))


def _widest_in_memory(space: Space) -> int:
    """The widest vector that a large tensor can move in one piece."""
    along = space.along
    if along is None:
        return 1
    if space.skew:
        return space.skew.width
    large = [x for x in space.accesses if x.tensor and space.is_large(x)]
    looked_up = [x for x in space.accesses if x.indexed]
    # Lanes past the end hold zeros, which neither a reduction nor an index may see.
    allows_tail = along not in space.reduced and not looked_up
    # The narrower a vector, the fewer cache lines a warp touches to look one lane up.
    is_by_lanes = any(along in x.index_axes and x.axes.intersection(space.reduced) for x in large)
    for width in (4, 2) if is_by_lanes else (8, 4, 2):
        fits = space.extents[along] % width == 0 or (allows_tail and space.extents[along] > width)
        if fits and any(
            x.tensor and x.is_vector(along, width) and width * x.tensor.dtype.itemsize <= 16
            for x in large + looked_up
        ):
            return width
    return 1


def _widest_atomic(space: Space, target: Target) -> int:
    """Atomics cost by the sectors that a warp's instruction touches, so its elements should be
    neighbours. One instruction adds four floats from sm_90 on, and takes one element otherwise."""
    widths = [8]
    for output, access in space.writes.items():
        op = space.domain.graph.producers[output].op
        if isinstance(op, Accumulate) and space.along in access.strides:
            is_sum = (op.operator, output.dtype) == ("sum", torch.float32)
            widths.append(4 if is_sum and target.capability >= (9, 0) else 1)
    return min(widths)
