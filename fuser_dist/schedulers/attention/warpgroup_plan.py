"""The plans for Hopper: up to three warpgroups multiply by wgmma, and a fourth feeds them by TMA.

The clocks are fitted to timings of triangle attention on an H200.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

from fuser_dist.ir.ops.attention_scores import Part
from fuser_dist.kernel.hopper import REGISTER_SHARES
from fuser_dist.kernel.tiles.layout import FRAGMENT, WARP, WARPGROUP
from fuser_dist.kernel.tiles.sheet import SheetShape
from fuser_dist.kernel.tiles.strips import SIDE
from fuser_dist.schedulers.attention.plan import Plan
from fuser_dist.schedulers.attention.task import Labelled, Task
from fuser_dist.schedulers.scheduler import Target

_WARPS = WARPGROUP // WARP
_SPARE_REGISTERS, _ROW_REGISTERS = 28, 7
"""For addresses and counters: of a thread, and of each row of queries that it owns."""
_BARRIER_BYTES = 128

# In clocks of a multiprocessor, for 64 x 64 logits: their elementwise work, and a step's waits.
_FORWARD, _BACKWARD, _WAITS = 300, 400, 50
_IDLING = {1: 2.0, 2: 1.25, 3: 1.0}
"""Fewer consumers hide less of each other's waits."""
_TILE, _TURN = 150, 1500
_LOADED_BYTES, _ADDED_BYTES = 24, 12
"""In a clock."""


@dataclass(frozen=True, eq=False)
class WarpgroupPlan(Plan):
    owned_depth: int = 2
    team = _WARPS

    @property
    def consumers(self) -> int:
        return self.warps // _WARPS

    @property
    def threads(self) -> int:
        return WARPGROUP * (self.consumers + 1)

    @property
    def lags(self) -> bool:
        return self.depth > 2

    @property
    def register_shares(self) -> tuple[int, int]:
        return REGISTER_SHARES[self.consumers]

    def launched_blocks(self, target: Target) -> int:
        return min(self.blocks, target.multiprocessors)

    def resident_blocks(self, target: Target) -> int:
        return 1

    def sheet(self, x: Labelled) -> SheetShape:
        return replace(super().sheet(x), is_boxed=True)

    def stages(self, x: Labelled) -> int:
        return self.depth if self.task.streams(x) else self.owned_depth

    @cached_property
    def registers(self) -> int:
        task, floats = self.task, FRAGMENT.registers
        words = floats // 2
        kept = self._summed_registers + _ROW_REGISTERS * (not task.owns_keys)
        passing = floats * len(task.products) + words * len(self._summed_heads)
        passing += (floats + words) * (Part.D_PLANE in task.results)
        passing += (words if task.adds_pairs else floats) * any(x.is_plane for x in task.biases)
        # Each column has statistics of its own.
        return self.rows * kept + self.across * passing + 8 * task.owns_keys + _SPARE_REGISTERS

    def clocks(self, target: Target) -> float:
        task, logits = self.task, self.rows * self.positions * self.length
        terms = SIDE * (sum(task.fragments(x) for x, _ in task.products) + self._summed_fragments)
        square = (_BACKWARD if task.is_backward else _FORWARD) + terms + _WAITS * 64 / self.step
        computed = (logits / 64**2 * square + _TILE) * _IDLING[self.consumers]
        loaded = sum(map(self._bytes, filter(task.streams, task.staged))) / _LOADED_BYTES
        added = 4 * self.positions * self.length * (Part.D_PLANE in task.results) / _ADDED_BYTES
        # With two stages, a load waits for the slowest consumer.
        tile = max(computed, loaded + added) * (1.1 if self.depth == 2 else 1)
        tiles = -(-task.extents[task.streamed] // self.length)
        turn = tile * tiles + _TURN * (3 - self.owned_depth)
        return turn * -(-self.blocks // target.multiprocessors) * -(-self.turns // self.parts)


def warpgroup_plans(task: Task, target: Target) -> Iterator[WarpgroupPlan]:
    """Those that fit. The deepest come first, and so win ties."""
    rows = range(min(task.rows, 4), 0, -1)
    for consumers, count, step, depth, owned_depth in itertools.product(
        (3, 2, 1), rows, (64, 32), (4, 3, 2), (2, 1)
    ):
        plan = WarpgroupPlan(
            task, _WARPS * consumers, 1, count, 64, step, False, depth, owned_depth
        )
        has_room = plan.shared_memory + _BARRIER_BYTES <= target.shared_memory
        if has_room and plan.registers <= plan.register_shares[0]:
            yield plan
