"""What rows and columns share: a thread holds its inputs from pass to pass, or loops over them."""

from __future__ import annotations

from dataclasses import replace

from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import (
    BUSY_THREADS,
    Tiling,
    positions,
    power_of_two,
    row_groups,
)
from fuser_dist.schedulers.scheduler import Target

_RESIDENT_THREADS = 1024
"""On a multiprocessor, with 64 registers each."""
_HELD_BYTES = 256
"""The most that a thread keeps in registers."""
_LOOPED_BYTES, _LEAN_BYTES = 96, 64
"""What it loads in one turn of a loop, and where it is short of registers."""
_LOOPED_STEPS = 4


def passes(space: Space) -> int:
    domain = space.domain
    stores = (domain.levels[x] for x in domain.graph.outputs if domain.is_per_element(x))
    return len({*domain.reductions.values(), *stores})


def step_bytes(space: Space, width: int) -> int:
    """What a thread loads for each position."""
    loaded = (
        x.tensor.dtype.itemsize * (width if space.along in x.axes else 1)
        for x in space.reads.values()
        if x.tensor and not x.axes.isdisjoint(space.reduced)
    )
    return max(sum(loaded), 2 * width)


def held_steps(space: Space, width: int) -> int:
    """The most that fit in registers."""
    return max(_HELD_BYTES // step_bytes(space, width), 1)


def scan_threads(scans: int, target: Target) -> int:
    """No more than fill the GPU, since a team of several warps meets twice in each step."""
    return power_of_two(-(-BUSY_THREADS * target.multiprocessors // scans))


def looped(space: Space, tiling: Tiling, is_lean: bool = False) -> Tiling:
    most_bytes = _LEAN_BYTES if is_lean else _LOOPED_BYTES
    steps = min(most_bytes // step_bytes(space, tiling.width), _LOOPED_STEPS)
    return replace(tiling, steps=max(steps, 1), is_held=False)


def split(space: Space, tiling: Tiling, target: Target, blocks: int | None = None) -> Tiling:
    """Where there are too few rows to fill the GPU, several blocks share each. `blocks` is the
    most for each multiprocessor, if the usual number will not do."""
    # Blocks that wait for each other must all be resident: two of them fit on a multiprocessor.
    cooperative = passes(space) > 1
    # Nor does a second wave of blocks pay, so no more are made than any register count admits.
    blocks = blocks or (2 if cooperative else _RESIDENT_THREADS // tiling.threads)
    room = target.multiprocessors * blocks
    most, count = room // row_groups(space, tiling), positions(space, tiling.inner, tiling.width)
    # With so few positions, not even a step for each block fills the GPU.
    shared = replace(tiling, steps=1) if count // tiling.inner_threads <= most else tiling
    splits = min(most, count // (2 * shared.span))
    if splits < 2 or space.domain.scans:
        return tiling
    if not cooperative:
        return replace(shared, splits=splits)
    return replace(shared, splits=splits, is_cooperative=True, resident=blocks)
