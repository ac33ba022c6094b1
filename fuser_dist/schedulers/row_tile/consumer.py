"""A consumer warpgroup: takes one tile at a time through the plan's sweeps, panel by panel."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from fuser_dist.ir.dtypes import widened
from fuser_dist.kernel.expressions import Buffer, Expression, convert, lift, select
from fuser_dist.kernel.threads import ShuffleXor
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.lanes import SUMS, WORDS, Lanes
from fuser_dist.kernel.tiles.layout import FRAGMENT, half_of
from fuser_dist.kernel.tiles.mma import Factor
from fuser_dist.schedulers.nest.reducers import reducer_for
from fuser_dist.schedulers.row_tile.fragments import Fragment, Tile
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.pipelines.pipeline import Pipeline
from fuser_dist.schedulers.row_tile.plan import Multiplication, closing, opening
from fuser_dist.schedulers.row_tile.products import TensorCores
from fuser_dist.schedulers.row_tile.program import (
    ColumnSum,
    OuterSum,
    Output,
    Result,
    RowValue,
    Vector,
    panels_in,
)
from fuser_dist.schedulers.row_tile.rows import NextTile, is_within
from fuser_dist.schedulers.row_tile.sums import Sums
from fuser_dist.schedulers.row_tile.sweeps import Accumulate, Fold, Hold, Sweep, Task


class Consumer:
    def __init__(self, frame: Frame, lanes: Lanes, pipeline: Pipeline) -> None:
        self._frame, self._build, self._plan = frame, frame.build, frame.plan
        self._lanes, self._pipeline, self._number = lanes, pipeline, pipeline.consumer
        self._cores = TensorCores(frame, lanes, pipeline)
        pipeline.start()
        self._sums = Sums(frame, lanes, self._number)
        self._next = NextTile(frame, lanes, self._number)
        self._kept: dict[tuple[RowValue, int], Buffer] = {}
        """The panels of floats that are in registers."""
        self._packed: dict[tuple[Vector, int], Buffer] = {}
        """And those that are rounded to operands."""

    def run(self) -> None:
        build, frame, plan = self._build, self._frame, self._plan
        self._next.fetch(frame.first_turn)
        with frame.turns():
            tile = Tile(frame, self._lanes, self._next)
            for number, sweep in enumerate(plan.sweeps):
                build.comment(f"Sweep {number + 1} of {len(plan.sweeps)}")
                self._sweep(sweep, tile)
            self._pipeline.flush()
            # A wgmma that is pending at the loop's end would make ptxas serialise them all.
            self._cores.settle()
            for result in plan.program.results:
                if not result.vector.width:
                    tile.store_number(result.vector.source, result.view)
        self._pipeline.finish()
        self._sums.finish()

    def _sweep(self, sweep: Sweep, tile: Tile) -> None:
        build = self._build
        needed = [x for value in sweep.computed for x in value.operands if not x.width]
        tile.prepare(
            [*needed, *(t.vector.source for t in sweep.tasks if not t.vector.source.width)]
        )
        folds = {
            t.into: reducer_for(build, t.into.node) for t in sweep.tasks if isinstance(t, Fold)
        }
        for folded, reducer in folds.items():
            tile.numbers[folded] = build.registers(folded.value.name, reducer.type, 2)
            with build.loop("half", 2, unroll=True) as half:
                build.assign(tile.numbers[folded][half], *reducer.empty())
        is_rolled = self._plan.is_rolled(sweep)
        for each in closing(sweep, 0):
            if (each.product, each.kept) not in self._kept:
                self._keep(each.product, each.kept)
                if is_rolled:
                    self._cores.clear(self._kept[each.product, each.kept])
        if is_rolled:
            self._pipeline.flush()
            self._cores.settle()
        for step, panel in self._frame.steps(sweep):
            self._panel(sweep, step, panel, tile)
            if is_rolled:
                self._pipeline.flush()
                self._cores.settle()
        for folded, reducer in folds.items():
            for bit in (1, 2):
                with build.loop("half", 2, unroll=True) as half:
                    own = tile.numbers[folded][half]
                    build.assign(
                        own, reducer.merge([own], [build.let("other", ShuffleXor(own, bit))])[0]
                    )

    def _panel(self, sweep: Sweep, step: int, panel: int, tile: Tile) -> None:
        frame, pipeline = self._frame, self._pipeline
        self._open(sweep, panel)
        if step == len(list(self._plan.steps())) - 1:
            self._next.fetch(frame.turn + frame.turn_step)
        pipeline.acquire_inputs(step)
        self._cores.settle()
        stored = frame.stored(sweep)
        operands = [each for each in map(self._staging, sweep.tasks) if each is not None]
        pipeline.claim(stored, operands)
        self._fragments(sweep, panel, tile)
        self._clear_missing_rows(sweep, panel, tile)
        pipeline.release_inputs(step)
        # A vector that is held is not read before all its panels are there.
        is_passing = any(isinstance(task, OuterSum) for task in sweep.tasks)
        if stored or is_passing or (operands and panel == sweep.panels - 1):
            pipeline.publish(stored, panel, tile.rows.corner)
        self._close(sweep, panel)

    def _fragments(self, sweep: Sweep, panel: int, tile: Tile) -> None:
        build, frame, plan = self._build, self._frame, self._plan
        for value in sweep.computed:
            if value not in sweep.products and plan.takers(value, sweep):
                self._keep(value, panel)
        for task in sweep.tasks:
            if isinstance(task, Accumulate) or (
                isinstance(task, Hold) and task.vector in plan.packed
            ):
                name = f"{task.vector.source.value.name}_packed"
                self._packed[task.vector, panel] = build.registers(name, torch.uint32, WORDS)
        results = {
            task: build.registers("elements", widened(task.vector.dtype), SUMS)
            for task in sweep.tasks
            if not isinstance(task, Fold)
        }
        shared = [t for t in results if t in frame.stored(sweep) or self._staging(t) is not None]
        with build.loop("fragment", 4, unroll=True) as number:
            at = Fragment(frame.column(panel), number)
            self._fragment(sweep, panel, tile, at, results)
            for task in (task for task in results if task not in shared):
                self._deliver(task, results[task], sweep, panel, tile, at)
        # No load from shared memory can move ahead of a store to it, so those stores come last.
        if shared:
            with build.loop("fragment", 4, unroll=True) as number:
                at = Fragment(frame.column(panel), number)
                for task in shared:
                    self._deliver(task, results[task], sweep, panel, tile, at)

    def _fragment(
        self,
        sweep: Sweep,
        panel: int,
        tile: Tile,
        at: Fragment,
        results: Mapping[Result | Hold | Accumulate, Buffer],
    ) -> None:
        build = self._build
        read = {
            x: tile.read(x, self._pipeline.inputs[x, panel], at.number)
            for x in self._frame.loaded(sweep)
        }
        tables = {x: tile.look_up(x, at) for x in self._frame.tables if x in sweep.computed}
        with build.loop("i", 8, unroll=True) as i:
            half, column = half_of(i), at.panel_column + self._lanes.column(at.number, i)
            known: dict[RowValue, Expression] = {
                x: self._kept[x, panel][8 * at.number + i] for x in (*sweep.taken, *sweep.products)
            }
            known |= {value: registers[i] for value, registers in read.items()}
            known |= {
                value: registers[FRAGMENT.own_column(i)] for value, registers in tables.items()
            }
            for value in sweep.computed:
                known[value] = tile.compute(value, known, half, column)
                if value not in sweep.products and self._plan.takers(value, sweep):
                    build.assign(self._kept[value, panel][8 * at.number + i], known[value])
            for task in sweep.tasks:
                element = tile.compute(task.vector.source, known, half, column)
                exists = is_within(column, task.vector.width)
                if isinstance(task, Fold):
                    total, reducer = (
                        tile.numbers[task.into][half],
                        reducer_for(build, task.into.node),
                    )
                    build.assign(
                        total, reducer.take([total], [select(exists, element, *reducer.empty())])[0]
                    )
                    continue
                if isinstance(task, Hold | Accumulate):
                    element = select(exists, element, lift(0, element.type))
                registers = results[task]
                build.assign(registers[8 * at.number + i], convert(element, registers.dtype))

    def _deliver(
        self, task: Task, registers: Buffer, sweep: Sweep, panel: int, tile: Tile, at: Fragment
    ) -> None:
        frame, vector, elements = self._frame, task.vector, registers.at(8 * at.number)
        match task:
            case Output(view=view) if task in frame.stored(sweep):
                box = self._pipeline.store_box(frame.stored(sweep).index(task))
                transposed = frame.geometry.is_transposed(view)
                self._lanes.write(elements, vector.dtype, box, at.number, transposed)
            case Output(view=view):
                tile.store(registers, view, at)
            case ColumnSum():
                self._sums.add_rows(task, panel, at.number, elements, tile.rows.exists)
            case OuterSum():
                self._lanes.write(elements, vector.dtype, self._passing(task), at.number)
            case _:
                if self._staging(task) is not None:
                    self._lanes.write(
                        elements, vector.dtype, self._staged(vector, panel), at.number
                    )
                if isinstance(task, Accumulate) or vector in self._plan.packed:
                    words = self._packed[vector, panel]
                    self._cores.mma.pack(words, vector.dtype, at.number, elements)

    def _clear_missing_rows(self, sweep: Sweep, panel: int, tile: Tile) -> None:
        """Rows past the end must add nothing to a sum, whatever was made of their zeros."""
        others = [each.other for each in self._plan.outer_sums]
        boxes = [
            self._passing(task) if isinstance(task, OuterSum) else self._staged(task.vector, panel)
            for task in sweep.tasks
            if isinstance(task, OuterSum) or (isinstance(task, Hold) and task.vector in others)
        ]
        if boxes:
            tile.clear_missing_rows(boxes)

    def _open(self, sweep: Sweep, panel: int) -> None:
        """Starts the products that a panel's work begins with."""
        for product in sweep.products:
            self._keep(product, panel)
        work = [self._work(each, self._operand(each)) for each in opening(sweep, panel)]
        self._cores.multiply(work)
        self._pipeline.in_use.update(a.memory for _, a, _ in work if isinstance(a, Box))

    def _keep(self, value: RowValue, panel: int) -> None:
        type = widened(value.value.dtype)
        self._kept[value, panel] = self._build.registers(value.value.name, type, SUMS)

    def _passing(self, task: OuterSum) -> Box:
        return Box(self._frame.passing[task], self._number)

    def _close(self, sweep: Sweep, panel: int) -> None:
        """Starts the products that this panel is an operand of."""
        self._cores.multiply(
            [self._work(each, self._packed[each.vector, panel]) for each in closing(sweep, panel)]
        )
        for task in sweep.tasks:
            if isinstance(task, OuterSum):
                self._pipeline.in_use |= {
                    self._frame.passing[task],
                    self._frame.staged[task.other],
                }
                self._cores.add_outer_product(
                    self._sums.totals[task, panel],
                    task.vector.dtype,
                    self._passing(task),
                    self._staged(task.other, 0),
                    panels_in(task.other.width),
                )

    def _work(self, each: Multiplication, operand: Factor) -> tuple[Multiplication, Factor, Buffer]:
        return each, operand, self._kept[each.product, each.kept]

    def _operand(self, each: Multiplication) -> Factor:
        if each.vector in self._plan.packed:
            return self._packed[each.vector, each.summed]
        return self._staged(each.vector, each.summed)

    def _staged(self, vector: Vector, panel: int) -> Box:
        return Box(self._frame.staged[vector], self._number * panels_in(vector.width) + panel)

    def _staging(self, task: Task) -> Buffer | None:
        """The shared memory from which the tensor cores will read its result."""
        if isinstance(task, OuterSum):
            return self._frame.passing[task]
        return self._frame.staged.get(task.vector) if isinstance(task, Hold) else None
