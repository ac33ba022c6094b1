"""How many threads, steps and blocks a loop nest gets.

A thread has one position among the outer axes, and loops over positions of the inner ones. For a
reduction the inner axes are the reduced ones. A position is a vector of `width` elements.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.ops import instructions_for
from fuser_dist.schedulers.nest.space import Space
from fuser_dist.schedulers.scheduler import Target

FEWEST_THREADS, THREADS, MOST_THREADS = 128, 256, 512
BUSY_THREADS = 512
"""For each multiprocessor. With fewer, a kernel takes as long as one thread does."""
SECTOR = 16
"""The elements of a half type that memory delivers together."""
HEAVY_ELEMENT = 16
"""The `work` from which instructions count beside memory."""
_ONE_WAVE = 8192
"""The elements that a multiprocessor has in flight."""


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
    turns: int = 1
    """How many short rows a team has. It loads them all before it reduces one."""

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


def dealt(space: Space, tiling: Tiling) -> Tiling:
    """With a block for each span of the inner positions."""
    return replace(tiling, splits=-(-positions(space, tiling.inner, tiling.width) // tiling.span))


def waves(space: Space, target: Target) -> float:
    """How often the elements fill the GPU. Up to a few times latency decides, and not bandwidth:
    many threads with little work each then beat wide vectors and long steps."""
    return math.prod(space.extents.values()) / (_ONE_WAVE * target.multiprocessors)


def work(space: Space) -> int:
    """About the instructions for each element, but for those that a row's elements share."""
    domain, producers = space.domain, space.domain.graph.producers
    return sum(
        instructions_for(producers[value])
        for value, indices in domain.uses
        if value in producers
        if not domain.reduced or any(domain.reduced.intersection(x.axes) for x in indices)
    )


def power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
