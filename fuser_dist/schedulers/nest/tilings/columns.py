"""The tiling of a nest that reduces or scans down columns. A block has a strip of them.

Each lane of a vector has sums of its own, which all threads down a column must merge, and a meeting
of blocks takes longer than a launch. So strips get narrow before columns are split among blocks.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.passes import (
    held_steps,
    looped,
    passes,
    scan_threads,
    split,
)
from fuser_dist.schedulers.nest.tilings.tiling import (
    FEWEST_THREADS,
    MOST_THREADS,
    SECTOR,
    THREADS,
    Tiling,
    positions,
    power_of_two,
    row_groups,
    waves,
)
from fuser_dist.schedulers.scheduler import Target

_ENOUGH_BLOCKS, _IN_FLIGHT = 1.9, 2048
"""The blocks, and the elements of their steps, that keep a multiprocessor busy."""
_FEW_WAVES = 4
_FEW_SUMS = 2
"""For each lane. With more, wide vectors leave too few registers."""
_FEW_STEPS, _STEPS, _MOST_STEPS = 4, 8, 16
_MOST_DOWN = 128
"""The threads that hold a column between them."""


def choose(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    filled, is_scanned = waves(space, target), bool(space.domain.scans)
    if filled <= 1 and not is_scanned:
        return _for_latency(space, min(width, 2), kept, reduced, target)
    is_revisited = passes(space) > 1
    narrow = min(width, 4) if is_revisited else width
    tiling = _wide_strip(space, narrow, kept, reduced, target)
    if tiling.steps <= _most_steps(space, narrow):
        return tiling
    if filled <= _FEW_WAVES and not is_scanned:
        return _for_latency(space, min(width, 4), kept, reduced, target)
    if is_revisited and (tall := _tall_strip(space, tiling)).steps <= _most_steps(space, narrow):
        return tall
    if sum(len(node.results) for node in space.domain.reductions) <= _FEW_SUMS:
        tiling = _wide_strip(space, width, kept, reduced, target)
    return _for_long_columns(space, looped(space, tiling), target)


def _wide_strip(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    """With no more threads down a column than hold it, or fill the GPU."""
    columns, count = positions(space, kept, width), positions(space, reduced, width)
    is_turned = any(space.is_turnable(x) and space.is_large(x) for x in space.accesses)
    across = min(power_of_two(columns), WARP // 2 if width >= 4 or is_turned else WARP)
    holding = power_of_two(-(-count // _most_steps(space, width)))
    filling = min(scan_threads(columns, target), power_of_two(count))
    is_only_scanned = space.domain.scans and not space.domain.reductions
    down = min(filling if is_only_scanned else max(holding, filling), THREADS // across)
    across = max(across, FEWEST_THREADS // down)
    return Tiling(width, kept, reduced, across, down, -(-count // down))


def _tall_strip(space: Space, wide: Tiling) -> Tiling:
    """To hold longer columns, so that later passes need not read them again."""
    count = positions(space, wide.inner, wide.width)
    across = min(SECTOR // wide.width, 8, wide.outer_threads)
    down = min(power_of_two(-(-count // _STEPS)), MOST_THREADS // across)
    across = max(across, FEWEST_THREADS // down)
    return replace(wide, outer_threads=across, inner_threads=down, steps=-(-count // down))


def _for_latency(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    """Of tensors that lie in the cache, so that a strip may be narrower than a sector."""
    columns, count = positions(space, kept, width), positions(space, reduced, width)
    down = min(power_of_two(-(-count // _FEW_STEPS)), _MOST_DOWN)
    steps = -(-count // down)
    if steps > _most_steps(space, width):
        across = min(power_of_two(columns), 8)
        tiling = Tiling(width, kept, reduced, across, THREADS // across, steps)
        return split(space, looped(space, tiling), target)
    across = THREADS // down
    if across * width < SECTOR and columns > across * target.multiprocessors:
        across *= 2
    return Tiling(width, kept, reduced, across, down, steps)


def _for_long_columns(space: Space, wide: Tiling, target: Target) -> Tiling:
    """The widest strips that fill the GPU. If none do, blocks share them, and merge their sums."""

    def strip(across: int, threads: int) -> Tiling:
        return replace(wide, outer_threads=across, inner_threads=threads // across)

    is_cooperative, multiprocessors = passes(space) > 1, target.multiprocessors
    elements = SECTOR if is_cooperative or space.domain.scans else 2 * SECTOR
    narrowest = min(elements // wide.width, wide.outer_threads)
    for across in (each for each in (32, 16, 8, 4, 2) if narrowest <= each <= wide.outer_threads):
        blocks = row_groups(space, strip(across, THREADS))
        if blocks >= _ENOUGH_BLOCKS * multiprocessors:
            is_enough = blocks * THREADS * wide.width >= _IN_FLIGHT * multiprocessors
            return strip(across, THREADS if is_enough else MOST_THREADS)
    if space.domain.scans:
        return strip(narrowest, THREADS)
    columns = positions(space, wide.outer, wide.width)
    balanced = power_of_two(math.isqrt(columns))
    across = min(wide.outer_threads, max(balanced, 2 * SECTOR // wide.width))
    if is_cooperative and _splits_sectors(space):
        across = max(across, min(power_of_two(columns) // 2, WARP))
    shared = looped(space, strip(across, THREADS), is_lean=True)
    if is_cooperative and wide.width < 8:
        # Only two such blocks are resident, which leaves registers for more loads.
        shared = replace(shared, steps=2 * shared.steps)
    if is_cooperative and row_groups(space, shared) <= 2:
        # Every block merges the sums of all, so with this many, half as many large ones win.
        large = replace(shared, inner_threads=2 * shared.inner_threads)
        return split(space, large, target, blocks=1)
    return split(space, shared, target)


def _splits_sectors(space: Space) -> bool:
    """Whether a large tensor's rows start within them. Neighbouring strips then share those."""
    return any(
        access.stride(axis) * access.tensor.dtype.itemsize % (2 * SECTOR)
        for access in space.accesses
        if access.tensor and space.is_large(access)
        for axis in space.reduced
    )


def _most_steps(space: Space, width: int) -> int:
    return min(_MOST_STEPS if passes(space) > 1 else _STEPS, held_steps(space, width))
