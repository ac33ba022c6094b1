"""When an input's panel is loaded, and how long it stays in its consumer's ring."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fuser_dist.kernel.tiles.box import boxes_for
from fuser_dist.schedulers.row_tile.program import EACH, Input


@dataclass(eq=False)
class InputLoad:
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
    return boxes_for(value.value.dtype)


def input_loads(steps: Sequence[tuple[Sequence[Input], int]], slots: int) -> list[InputLoad]:
    """`steps` holds the inputs and the panel that each step reads.

    A ring is refilled in order, so a panel that stays holds up all that would follow it. It stays
    for another use if that leaves room to load ahead; otherwise it comes again, from the cache.
    """
    room = max(slots - 2, min(slots, 4))
    found: list[InputLoad] = []
    latest: dict[tuple[Input, int], InputLoad] = {}
    taken = 0
    for step, (values, panel) in enumerate(steps):
        if values and panel == EACH:
            latest.clear()
        reused = [latest[value, panel] for value in values if (value, panel) in latest]
        reused.sort(key=lambda load: load.position)
        end = taken + sum(map(boxes_per_panel, values)) - sum(load.boxes for load in reused)
        while reused and end - reused[0].position > room:
            end += reused.pop(0).boxes
        for value in values:
            if latest.get((value, panel)) not in reused:
                latest[value, panel] = InputLoad(value, panel, taken, step, step)
                found.append(latest[value, panel])
                taken += boxes_per_panel(value)
            latest[value, panel].last = step
    return found
