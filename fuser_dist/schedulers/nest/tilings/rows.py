"""The tiling of a nest that reduces or scans along its vectors. A team of threads has a row."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.passes import (
    held_steps,
    looped,
    passes,
    scan_threads,
    split,
    step_bytes,
)
from fuser_dist.schedulers.nest.tilings.tiling import (
    BUSY_THREADS,
    FEWEST_THREADS,
    HEAVY_ELEMENT,
    MOST_THREADS,
    THREADS,
    Tiling,
    positions,
    power_of_two,
    row_groups,
    waves,
    work,
)
from fuser_dist.schedulers.scheduler import Target

_TEAMS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""How many threads may share a row."""
_MOST_STEPS = 6
_MOST_ROW_STEPS = 12
"""Where more steps save reading a row again."""
_MOST_NARROW_STEPS = 20
_IDLE_THREAD = 16
"""Bytes. With no more for each thread, small blocks end faster than a GPU can start them."""
_NARROWING = 0.15
"""What half a vector costs, as a share of idle steps."""


def choose(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    is_small = waves(space, target) < 1 / 4
    widths = [width] if width < 8 or space.skew else [4] if is_small else [8, 4]
    costs = {
        (each, threads): cost + _NARROWING * (each < width)
        for each in widths
        for threads, cost in _teams(space, each, kept, reduced, target)
    }
    width, threads = min(costs, key=costs.__getitem__, default=(width, MOST_THREADS))
    if space.domain.scans and not space.domain.reductions:
        threads = min(threads, max(scan_threads(positions(space, kept, width), target), WARP))
    steps = -(-positions(space, reduced, width) // threads)
    is_idle = steps * step_bytes(space, width) <= _IDLE_THREAD and not is_small
    teams = max((THREADS if is_idle else FEWEST_THREADS) // threads, 1)
    tiling = Tiling(width, kept, reduced, teams, threads, steps)
    if steps <= _most_steps(space, width):
        return tiling
    tiling = looped(space, tiling, is_lean=bool(space.skew))
    if space.skew and row_groups(space, tiling) >= 4 * target.multiprocessors:
        return replace(tiling, inner_threads=min(threads, THREADS), steps=1)
    return split(space, tiling, target)


def _teams(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Iterator[tuple[int, float]]:
    """With their costs: few idle steps, and about the usual number of them."""
    count = positions(space, reduced, width)
    # A heavy element's values leave registers for only half as many.
    elements = 16 if work(space) >= HEAVY_ELEMENT else 32
    hiding_latency = min(elements // width, 16)
    in_all = count * positions(space, kept, width)
    filling_gpu = power_of_two(in_all // (BUSY_THREADS * target.multiprocessors) + 1)
    limit = _most_steps(space, width)
    usual = min(hiding_latency, limit, filling_gpu)
    most = min(usual * 5 / 4, limit)
    # Eight neighbours read a whole cache line.
    fewest = min(8, power_of_two(count - 1) // 2)
    for threads in _TEAMS if count <= usual * MOST_THREADS else ():
        steps = -(-count // threads)
        if threads >= fewest and steps <= most:
            idling = threads * steps / count
            yield threads, idling + abs(math.log2(steps / usual)) / 5 + (threads > WARP) / 20


def _most_steps(space: Space, width: int) -> int:
    """Each step is unrolled, and that of a skewed row has the code for its ends too."""
    unrolled = _MOST_ROW_STEPS if passes(space) > 1 and not space.skew else _MOST_STEPS
    return min(_MOST_NARROW_STEPS if width < 4 else unrolled, held_steps(space, width))
