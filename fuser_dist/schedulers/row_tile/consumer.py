"""A consumer warpgroup: takes one tile at a time through the plan's sweeps, panel by panel."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert, equal, lift, select
from fuser_dist.kernel.hopper import (
    FenceProxy,
    PackFragment,
    SyncThreads,
    TmaCommit,
    TmaStore,
    TmaWait,
)
from fuser_dist.kernel.ring import Cursor, Slot
from fuser_dist.kernel.threads import ShuffleXor, SyncWarp
from fuser_dist.kernel.types import compute_type
from fuser_dist.schedulers.nest.reducers import reducer_for
from fuser_dist.schedulers.row_tile.fragments import Fragment, Lanes, Tile, half_of, is_within
from fuser_dist.schedulers.row_tile.frame import HALVES_IN_BOX, WARPGROUP, Corner, Frame
from fuser_dist.schedulers.row_tile.plan import Multiplication, closing, opening
from fuser_dist.schedulers.row_tile.products import PAIRS, SUMS, Panel, TensorCores
from fuser_dist.schedulers.row_tile.program import (
    PANEL,
    ColumnSum,
    Input,
    OuterSum,
    Output,
    RowValue,
    Vector,
    panels_in,
)
from fuser_dist.schedulers.row_tile.sums import Sums
from fuser_dist.schedulers.row_tile.sweeps import Accumulate, Fold, Hold, Sweep, Task


class Consumer:
    def __init__(self, frame: Frame, number: Expression) -> None:
        self._frame, self._build, self._plan, self._number = frame, frame.build, frame.plan, number
        self._lanes = Lanes(frame)
        self._is_elected = self._build.let("is_elected", equal(self._lanes.lane, 0))
        self._is_first = self._build.let("is_first", equal(self._build.thread % WARPGROUP, 0))
        self._inputs = Cursor(frame.input_ring, number)
        self._cores = TensorCores(frame, self._is_elected)
        self.sums = Sums(frame, self._lanes, number)
        self._store_slot = self._build.variable("store_slot", 0)
        self._boxes: dict[tuple[Input, int], list[Slot]] = {}
        self._kept: dict[tuple[RowValue, int], Buffer] = {}
        """The panels of floats that are in registers."""
        self._packed: dict[tuple[Vector, int], Buffer] = {}
        """And those that are rounded to operands."""

    def run(self) -> None:
        build, plan = self._build, self._plan
        with self._frame.tiles(self._number) as corner:
            tile = Tile(self._frame, self._lanes, corner)
            for number, sweep in enumerate(plan.sweeps):
                build.comment(f"Sweep {number + 1} of {len(plan.sweeps)}")
                self._sweep(sweep, tile, corner)
            # A wgmma that is pending at the loop's end would make ptxas serialise them all.
            self._cores.settle()
            for result in plan.program.results:
                if not result.vector.width:
                    tile.store_number(result.vector.source, result.access)
        with build.when(self._is_first):
            build.do(TmaWait(0))

    def _sweep(self, sweep: Sweep, tile: Tile, corner: Corner) -> None:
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
            self._cores.settle()
        for step, panel in self._frame.steps(sweep):
            self._panel(sweep, step, panel, tile, corner)
            if is_rolled:
                self._cores.settle()
        for folded, reducer in folds.items():
            for bit in (1, 2):
                with build.loop("half", 2, unroll=True) as half:
                    own = tile.numbers[folded][half]
                    build.assign(
                        own, reducer.of([own, build.let("other", ShuffleXor(own, bit))])[0]
                    )

    def _panel(self, sweep: Sweep, step: int, panel: int, tile: Tile, corner: Corner) -> None:
        build, frame, plan = self._build, self._frame, self._plan
        self._open(sweep, panel)
        for stay in frame.stays:
            if stay.first == step:
                self._boxes[stay.value, panel] = [self._inputs.take() for _ in range(stay.boxes)]
        self._cores.settle()
        for value in sweep.computed:
            if value not in sweep.products and plan.takers(value, sweep):
                self._keep(value, panel)

        stored = frame.stored(sweep)
        is_shared = bool(stored) or any(map(self._is_staged, sweep.tasks))
        if is_shared:
            with build.when(self._is_first & bool(stored)):
                build.do(TmaWait(plan.store_depth - 1))
            self._meet()
        for task in sweep.tasks:
            if isinstance(task, Accumulate) or (
                isinstance(task, Hold) and task.vector in plan.packed
            ):
                name = f"{task.vector.source.value.name}_packed"
                self._packed[task.vector, panel] = build.registers(name, torch.uint32, PAIRS)
        with build.loop("fragment", 4, unroll=True) as number:
            slots = {
                x: [slot.number for slot in self._boxes[x, panel]] for x in frame.loaded(sweep)
            }
            self._fragment(sweep, panel, tile, Fragment(frame.column(panel), number), slots)
        self._clear_missing_rows(sweep, panel, tile)
        done = [self._boxes[stay.value, panel] for stay in frame.stays if stay.last == step]
        if done or is_shared:
            build.do(FenceProxy())
        if done:
            build.do(SyncWarp())
            with build.when(self._is_elected):
                for slot in (slot for own in done for slot in own):
                    self._inputs.release(slot)
        if is_shared:
            self._meet()
        self._send(stored, panel, corner)
        self._close(sweep, panel)

    def _fragment(
        self,
        sweep: Sweep,
        panel: int,
        tile: Tile,
        at: Fragment,
        slots: Mapping[Input, Sequence[Expression]],
    ) -> None:
        build = self._build
        read = {value: tile.read(value, own, at.number) for value, own in slots.items()}
        tables = {x: tile.look_up(x, at) for x in self._frame.tables if x in sweep.computed}
        results = {
            task: build.registers("elements", compute_type(task.vector.dtype), 8)
            for task in sweep.tasks
            if not isinstance(task, Fold)
        }
        with build.loop("i", 8, unroll=True) as i:
            half, column = half_of(i), at.panel_column + self._lanes.column(at.number, i)
            known: dict[RowValue, Expression] = {
                x: self._kept[x, panel][8 * at.number + i] for x in (*sweep.taken, *sweep.products)
            }
            known |= {value: registers[i] for value, registers in read.items()}
            known |= {value: registers[i % 2 + i // 4 * 2] for value, registers in tables.items()}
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
                        total, reducer.of([total, select(exists, element, *reducer.empty())])[0]
                    )
                    continue
                if isinstance(task, Hold | Accumulate):
                    element = select(exists, element, lift(0, element.type))
                build.assign(results[task][i], convert(element, results[task].dtype))
        for task, elements in results.items():
            self._hand_over(task, elements, sweep, panel, tile, at)

    def _hand_over(
        self, task: Task, elements: Buffer, sweep: Sweep, panel: int, tile: Tile, at: Fragment
    ) -> None:
        frame, vector = self._frame, task.vector
        match task:
            case Output(access=access) if task in frame.stored(sweep):
                box = self._store_box(frame.stored(sweep).index(task))
                transposed = frame.geometry.is_transposed(access)
                tile.write(elements, vector.dtype, frame.outputs, box, at, transposed)
            case Output(access=access):
                tile.store(elements, access, at)
            case ColumnSum():
                self.sums.add_rows(task, panel, at.number, elements, tile.exists)
            case OuterSum():
                tile.write(elements, vector.dtype, frame.passing[task], self._number, at)
            case _:
                if self._is_staged(task):
                    staged = self._staged(vector, panel)
                    tile.write(elements, vector.dtype, staged.memory, staged.number, at)
                if isinstance(task, Accumulate) or vector in self._plan.packed:
                    pairs = self._packed[vector, panel].at(4 * at.number)
                    self._build.do(PackFragment(vector.dtype, pairs, elements))

    def _clear_missing_rows(self, sweep: Sweep, panel: int, tile: Tile) -> None:
        """Rows past the end must add nothing to a sum, whatever was made of their zeros."""
        others = [each.other for each in self._plan.outer_sums]
        boxes = [
            self._passing(task) if isinstance(task, OuterSum) else self._staged(task.vector, panel)
            for task in sweep.tasks
            if isinstance(task, OuterSum) or (isinstance(task, Hold) and task.vector in others)
        ]
        if boxes:
            tile.clear_missing_rows([(box.memory, box.number) for box in boxes])

    def _open(self, sweep: Sweep, panel: int) -> None:
        """Starts the products that a panel's work begins with."""
        for product in sweep.products:
            self._keep(product, panel)
        work = [self._work(each, self._operand(each)) for each in opening(sweep, panel)]
        self._cores.multiply(work)

    def _keep(self, value: RowValue, panel: int) -> None:
        type = compute_type(value.value.dtype)
        self._kept[value, panel] = self._build.registers(value.value.name, type, SUMS)

    def _passing(self, task: OuterSum) -> Panel:
        return Panel(self._frame.passing[task], self._number)

    def _send(self, stored: Sequence[Output], panel: int, corner: Corner) -> None:
        build, frame = self._build, self._frame
        if not stored:
            return
        with build.when(self._is_first):
            for index, output in enumerate(stored):
                copy = frame.copy(output.access, corner, frame.column(panel))
                box = frame.outputs.at(self._store_box(index) * HALVES_IN_BOX)
                build.do(TmaStore(copy.map, box, copy.coordinates))
            build.do(TmaCommit())
        build.assign(self._store_slot, (self._store_slot + 1) & (self._plan.store_depth - 1))

    def _close(self, sweep: Sweep, panel: int) -> None:
        """Starts the products that this panel is an operand of."""
        self._cores.multiply(
            [
                self._work(each, Panel(self._packed[each.vector, panel]))
                for each in closing(sweep, panel)
            ]
        )
        for task in sweep.tasks:
            if isinstance(task, OuterSum):
                self._cores.add_outer_product(
                    self.sums.totals[task, panel],
                    task.vector.dtype,
                    self._passing(task),
                    self._staged(task.other, 0),
                    PANEL * panels_in(task.other.width),
                )

    def _work(self, each: Multiplication, operand: Panel) -> tuple[Multiplication, Panel, Panel]:
        return each, operand, Panel(self._kept[each.product, each.kept])

    def _operand(self, each: Multiplication) -> Panel:
        if each.vector in self._plan.packed:
            return Panel(self._packed[each.vector, each.summed])
        return self._staged(each.vector, each.summed)

    def _staged(self, vector: Vector, panel: int) -> Panel:
        return Panel(self._frame.staged[vector], self._number * (panels_in(vector.width)) + panel)

    def _is_staged(self, task: Task) -> bool:
        """Whether wgmma will read its result from shared memory."""
        return isinstance(task, OuterSum) or (
            isinstance(task, Hold) and task.vector in self._plan.staged
        )

    def _store_box(self, index: int) -> Operand:
        plan = self._plan
        return (self._number * plan.store_depth + self._store_slot) * plan.store_boxes + index

    def _meet(self) -> None:
        self._build.do(SyncThreads(WARPGROUP, 1 + self._number))
