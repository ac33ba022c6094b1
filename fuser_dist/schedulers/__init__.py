"""Schedulers turn segments into kernel IR. Each takes a class of graphs, or says why not."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from fuser_dist.schedulers.attention import NO_ATTENTION, TiledAttention
from fuser_dist.schedulers.nest import Columns, Normalization, Pointwise, Transpose
from fuser_dist.schedulers.row_tile import NO_PRODUCT, RowTile
from fuser_dist.schedulers.scheduler import Scheduler, Segment, Target

SCHEDULERS: tuple[Scheduler, ...] = (
    TiledAttention(),
    RowTile(),
    Transpose(),
    Pointwise(),
    Columns(),
    Normalization(),
)
"""In order of preference."""


@dataclass(frozen=True)
class Choice:
    segment: Segment
    target: Target
    scheduler: Scheduler | None
    """None leaves the segment to ATen."""

    @property
    def reason(self) -> str:
        """Why the scheduler that came nearest refused: that for attention or products, if any.

        It names the segment's values, so like segments do not share it.
        """
        passed_over = takewhile(lambda each: each is not self.scheduler, SCHEDULERS)
        refusals = (each.refusal(self.segment, self.target) for each in passed_over)
        return next((why for why in refusals if why and why not in (NO_ATTENTION, NO_PRODUCT)), "")


def choose(segment: Segment, target: Target) -> Choice:
    return Choice(segment, target, _first_to_accept(segment, target))


@lru_cache(1024)
def _first_to_accept(segment: Segment, target: Target) -> Scheduler | None:
    return next((each for each in SCHEDULERS if each.refusal(segment, target) is None), None)
