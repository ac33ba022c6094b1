"""The tiling of a kernel with column sums, all of whose blocks are resident at once.

Its threads hold a row and their sums in registers, so those decide how many rows are in flight.
"""

from __future__ import annotations

import math
from dataclasses import replace

from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.nest.domain import Domain
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.nest.tilings.tiling import (
    FEWEST_THREADS,
    MOST_THREADS,
    Tiling,
    positions,
    power_of_two,
    row_groups,
    waves,
)
from fuser_dist.schedulers.scheduler import Refused, Target

_SCHEDULERS, _REGISTERS = 4, 512
"""Each of a multiprocessor's schedulers has this many registers for each lane."""
_MOST_RESIDENT_THREADS = 1024
_MOST_ELEMENTS = 32
_AMPLE_REGISTERS = 208
"""Beyond this estimate the compiler spills some."""
_OTHER_REGISTERS = 48
"""For indices, addresses and the work on one vector."""
_RESERVED_BYTES = 1024
"""Of shared memory, for each block."""
_FEWEST_ROUNDS = 4
"""With fewer rows for each team, the shares would be as large as the rows."""
_FEW_ROWS = 256
"""So few are best all taken at once, by as many threads as they have vectors."""


def check_column_sums(domain: Domain, target: Target) -> None:
    length = math.prod(domain.extents[axis] for axis in domain.reduced)
    rows = math.prod(domain.extents[axis] for axis in domain.summed)
    batches = math.prod(domain.extents) // (length * rows)
    if 2 * batches > target.multiprocessors:
        raise Refused(f"its {batches} sums across rows would not share the blocks evenly")
    if not _resident(MOST_THREADS, _registers(domain, -(-length // MOST_THREADS), True)):
        raise Refused(f"the sums across rows of {length} do not fit in registers")
    for value, indices in domain.uses:
        is_whole = math.prod(value.shape) == math.prod(domain.extents)
        if (
            is_whole
            and value in domain.graph.inputs
            and domain.reduced.isdisjoint(indices[-1].axes)
        ):
            raise Refused(f"{value} is transposed, and its tile would leave too few registers")


def with_column_sums(space: Space, tiling: Tiling, target: Target) -> Tiling:
    """`tiling` is what the rows alone would get."""
    if tiling.staged:
        sizes = sum(x.tensor.dtype.itemsize for x in tiling.staged if x.tensor)
        fitting = target.shared_memory // (tiling.rows * tiling.columns * sizes + _RESERVED_BYTES)
        tiling = _fitted(space, tiling)
        tiling = replace(tiling, resident=max(min(tiling.resident or 1, fitting), 1))
        rounds = 1
    else:
        count = positions(space, tiling.inner, tiling.width)
        fewest = -(-count // MOST_THREADS)
        steps = range(fewest, max(_MOST_ELEMENTS // tiling.width, fewest) + 1)
        options = [_fitted(space, _in_steps(tiling, count, each)) for each in steps]
        ample = [each for each in options if _registers_of(space, each) <= _AMPLE_REGISTERS]
        tiling = max(ample or options, key=lambda each: (each.resident or 0) * each.outer_threads)
        filled = waves(space, target)
        rounds = 1 if filled <= 1 else _FEWEST_ROUNDS
        if _has_ragged_parts(space):
            tiling = options[0]
        if positions(space, tiling.outer + space.batch, 1) <= _FEW_ROWS or filled < 1 / 4:
            tiling, rounds = options[0], 1
    resident = tiling.resident or 1
    room = resident * target.multiprocessors // positions(space, space.batch, 1)
    shares = min(room, -(-row_groups(space, tiling) // rounds))
    return replace(tiling, resident=resident, shares=shares)


def _has_ragged_parts(space: Space) -> bool:
    """Each piece of a concatenation's vector takes registers for its address and its test."""
    reads = space.reads.values()
    large = [x for x in reads if x.tensor and space.is_large(x) and not x.groups]
    return any(x.ranges for x in reads) and not all(x.is_vector(space.along, 4) for x in large)


def _in_steps(tiling: Tiling, count: int, steps: int) -> Tiling:
    """A team is a part of a warp, or whole warps."""
    threads = -(-count // steps)
    threads = power_of_two(threads) if threads < WARP else -(-threads // WARP) * WARP
    teams = max(FEWEST_THREADS // threads, 1)
    return Tiling(tiling.width, tiling.outer, tiling.inner, teams, threads, -(-count // threads))


def _fitted(space: Space, tiling: Tiling) -> Tiling:
    return replace(tiling, resident=_resident(tiling.threads, _registers_of(space, tiling)))


def _resident(threads: int, registers: int) -> int:
    """How many blocks fit on a multiprocessor."""
    warps = _SCHEDULERS * (_REGISTERS // registers) if registers < _REGISTERS // 2 else 0
    return min(warps * WARP, _MOST_RESIDENT_THREADS) // threads


def _registers_of(space: Space, tiling: Tiling) -> int:
    return _registers(space.domain, tiling.steps * tiling.width, is_packed=tiling.width > 1)


def _registers(domain: Domain, elements: int, is_packed: bool) -> int:
    """Of a thread that has so many elements of a row."""
    loaded = [
        use.value.dtype.itemsize if is_packed else max(use.value.dtype.itemsize, 4)
        for use in domain.uses
        if domain.is_loaded(use.value)
        if any(not domain.reduced.isdisjoint(index.axes) for index in use.indices)
    ]
    sums = [max(node.result.dtype.itemsize, 4) for node in domain.column_sums]
    # The compiler keeps one more value of each element from one pass to the next.
    return _OTHER_REGISTERS + elements * (sum(loaded) + sum(sums) + max(sums)) // 4
