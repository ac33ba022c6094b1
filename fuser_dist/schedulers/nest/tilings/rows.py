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
_FEW_WAVES, _MANY_WAVES = 4, 8
"""Of elements: see `waves`."""
_BYTES_OF_TURNS = 48
"""The most that a thread loads for all of its short rows."""
_EVEN, _MANY_ROUNDS = 0.85, 4
"""Blocks are dealt evenly if they fill this share of their rounds, or take more rounds than so."""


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
        return replace(tiling, turns=_turns(space, tiling, target))
    tiling = looped(space, tiling, is_lean=bool(space.skew))
    if space.skew and row_groups(space, tiling) >= 4 * target.multiprocessors:
        return replace(tiling, inner_threads=min(threads, THREADS), steps=1)
    return _balanced(space, tiling, target)


def _turns(space: Space, tiling: Tiling, target: Target) -> int:
    """Rows as short as a point's coordinates would leave too few bytes in flight."""
    if tiling.inner_threads > 2 or space.domain.summed or waves(space, target) < _FEW_WAVES:
        return 1
    row_bytes = tiling.steps * step_bytes(space, tiling.width)
    return next((turns for turns in (4, 2) if turns * row_bytes <= _BYTES_OF_TURNS), 1)


def _balanced(space: Space, tiling: Tiling, target: Target) -> Tiling:
    """With a large block or two for each of a few hundred rows, such as an image's channels, some
    multiprocessors would have twice the work of others. Smaller blocks even that out."""
    large = split(space, tiling, target)
    rounds = row_groups(space, large) * large.splits / (2 * target.multiprocessors)
    is_even = rounds >= _EVEN * math.ceil(rounds) or rounds > _MANY_ROUNDS
    if is_even or waves(space, target) < _MANY_WAVES or space.skew or space.domain.scans:
        return large
    small = replace(tiling, inner_threads=THREADS)
    return split(space, small, target, blocks=4 if passes(space) > 1 else 16)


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
    if count == 2 and width >= 4 and passes(space) > 1:
        fewest = 2  # One thread would store half of a sector at a time.
    for threads in _TEAMS if count <= usual * MOST_THREADS else ():
        steps = -(-count // threads)
        if threads >= fewest and steps <= most:
            idling = threads * steps / count
            yield threads, idling + abs(math.log2(steps / usual)) / 5 + (threads > WARP) / 20


def _most_steps(space: Space, width: int) -> int:
    """Each step is unrolled, and that of a skewed row has the code for its ends too."""
    unrolled = _MOST_ROW_STEPS if passes(space) > 1 and not space.skew else _MOST_STEPS
    return min(_MOST_NARROW_STEPS if width < 4 else unrolled, held_steps(space, width))
