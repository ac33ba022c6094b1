"""When an input's panel is loaded, and how long it stays in its consumer's ring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist.schedulers.row_tile.program import EACH, Input


@dataclass(eq=False)
class Stay:
    """A panel is taken from the ring in step `first`, and given back after step `last`."""

    value: Input
    panel: int
    position: int
    """How many boxes came before it."""
    first: int
    last: int

    @property
    def boxes(self) -> int:
        return boxes_per_panel(self.value)


def boxes_per_panel(value: Input) -> int:
    return value.value.dtype.itemsize // 2


def stays(steps: Sequence[tuple[Sequence[Input], int]], slots: int) -> list[Stay]:
    """`steps` holds the inputs and the panel that each step reads.

    A ring is refilled in order, so a panel that stays holds up all that would follow it. It stays
    for another use if that leaves room to load ahead; otherwise it comes again, from the cache.
    """
    room = max(slots - 2, min(slots, 4))
    found: list[Stay] = []
    latest: dict[tuple[Input, int], Stay] = {}
    taken = 0
    for step, (values, panel) in enumerate(steps):
        if values and panel == EACH:
            latest.clear()
        earlier = sorted(
            filter(None, (latest.get((x, panel)) for x in values)), key=lambda s: s.position
        )
        end = taken + sum(map(boxes_per_panel, values)) - sum(stay.boxes for stay in earlier)
        while earlier and end - earlier[0].position > room:
            end += earlier.pop(0).boxes
        for value in values:
            if (stay := latest.get((value, panel))) not in earlier:
                found.append(stay := Stay(value, panel, taken, step, step))
                latest[value, panel], taken = stay, taken + stay.boxes
            assert stay is not None
            stay.last = step
    return found
