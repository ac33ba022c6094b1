"""The inputs' sheets in shared memory, and the steps in which a block's turn goes through them.

What a block owns is loaded once a turn. What streams has several stages: while the warps work on
one, later tiles arrive in the others. `copying` and `feeding` are the two ways in which they do.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Expression, Operand, equal, lift, select
from fuser_dist.kernel.tiles.sheet import Sheet
from fuser_dist.schedulers.attention.plan import Plan
from fuser_dist.schedulers.attention.position import Position
from fuser_dist.schedulers.attention.task import Labelled


@dataclass(frozen=True)
class Step:
    stage: Expression
    offset: Expression
    """Within the tile."""
    first: Expression
    """Within the streamed sequence."""
    is_first: Expression
    is_last: Expression
    previous: Step | None = None
    """If the plan `lags`. The first has one of its own tile."""

    @property
    def adds_last_row(self) -> Expression:
        """A plan that lags leaves its last row's products to the next step, if there is one."""
        return self.is_last if self.previous else lift(True)


class Sheets:
    def __init__(self, build: KernelBuilder, plan: Plan) -> None:
        self._plan = plan
        # Swizzled sheets come first, where they are aligned as TMA and wgmma need.
        self._memory = {
            x: build.shared(
                f"staged_{x.value.name}",
                x.value.dtype,
                plan.sheet(x).size * plan.copies(x) * plan.stages(x),
            )
            for x in sorted(plan.task.staged, key=lambda x: not plan.sheet(x).is_swizzled)
        }

    def whole(self, x: Labelled, row: Operand, stage: Operand) -> Sheet:
        plan, shape = self._plan, self._plan.sheet(x)
        number: Operand = row if plan.copies(x) > 1 else 0
        if plan.stages(x) > 1:
            number += stage * plan.copies(x)
        return Sheet(self._memory[x], shape, number * shape.size)


class Staging(ABC):
    """Of one turn. Making one waits for what the block owns."""

    def __init__(self, position: Position, sheets: Sheets) -> None:
        self.position, self._sheets, self._grid = position, sheets, position.grid
        self._build, self._plan = self._grid.build, self._grid.plan
        self._owned_stage: Operand = 0

    def sheet(self, x: Labelled, row: Operand, step: Step | None = None) -> Sheet:
        """From the warp's first position on, and from the step's."""
        return self._moved(x, row, step, self._grid.warp_offset)

    def team_sheet(self, x: Labelled, row: Operand) -> Sheet:
        """From the first position of the warps that multiply together."""
        return self._moved(x, row, None, self._grid.team_offset)

    @contextmanager
    def steps(self) -> Iterator[Step]:
        """A team of warps skips those in which it sees nothing, so they hold no barrier."""
        build, plan, task = self._build, self._plan, self._plan.task
        first = self.position.first + self._grid.team_offset
        start, stop = self.position.seen(first, plan.team * plan.warp_positions, plan.step)
        stop = build.let("team_stop", select(first < self._grid.extents[task.owned], stop, 0))
        if plan.lags:
            last_stage, last_offset = (build.variable(f"last_{x}", 0) for x in ("stage", "offset"))

        def step_at(stage: Expression, offset: Expression, first: Expression) -> Step:
            step = Step(stage, offset, first, equal(first, start), first + plan.step >= stop)
            if not plan.lags:
                return step
            earlier = build.let("earlier_stage", select(step.is_first, stage, last_stage))
            previous = replace(step, stage=earlier)
            build.assign(last_stage, stage)
            if plan.step < plan.length:
                previous = replace(previous, offset=build.let("earlier_offset", last_offset))
                build.assign(last_offset, offset)
            return replace(step, previous=previous)

        is_one_step = plan.step == plan.length
        with (
            self._tiles() as (stage, tile),
            build.loop("offset", plan.length, step=plan.step, unroll=is_one_step) as offset,
        ):
            self._prefetch(stage, tile, offset)
            streamed = build.let("first_streamed", tile + offset)
            with build.when((start <= streamed) & (streamed < stop)):
                yield step_at(stage, offset, streamed)

    def release_previous(self) -> None:  # noqa: B027
        """If the plan lags, the tile before this one has now been used for the last time."""

    @abstractmethod
    def _tiles(self) -> AbstractContextManager[tuple[Expression, Expression]]:
        """Each stage as it has arrived, and where its tile starts."""

    def _prefetch(self, stage: Expression, tile: Expression, offset: Expression) -> None:  # noqa: B027
        """Before each step of a tile, whether the warp takes it or not."""

    def _moved(self, x: Labelled, row: Operand, step: Step | None, offset: Expression) -> Sheet:
        task = self._plan.task
        moves = {task.owned: offset, task.streamed: step.offset if step else 0}
        lines, elements = (0 if axis is None else moves.get(axis, 0) for axis in x.sheet_axes)
        stage = step.stage if step and task.streams(x) else self._owned_stage
        return self._sheets.whole(x, row, stage).moved(lines, elements)
