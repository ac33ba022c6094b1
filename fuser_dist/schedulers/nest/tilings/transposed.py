"""The tiling of a nest whose tensors lie in two orders, and go through shared memory."""

from __future__ import annotations

from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import (
    FEWEST_THREADS,
    THREADS,
    Tiling,
    dealt,
    positions,
    power_of_two,
    waves,
)
from fuser_dist.schedulers.scheduler import Target

_SMALL_TILE_BYTES, _TILE_BYTES = 32 * 1024, 96 * 1024
_SIDE = 64
_FLAT_TILE = 16
"""The fewest rows of a tile, which are 16 bytes of the narrowest type."""
_TOLERATED_IDLING = 1.15


def choose(space: Space, width: int, kept: tuple[int, ...], target: Target) -> Tiling | None:
    """None if nothing needs turning, or no tile fits."""
    along, across = space.along, space.across
    if along is None or across is None:
        return None
    staged = tuple(x for x in space.accesses if space.is_turnable(x) and x.strides.get(across) == 1)
    sizes = [x.tensor.dtype.itemsize for x in staged if x.tensor]
    if space.reduced:
        covered = positions(space, (along,), width)
    else:
        side = _side(space.extents[along])
        width = min(width, side // 8)
        covered = side // width
    threads = min(max(power_of_two(covered), 8), 32)
    steps = -(-covered // threads)
    line_bytes = threads * steps * width * sum(sizes)
    heights = [_SIDE // 2]
    # A block loads all of its tile before it computes, so several must share a multiprocessor.
    if min(sizes) < 4 and _SIDE * line_bytes <= _SMALL_TILE_BYTES:
        heights.insert(0, _side(space.extents[across]))
    if space.extents[across] <= _FLAT_TILE or (waves(space, target) < 1 / 4 and not space.reduced):
        heights = [_FLAT_TILE]
    moves_in_vectors = all(x.is_vector(across, 4) for x in staged)
    outer = (*(axis for axis in kept if axis not in (along, across)), across)
    for rows in heights:
        if rows * line_bytes <= min(_TILE_BYTES, target.shared_memory):
            is_light = (moves_in_vectors or rows < _SIDE) and not space.reduced
            teams = min((FEWEST_THREADS if is_light else THREADS) // threads, rows)
            tiling = Tiling(width, outer, (along,), teams, threads, steps, staged=staged, rows=rows)
            return dealt(space, tiling)
    return None


def _side(extent: int) -> int:
    """Of a tile: half the usual one, if too much of that would lie past the end."""
    whole, halved = (extent + -extent % side for side in (_SIDE, _SIDE // 2))
    return _SIDE // 2 if whole > _TOLERATED_IDLING * halved else _SIDE
