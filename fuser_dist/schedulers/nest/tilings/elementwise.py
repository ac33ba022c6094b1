"""The tiling of a nest that reduces nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.space import WINDOWS, Space
from fuser_dist.schedulers.nest.tilings.tiling import (
    FEWEST_THREADS,
    HEAVY_ELEMENT,
    SECTOR,
    THREADS,
    Tiling,
    dealt,
    positions,
    power_of_two,
    waves,
    work,
)
from fuser_dist.schedulers.scheduler import Target

_SHORT_ROW = 16
_MOST_STEPS = 8
_SLOW_ELEMENT = 96
"""Instructions."""
_LINE, _LINES_PER_BYTE = 128, 3
"""The cache gives a warp about so many lines while memory gives each of its threads a byte."""


def choose(space: Space, width: int, axes: tuple[int, ...], target: Target) -> Tiling:
    if tiling := _by_windows(space, width, axes) or _spread(space, width, axes, target):
        return tiling
    tilings = (_in_steps(space, each, axes) for each in (8, 4, 2, 1) if each <= width)
    narrowest = 4 if any(x.groups for x in space.accesses) else 2
    return next(x for x in tilings if x.width <= narrowest or not _outruns_cache(space, x))


def _in_steps(space: Space, width: int, axes: tuple[int, ...]) -> Tiling:
    reads = [x for x in space.reads.values() if x.tensor]
    steps = 2 if width >= 4 else 4
    widest = max(x.tensor.dtype.itemsize for x in space.accesses if x.tensor and space.is_large(x))
    are_whole = width * widest >= 16 and all(_pieces(space, x, width) == 1 for x in space.accesses)
    is_outer_product = len(axes) == 2 and not any(map(space.is_large, reads))
    if not space.skew and (is_outer_product or (len(axes) > 2 and not are_whole)):
        axis, count = _sharing_axis(space, width, axes, steps)
        others = tuple(each for each in axes if each != axis)
        fills_blocks = _fills(positions(space, others, width), FEWEST_THREADS)
        if count and fills_blocks and _fills(space.extents[axis], count):
            return dealt(space, Tiling(width, others, (axis,), FEWEST_THREADS, 1, count))
    # So many loads keep memory busy without a second step, unless some must wait for indices.
    is_busy = are_whole and (len(reads) > 2 or sum(map(space.is_large, reads)) > 1)
    is_busy &= not any(x.indexed for x in space.accesses)
    if (is_busy and work(space) < HEAVY_ELEMENT) or any(x.ranges for x in reads):
        steps //= 2
    return dealt(space, Tiling(width, (), axes, 1, FEWEST_THREADS, steps))


def _fills(count: int, size: int) -> bool:
    """Whether pieces of a size cover so many positions with few to spare."""
    return 8 * (-count % size) <= count + 1


def _sharing_axis(space: Space, width: int, axes: tuple[int, ...], usual: int) -> tuple[int, int]:
    """An axis for a thread's steps, and how many it takes, or none. It then finds its other indices
    once, and loads once what does not move along that axis, or not out of a sector."""
    reads = [x for x in space.reads.values() if x.tensor]
    # A warp needs the axis before the last one too, if that is short.
    is_short = len(axes) > 2 and space.extents[axes[-1]] < _SHORT_ROW
    grouped = [x for x in reads if x.groups and space.is_large(x) and not is_short]
    for axis, read in itertools.product(axes[:-1], grouped):
        if 0 < 4 * read.stride(axis) <= SECTOR and space.extents[axis] >= 4:
            return axis, 4
    free = reversed(axes[: -2 if is_short else -1])
    shared = {axis: sum(axis not in x.axes for x in reads) for axis in free}
    axis = max(shared, key=shared.__getitem__)
    extent = space.extents[axis]
    if len(reads) < 2:
        return axis, 0
    if (len(axes) == 2 or width == 1) and extent >= 8 * _MOST_STEPS:
        return axis, _MOST_STEPS
    is_mostly_shared = axis == axes[-2] and 2 * shared[axis] > len(reads)
    return axis, 4 if len(axes) > 2 and is_mostly_shared and extent > 2 else usual


def _pieces(space: Space, access: Access, width: int) -> int:
    """How many loads or stores move one of its vectors."""
    along = space.along
    if not access.tensor or along not in access.axes or space.is_shifted(access, along, width):
        return 1
    return width // (access.piece(along, width) or 1)


def _by_windows(space: Space, width: int, axes: tuple[int, ...]) -> Tiling | None:
    """A thread reads all of a short axis that is last in memory, while the cache has its line."""
    turned = [x for x in space.reads.values() if space.is_turnable(x) and space.is_large(x)]
    for axis, extent in space.extents.items():
        if extent in WINDOWS and any(x.stride(axis) == 1 for x in turned):
            others = tuple(each for each in axes if each != axis)
            return Tiling(min(width, 2), others, (axis,), FEWEST_THREADS, 1, extent)
    return None


def _spread(space: Space, width: int, axes: tuple[int, ...], target: Target) -> Tiling | None:
    """Few elements get a thread for each short vector. Slow ones, such as sines, get their own."""
    filled = waves(space, target)
    if filled > 1:
        return None
    each = max(power_of_two(math.ceil(8 * filled)), 1 if work(space) >= _SLOW_ELEMENT else 2)
    width = width if space.skew else min(width, each)
    return dealt(space, Tiling(width, (), axes, 1, THREADS, 1))


def _outruns_cache(space: Space, tiling: Tiling) -> bool:
    """Whether the accesses that go in pieces would keep the cache busier than the memory. The wider
    a vector is, the more cache lines a warp touches for each piece."""
    along, lines = space.along, 0.0
    if along is None or space.skew:
        return False
    for access in space.accesses:
        if access.tensor and (pieces := _pieces(space, access, tiling.width)) > 1:
            size = access.tensor.dtype.itemsize
            touched = {offset * size // _LINE for offset in _of_a_warp(space, tiling, access)}
            shared_by = tiling.steps if access.axes.isdisjoint(tiling.inner) else 1
            lines += len(touched) * pieces / tiling.width / shared_by
    # A row's last vector would take a branch for each piece.
    if lines and space.extents[along] % tiling.width and not space.extents[along] % 2:
        return True
    # Several reads may be slices of one tensor.
    moved = max(map(space.size, space.reads.values()), default=0)
    moved += sum(map(space.size, space.writes.values()))
    return lines > _LINES_PER_BYTE * moved / math.prod(space.extents.values())


def _of_a_warp(space: Space, tiling: Tiling, access: Access) -> Iterator[int]:
    """The offsets at which the first warp's vectors start."""
    for thread in range(WARP):
        rest, offset = thread, 0
        for axis in reversed(tiling.outer or tiling.inner):
            width = tiling.width if axis == space.along else 1
            rest, position = divmod(rest, space.positions(axis, width))
            index = position * width
            if access.groups and access.groups.axis == axis:
                index //= access.groups.size
            # A lookup along its table's rows, as in a flip, mostly reads neighbours.
            is_by_lanes = axis == space.along and axis in access.index_axes
            offset += index * (access.stride(axis) or is_by_lanes)
        yield offset
