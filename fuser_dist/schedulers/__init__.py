"""Schedulers turn segments into kernel IR. Each takes a class of graphs, or says why not."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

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
    scheduler: Scheduler | None
    """None leaves the segment to ATen."""
    refusals: Mapping[str, str]
    """Why each scheduler that was passed over refused, by its name."""

    @property
    def reason(self) -> str:
        """Why the scheduler that came nearest refused: that for attention or products, if any."""
        whys = [why for why in self.refusals.values() if why not in (NO_ATTENTION, NO_PRODUCT)]
        return whys[0] if whys else ""


@lru_cache(1024)
def choose(segment: Segment, target: Target) -> Choice:
    refusals: dict[str, str] = {}
    for scheduler in SCHEDULERS:
        if (refusal := scheduler.refusal(segment, target)) is None:
            return Choice(scheduler, refusals)
        refusals[scheduler.name] = refusal
    return Choice(None, refusals)
