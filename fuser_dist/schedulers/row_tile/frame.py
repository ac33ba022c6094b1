"""What the roles of a row-tile kernel share: parameters, shared memory and the order of tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.graph import Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Expression, Operand, lift
from fuser_dist.kernel.tiles.box import allocate_boxes, retyped
from fuser_dist.schedulers.access import Access, Addressing
from fuser_dist.schedulers.row_tile.geometry import COLUMNS, Geometry, contiguous_dim, matrix_access
from fuser_dist.schedulers.row_tile.loads import InputLoad, input_loads
from fuser_dist.schedulers.row_tile.plan import (
    Plan,
    WeightBox,
    is_table,
    loaded_in_boxes,
    stored_in_boxes,
)
from fuser_dist.schedulers.row_tile.program import (
    EACH,
    PANEL,
    PART,
    Input,
    Output,
    View,
    panels_in,
)
from fuser_dist.schedulers.row_tile.sweeps import Sweep
from fuser_dist.schedulers.scheduler import Segment

Corner = Mapping[int, Expression]
"""The indices of a tile's first row, by axis."""


@dataclass(frozen=True)
class Side:
    """One of a tensor's axes, and where along it a box starts."""

    axis: int
    extent: int
    end: Expression
    """The extent, as the kernel knows it."""
    start: Expression


@dataclass(frozen=True)
class Window:
    """The part of a tensor that one box holds. It may reach past the tensor's end."""

    tensor: Value
    access: Access
    sides: tuple[Side, ...]
    """Along a line, across the lines, and then the axes of which it has one index."""

    @property
    def starts(self) -> tuple[Expression, ...]:
        return tuple(side.start for side in self.sides)


class Frame:
    def __init__(
        self, build: KernelBuilder, plan: Plan, geometry: Geometry, segment: Segment, blocks: int
    ) -> None:
        self.build, self.plan, self.geometry, self.segment = build, plan, geometry, segment
        self.blocks = blocks
        self.addressing = Addressing(build, segment)
        self.tensors = self.addressing.tensors
        self.extents = {axis: build.scalar("extent", n) for axis, n in geometry.extents.items()}
        self.turn_count = build.scalar("turns", -(-geometry.tiles // plan.consumers))
        self.first_turn, self.turn_step = build.block() // plan.parts, build.blocks() // plan.parts
        self._part = build.let("part", build.block() % plan.parts)
        self.turn: Expression = self.first_turn
        self.iteration: Expression = lift(0)
        """The indices of the loop of turns and of the rolled loop that are being written."""
        self._matrices = {
            weight.tensor: matrix_access(weight.tensor, (weight.summed, weight.kept), segment)
            for weight in plan.program.weights
        }
        self.along_lines = {
            weight.tensor: contiguous_dim(weight, segment) for weight in plan.program.weights
        }

        own = plan.consumers
        self.weights = allocate_boxes(build, "weights", plan.weight_slots or len(plan.weight_boxes))
        self.inputs = allocate_boxes(build, "inputs", own * plan.input_slots)
        self.float_inputs = retyped(build, "float_inputs", self.inputs, torch.float32)
        self.outputs = allocate_boxes(build, "outputs", own * plan.store_depth * plan.store_boxes)
        self.staged = {
            x: allocate_boxes(build, f"{x.source.value.name}_staged", own * panels_in(x.width))
            for x in plan.staged
        }
        self.passing = {task: allocate_boxes(build, "passing", own) for task in plan.outer_sums}
        self.tables = {
            x: build.shared(f"{x.value.name}_table", torch.float32, PANEL * panels_in(x.width))
            for x in plan.program.inputs
            if is_table(x)
        }
        self.input_loads = input_loads(
            [(self.loaded(s), panel) for s, panel in plan.steps()], plan.input_slots
        )

    def arriving(self, step: int) -> list[InputLoad]:
        return [load for load in self.input_loads if load.first == step]

    def loaded(self, sweep: Sweep) -> list[Input]:
        return [x for x in loaded_in_boxes(sweep) if self.geometry.is_boxed(x.view)]

    def stored(self, sweep: Sweep) -> list[Output]:
        return [x for x in stored_in_boxes(sweep) if self.geometry.is_boxed(x.view)]

    def column(self, panel: int, iteration: Expression | None = None) -> Expression:
        """A panel's first. That of a rolled loop is for this `iteration`, or the present one."""
        if panel == EACH:
            return (self.iteration if iteration is None else iteration) * PANEL
        return (self._part if panel == PART else lift(panel)) * PANEL

    def steps(self, sweep: Sweep) -> Iterator[tuple[int, int]]:
        """Each panel of a sweep, with its place among all steps; within a loop, if it is rolled."""
        steps = list(self.plan.steps())
        if self.plan.is_rolled(sweep):
            with self.build.loop("panel", sweep.panels) as self.iteration:
                yield steps.index((sweep, EACH)), EACH
        else:
            yield from ((steps.index((sweep, panel)), panel) for panel in self.plan.panels(sweep))

    @contextmanager
    def turns(self) -> Iterator[Expression]:
        """A block's consumers take as many turns as each other, if need be past the last tile."""
        with self.build.loop("turn", self.turn_count, self.first_turn, self.turn_step) as self.turn:
            yield self.turn

    def corner(self, turn: Expression, consumer: Operand) -> Corner:
        build = self.build
        rest, corner = build.let("tile", turn * self.plan.consumers + consumer), {}
        for axis in reversed(self.extents):
            unit = PANEL if axis == self.geometry.along else 1
            count = (self.extents[axis] + (unit - 1)) // unit
            is_first = axis == next(iter(self.extents))
            corner[axis] = build.let("index", (rest if is_first else rest % count) * unit)
            rest = build.let("rest", rest // count)
        return corner

    def window(self, view: View, corner: Corner, column: Expression, box: int = 0) -> Window:
        """Of the panel at `column`. A panel of floats has a second `box`."""
        geometry, access = self.geometry, self.geometry.accesses[view]
        sides = [Side(COLUMNS, view.width, lift(view.width), column)]
        for axis in reversed(self.extents):
            if axis in access.strides:
                sides.append(Side(axis, geometry.extents[axis], self.extents[axis], corner[axis]))
        if geometry.is_transposed(view):
            sides[0], sides[1] = sides[1], sides[0]
        sides[0] = replace(sides[0], start=sides[0].start + box * PANEL // 2)
        return Window(view.tensor, access, tuple(sides))

    def weight_window(self, box: WeightBox, iteration: Expression | None = None) -> Window:
        tensor = box.tensor
        panels = sorted(box.panels, key=lambda pair: pair[0] != self.along_lines[tensor])
        sides = (
            Side(dim, tensor.shape[dim], lift(tensor.shape[dim]), self.column(panel, iteration))
            for dim, panel in panels
        )
        return Window(tensor, self._matrices[tensor], tuple(sides))

    def offset(self, view: View, indices: Corner, column: Operand = 0) -> Expression:
        return self.addressing.offset(self.geometry.accesses[view], {COLUMNS: column, **indices})
