"""How many threads, steps and blocks a loop nest gets.

A thread has one position among the outer axes, and loops over positions of the inner ones. For a
reduction the inner axes are the reduced ones. A position is a vector of `width` elements.

The rules are fitted to timings of the wide benchmark's kernels on an H200.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.ops import Accumulate
from fuser_dist.kernel.tiles.layout import WARP
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.ops import instructions_for
from fuser_dist.schedulers.nest.space import WINDOWS, Space
from fuser_dist.schedulers.scheduler import Target

FEWEST_THREADS, _THREADS, MOST_THREADS = 128, 256, 512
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
_SHORT_ROW = 16
_OUTER_PRODUCT_STEPS = 8
_BUSY_THREADS = 512
"""For each multiprocessor. With fewer, a kernel takes as long as one thread does."""
_SLOW_ELEMENT = 96
"""Instructions."""
_MANY_COLUMNS = 1 << 17
"""Enough to fill a GPU with a thread for each."""
_LINE, _LINES_PER_BYTE = 128, 3
"""The cache gives a warp about so many lines while memory gives each of its threads a byte."""
_SMALL_TILE_BYTES, _TILE_BYTES = 32 * 1024, 96 * 1024
_FLAT_TILE = 16
"""The fewest rows of a tile, which are 16 bytes of the narrowest type."""


@dataclass(frozen=True)
class Tiling:
    width: int
    outer: tuple[int, ...]
    inner: tuple[int, ...]
    outer_threads: int
    inner_threads: int
    steps: int
    """How many positions a thread loads before it computes any."""
    splits: int = 1
    """Among how many blocks the inner positions are dealt."""
    is_held: bool = True
    """Whether `steps` cover them all, so that later passes find the inputs in registers."""
    is_cooperative: bool = False
    staged: tuple[Access, ...] = ()
    """The tensors that go through shared memory, a tile of `rows` across by `columns` along."""
    rows: int = 1
    resident: int | None = None
    """How many blocks must fit on a multiprocessor, if they wait for each other."""
    shares: int = 0
    """Among how many blocks the rows of the column sums are dealt, if there are any."""

    @property
    def threads(self) -> int:
        return self.outer_threads * self.inner_threads

    @property
    def span(self) -> int:
        """The inner positions that a block covers at a time."""
        return self.inner_threads * self.steps

    @property
    def columns(self) -> int:
        return self.span * self.width

    def __str__(self) -> str:
        return (
            f"{self.outer_threads} x {self.inner_threads} threads, "
            f"{self.steps} steps of {self.width} elements"
        )


def positions(space: Space, axes: tuple[int, ...], width: int) -> int:
    return math.prod(space.positions(axis, width if axis == space.along else 1) for axis in axes)


def row_groups(space: Space, tiling: Tiling) -> int:
    """How many blocks would cover the outer axes at one time."""
    if not tiling.staged:
        return -(-positions(space, tiling.outer, tiling.width) // tiling.outer_threads)
    tiles = -(-space.extents[tiling.outer[-1]] // tiling.rows)
    return positions(space, tiling.outer[:-1], tiling.width) * tiles


def choose(space: Space, target: Target) -> Tiling:
    width = min(_width(space), _widest_atomic(space, target))
    # The vector axis is last, so that neighbouring threads touch neighbouring memory.
    axes = sorted(space.extents, key=lambda axis: axis == space.along)
    kept = tuple(axis for axis in axes if axis not in (*space.reduced, *space.batch))
    reduced = tuple(axis for axis in axes if axis in space.reduced)
    if space.across is not None and (tiling := _transposed(space, width, kept, target)):
        return tiling
    if not reduced:
        if tiling := _by_windows(space, width, kept) or _spread(space, width, kept, target):
            return tiling
        tilings = (_pointwise(space, each, kept) for each in (8, 4, 2, 1) if each <= width)
        return next(x for x in tilings if x.width <= 2 or not _outruns_cache(space, x))
    count = positions(space, reduced, width)
    loaded = (
        x.tensor.dtype.itemsize * (width if space.along in x.axes else 1)
        for x in space.reads.values()
        if x.tensor and not x.axes.isdisjoint(reduced)
    )
    step_bytes = max(sum(loaded), 2 * width)
    if space.along in reduced:
        usual = _usual_steps(count * positions(space, kept, width), width, step_bytes, target)
        threads, block = _row_threads(count, usual), FEWEST_THREADS
    else:
        columns = positions(space, kept, width)
        threads, block = _column_threads(space, count, columns, width), _THREADS
    if space.domain.scans and not space.domain.reductions:
        threads = min(threads, _scan_threads(space, positions(space, kept, width), target))
    tiling = Tiling(width, kept, reduced, max(block // threads, 1), threads, -(-count // threads))
    if tiling.steps <= min(max(_HELD_BYTES // step_bytes, 1), _most_steps(space, width)):
        return tiling
    tiling = replace(tiling, steps=max(min(64 // step_bytes, 4), 1), is_held=False)
    if space.skew and row_groups(space, tiling) >= 4 * target.multiprocessors:
        return replace(tiling, inner_threads=min(threads, _THREADS), steps=1)
    return tiling if space.domain.scans else _split(space, tiling, target)


def _pointwise(space: Space, width: int, axes: tuple[int, ...]) -> Tiling:
    """With several tensors and many axes, a thread's steps run along one axis. It then finds its
    other indices once, and loads once what does not move along that axis."""
    reads = [x for x in space.reads.values() if x.tensor]
    steps = 2 if width >= 4 else 4
    is_outer_product = len(axes) == 2 and not any(map(space.is_large, reads))
    if (len(axes) > 2 or is_outer_product) and len(reads) > 1 and not space.skew:
        # A warp needs the axis before the last one too, if that is short.
        is_short = len(axes) > 2 and space.extents[axes[-1]] < _SHORT_ROW
        free = reversed(axes[: -2 if is_short else -1])
        shared = {axis: sum(axis not in x.axes for x in reads) for axis in free}
        axis = max(shared, key=shared.__getitem__)
        extent = space.extents[axis]
        is_mostly_shared = axis == axes[-2] and 2 * shared[axis] > len(reads)
        if is_outer_product and extent >= 8 * _OUTER_PRODUCT_STEPS:
            steps = _OUTER_PRODUCT_STEPS
        elif not is_outer_product and is_mostly_shared and extent > 2:
            steps = 4
        if 8 * (-extent % steps) <= extent + 1:
            others = tuple(each for each in axes if each != axis)
            return Tiling(width, others, (axis,), FEWEST_THREADS, 1, steps, -(-extent // steps))
    elif any(x.ranges for x in reads):
        steps //= 2
    tiling = Tiling(width, (), axes, 1, FEWEST_THREADS, steps)
    return replace(tiling, splits=-(-positions(space, axes, width) // tiling.span))


def _by_windows(space: Space, width: int, axes: tuple[int, ...]) -> Tiling | None:
    """A thread reads all of a short axis that is last in memory, while the cache has its line."""
    turned = [x for x in space.reads.values() if space.is_turnable(x) and space.is_large(x)]
    for axis, extent in space.extents.items():
        if extent in WINDOWS and any(x.stride(axis) == 1 for x in turned):
            others = tuple(each for each in axes if each != axis)
            return Tiling(min(width, 2), others, (axis,), FEWEST_THREADS, 1, extent)
    return None


def _spread(space: Space, width: int, axes: tuple[int, ...], target: Target) -> Tiling | None:
    """Few elements that take long each, such as the sines of a short sequence, get more threads."""
    producers, elements = space.domain.graph.producers, math.prod(space.extents.values())
    work = sum(instructions_for(producers[x]) for x, _ in space.domain.uses if x in producers)
    each = power_of_two(-(-elements // (_BUSY_THREADS * target.multiprocessors)))
    if work < _SLOW_ELEMENT or each > width or space.skew:
        return None
    tiling = Tiling(each, (), axes, 1, FEWEST_THREADS, 1)
    return replace(tiling, splits=-(-positions(space, axes, each) // tiling.span))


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
    filling_gpu = power_of_two(count // (_BUSY_THREADS * target.multiprocessors) + 1)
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
    return min(power_of_two(count), _THREADS // min(power_of_two(columns), across))


def _scan_threads(space: Space, scans: int, target: Target) -> int:
    """No more than fill the GPU, since a team of several warps meets twice in each step."""
    filling = power_of_two(-(-_BUSY_THREADS * target.multiprocessors // scans))
    return max(filling, WARP) if space.along in space.reduced else filling


def _width(space: Space) -> int:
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


def _outruns_cache(space: Space, tiling: Tiling) -> bool:
    """Whether the accesses that go in pieces would keep the cache busier than the memory. The wider
    a vector is, the more cache lines a warp touches for each piece."""
    along, lines = space.along, 0.0
    if along is None or space.skew:
        return False
    for access in space.accesses:
        # A lookup along its table's rows, as in a flip, mostly reads neighbours.
        stride = access.stride(along) or int(along in access.index_axes)
        if not access.tensor or not stride or access.groups:
            continue
        if space.is_shifted(access, along, tiling.width):
            continue
        piece = access.piece(along, tiling.width) or 1
        if piece < tiling.width:
            reach = WARP * tiling.width * stride * access.tensor.dtype.itemsize
            shared_by = tiling.steps if access.axes.isdisjoint(tiling.inner) else 1
            lines += min(reach / _LINE, WARP) / piece / shared_by
    # A row's last vector would take a branch for each piece.
    if lines and space.extents[along] % tiling.width and not space.extents[along] % 2:
        return True
    # Several reads may be slices of one tensor.
    moved = max(map(space.size, space.reads.values()), default=0)
    moved += sum(map(space.size, space.writes.values()))
    return lines > _LINES_PER_BYTE * moved / math.prod(space.extents.values())


def _transposed(space: Space, width: int, kept: tuple[int, ...], target: Target) -> Tiling | None:
    along, across = space.along, space.across
    assert along is not None and across is not None
    staged = tuple(x for x in space.accesses if space.is_turnable(x) and x.strides.get(across) == 1)
    sizes = [x.tensor.dtype.itemsize for x in staged if x.tensor]
    count = positions(space, (along,), width)
    covered = count if space.reduced else 64 // width
    threads = min(max(power_of_two(covered), 8), 32)
    outer = (*(axis for axis in kept if axis not in (along, across)), across)
    is_flat = space.extents[across] <= _FLAT_TILE
    teams = min(_THREADS // threads, _FLAT_TILE) if is_flat else _THREADS // threads
    tiling = Tiling(width, outer, (along,), teams, threads, -(-covered // threads))
    # A block loads all of its tile before it computes, so several must share a multiprocessor.
    is_small = min(sizes) < 4 and 64 * tiling.columns * sum(sizes) <= _SMALL_TILE_BYTES
    heights = (_FLAT_TILE,) if is_flat else (64, 32) if is_small else (32,)
    for rows in heights:
        if rows * tiling.columns * sum(sizes) <= min(_TILE_BYTES, target.shared_memory):
            return replace(tiling, splits=-(-count // tiling.span), staged=staged, rows=rows)
    return None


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


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
