"""Chooses a nest's tiling. The rules are fitted to timings of its kernels on an H200.

tiling       what a tiling is
vectors      how wide a vector may be
elementwise  for a nest that reduces nothing
transposed   for one whose tensors go through a tile of shared memory
rows         for one that reduces along its vectors
columns      for one that reduces across them
passes       what those two share
resident     for rows whose columns are summed too
"""

from __future__ import annotations

from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings import columns, elementwise, rows, transposed
from fuser_dist.schedulers.nest.tilings.resident import with_column_sums
from fuser_dist.schedulers.nest.tilings.tiling import Tiling
from fuser_dist.schedulers.nest.tilings.vectors import widest
from fuser_dist.schedulers.scheduler import Target


def choose(space: Space, target: Target) -> Tiling:
    width = widest(space, target)
    # The vector axis is last, so that neighbouring threads touch neighbouring memory.
    axes = sorted(space.extents, key=lambda axis: axis == space.along)
    kept = tuple(axis for axis in axes if axis not in (*space.reduced, *space.batch))
    reduced = tuple(axis for axis in axes if axis in space.reduced)
    tiling = transposed.choose(space, width, kept, target)
    if tiling is None and not reduced:
        tiling = elementwise.choose(space, width, kept, target)
    elif tiling is None:
        direction = rows if space.along in reduced else columns
        tiling = direction.choose(space, width, kept, reduced, target)
    return with_column_sums(space, tiling, target) if space.domain.summed else tiling
