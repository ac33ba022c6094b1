"""The tiling of a nest that reduces or scans, along rows or down columns."""

from __future__ import annotations

import math
from dataclasses import replace

from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import (
    BUSY_THREADS,
    FEWEST_THREADS,
    MOST_THREADS,
    THREADS,
    Tiling,
    positions,
    power_of_two,
    row_groups,
    waves,
)
from fuser_dist.schedulers.scheduler import Target

_TEAMS = (1, 2, 4, 8, 16, 32, 64, 96, 128, 192, 256, 384, 512)
"""How many threads may share a row."""
_USUAL_BYTES, _HELD_BYTES = 192, 256
"""What a thread should keep in registers from one pass to the next, and the most that it may."""
_MOST_STEPS = 6
_MOST_ROW_STEPS = 12
"""Where more steps save reading a row again."""
_MOST_COLUMN_STEPS = 12
_MOST_NARROW_STEPS = 20
_SHORT_COLUMN, _LONG_COLUMN = 8, 4096
_SECTOR_PAIR = 32
"""Elements of a half type, which memory delivers together."""
_MANY_COLUMNS = 1 << 16
"""Enough to fill a GPU with a thread for each."""
_FEW_WAVES = 4
_STRIP_STEPS, _MOST_STRIP_STEPS = 4, 16
_STRIP_THREADS = 128
"""The most that share a column, of those that a block holds whole."""
_IDLE_THREAD = 16
"""Bytes. With no more for each thread, small blocks end faster than a GPU can start them."""


def choose(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    filled = waves(space, target)
    is_row = space.along in reduced
    if is_row and filled < 1 / 4 and not space.skew:
        width = min(width, 4)
    tiling = _by_bandwidth(space, width, kept, reduced, target)
    if is_row or space.domain.scans or filled > (1 if tiling.is_held else _FEW_WAVES):
        return tiling
    return _in_strips(space, replace(tiling, width=min(width, 2 if filled <= 1 else 4)), target)


def _by_bandwidth(
    space: Space, width: int, kept: tuple[int, ...], reduced: tuple[int, ...], target: Target
) -> Tiling:
    count, others = positions(space, reduced, width), positions(space, kept, width)
    step_bytes = _step_bytes(space, width)
    if space.along in reduced:
        threads = _row_threads(count, _usual_steps(count * others, width, step_bytes, target))
        is_idle = count * step_bytes <= _IDLE_THREAD * threads and waves(space, target) > 1
        block = THREADS if is_idle else FEWEST_THREADS
    else:
        threads, block = _column_threads(space, count, others, width), THREADS
    if space.domain.scans and not space.domain.reductions:
        threads = min(threads, _scan_threads(space, others, target))
    tiling = Tiling(width, kept, reduced, max(block // threads, 1), threads, -(-count // threads))
    if tiling.steps <= min(max(_HELD_BYTES // step_bytes, 1), _most_steps(space, width)):
        return tiling
    tiling = replace(tiling, steps=max(min(64 // step_bytes, 4), 1), is_held=False)
    if space.skew and row_groups(space, tiling) >= 4 * target.multiprocessors:
        return replace(tiling, inner_threads=min(threads, THREADS), steps=1)
    return tiling if space.domain.scans else _split(space, tiling, target)


def _in_strips(space: Space, tiling: Tiling, target: Target) -> Tiling:
    """Few columns go to many blocks, a narrow strip each. A meeting of blocks takes longer than a
    kernel's launch, and so do the merges of a wide vector's many sums."""
    width, axes = tiling.width, (tiling.outer, tiling.inner)
    columns, count = (positions(space, each, width) for each in axes)
    down = min(power_of_two(-(-count // _STRIP_STEPS)), _STRIP_THREADS)
    steps = -(-count // down)
    most_steps = _MOST_STRIP_STEPS if _passes(space) > 1 else _MOST_STRIP_STEPS // 2
    if steps > min(most_steps, _HELD_BYTES // _step_bytes(space, width)):
        across = min(power_of_two(columns), 8)
        looped = Tiling(width, *axes, across, THREADS // across, _STRIP_STEPS, is_held=False)
        return _split(space, looped, target)
    across = THREADS // down
    if across * width < _SECTOR_PAIR // 2 and columns > across * target.multiprocessors:
        across *= 2
    return Tiling(width, *axes, across, down, steps)


def _step_bytes(space: Space, width: int) -> int:
    """What a thread loads for each position."""
    loaded = (
        x.tensor.dtype.itemsize * (width if space.along in x.axes else 1)
        for x in space.reads.values()
        if x.tensor and not x.axes.isdisjoint(space.reduced)
    )
    return max(sum(loaded), 2 * width)


def _most_steps(space: Space, width: int) -> int:
    """Each step is unrolled, and that of a skewed row has the code for its ends too."""
    if space.along not in space.reduced:
        return _column_steps(space)
    if width < 4:
        return _MOST_NARROW_STEPS
    return _MOST_ROW_STEPS if _passes(space) > 1 and not space.skew else _MOST_STEPS


def _column_steps(space: Space) -> int:
    return _MOST_COLUMN_STEPS if _passes(space) > 1 else _SHORT_COLUMN


def _usual_steps(count: int, width: int, step_bytes: int, target: Target) -> int:
    """Along a row, in a kernel of so many positions in all."""
    hiding_latency = min(32 // width, 16)
    filling_registers = _USUAL_BYTES // step_bytes
    filling_gpu = power_of_two(count // (BUSY_THREADS * target.multiprocessors) + 1)
    return max(min(hiding_latency, filling_registers, filling_gpu), 1)


def _row_threads(count: int, usual: int) -> int:
    """For a row of so many positions: few idle steps, and about the `usual` number of them."""
    # Eight neighbours read a whole cache line.
    fewest = min(8, power_of_two(count) // 2)

    def cost(threads: int) -> float:
        steps = -(-count // threads)
        return threads * steps / count + abs(math.log2(steps / usual)) / 5 + (threads > WARP) / 20

    if count > usual * MOST_THREADS:
        return MOST_THREADS
    fitting = (n for n in _TEAMS if n >= fewest and -(-count // n) <= usual * 5 / 4)
    return min(fitting, key=cost)


def _column_threads(space: Space, count: int, columns: int, width: int) -> int:
    """Down a column of so many positions. Many short ones need few threads to merge their sums."""
    if columns >= _MANY_COLUMNS:
        count = 1 if count <= _column_steps(space) else -(-count // _SHORT_COLUMN)
    is_turned = any(space.is_turnable(x) and space.is_large(x) for x in space.accesses)
    across = WARP // 2 if width == 8 or is_turned else WARP
    if count >= _LONG_COLUMN and not is_turned and not space.domain.scans:
        # The blocks that share some columns each merge all their sums, so there must be few.
        across = min(across, max(power_of_two(math.isqrt(columns)), _SECTOR_PAIR // width))
    return min(power_of_two(count), THREADS // min(power_of_two(columns), across))


def _scan_threads(space: Space, scans: int, target: Target) -> int:
    """No more than fill the GPU, since a team of several warps meets twice in each step."""
    filling = power_of_two(-(-BUSY_THREADS * target.multiprocessors // scans))
    return max(filling, WARP) if space.along in space.reduced else filling


def _split(space: Space, tiling: Tiling, target: Target) -> Tiling:
    """Where there are too few rows to fill the GPU, several blocks share each."""
    # Blocks that wait for each other must all be resident: two of them fit on a multiprocessor.
    cooperative = _passes(space) > 1
    # Nor does a second wave of blocks pay, so no more are made than any register count admits.
    room = target.multiprocessors * (2 if cooperative else 1024 // tiling.threads)
    most, count = room // row_groups(space, tiling), positions(space, tiling.inner, tiling.width)
    if count // tiling.inner_threads <= most:
        tiling = replace(tiling, steps=1)  # Even so the GPU is not full.
    splits = min(most, count // (2 * tiling.span))
    if splits < 2:
        return tiling
    resident = 2 if cooperative else None
    return replace(tiling, splits=splits, is_cooperative=cooperative, resident=resident)


def _passes(space: Space) -> int:
    domain = space.domain
    stores = (domain.levels[x] for x in domain.graph.outputs if domain.is_per_element(x))
    return len({*domain.reductions.values(), *stores})
