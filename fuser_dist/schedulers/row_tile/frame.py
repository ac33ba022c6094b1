"""What the roles of a row-tile kernel share: parameters, shared memory and the order of tiles."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass

import torch

from fuser_dist.ir.graph import Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, lift
from fuser_dist.kernel.ring import Ring
from fuser_dist.kernel.tensor_map import TENSOR_MAP, TensorMap
from fuser_dist.schedulers.access import Addressing
from fuser_dist.schedulers.row_tile.geometry import COLUMNS, Geometry, contiguous_dim
from fuser_dist.schedulers.row_tile.loads import input_loads
from fuser_dist.schedulers.row_tile.plan import (
    BOX,
    Plan,
    WeightBox,
    is_table,
    loaded_by_tma,
    stored_by_tma,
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

WARPGROUP = 128
HALVES_IN_BOX = BOX // 2
Corner = Mapping[int, Expression]
"""The indices of a tile's first row, by axis."""


@dataclass(frozen=True)
class Copy:
    """What TMA needs to find a box."""

    map: Expression
    coordinates: tuple[Expression, ...]


class Frame:
    def __init__(
        self, build: KernelBuilder, plan: Plan, geometry: Geometry, segment: Segment, blocks: int
    ) -> None:
        self.build, self.plan, self.geometry, self.segment = build, plan, geometry, segment
        self.blocks = blocks
        self.addressing = Addressing(build, segment)
        self.tensors = self.addressing.tensors
        self.extents = {axis: build.scalar("extent", n) for axis, n in geometry.extents.items()}
        self._turns = build.scalar("turns", -(-geometry.tiles // plan.consumers))
        self.first_turn, self.turn_step = build.block() // plan.parts, build.blocks() // plan.parts
        self._panels = {PART: build.let("part", build.block() % plan.parts)}
        self._maps: dict[View | Value, Expression] = {}
        self.along_lines = {
            weight.tensor: contiguous_dim(weight, segment) for weight in plan.program.weights
        }

        own = plan.consumers
        self.weights = self._boxes("weights", plan.weight_slots or len(plan.weight_boxes))
        self.inputs = self._boxes("inputs", own * plan.input_slots)
        self.float_inputs = build.shared(
            "float_inputs", torch.float32, own * plan.input_slots * BOX // 4, at=self.inputs.offset
        )
        self.outputs = self._boxes("outputs", own * plan.store_depth * plan.store_boxes)
        self.staged = {
            x: self._boxes(f"{x.source.value.name}_staged", own * panels_in(x.width))
            for x in plan.staged
        }
        self.passing = {task: self._boxes("passing", own) for task in plan.outer_sums}
        self.tables = {
            x: build.shared(f"{x.value.name}_table", torch.float32, PANEL * panels_in(x.width))
            for x in plan.program.inputs
            if is_table(x)
        }
        self.input_loads = input_loads(
            [(self.loaded(s), panel) for s, panel in plan.steps()], plan.input_slots
        )
        # Each of a consumer's four warps releases a slot.
        self.input_ring = Ring(build, "input", plan.input_slots, 4, copies=own)
        self.weight_ring = Ring(build, "weight", plan.weight_slots or 1, 4 * own)

    def loaded(self, sweep: Sweep) -> list[Input]:
        return [x for x in loaded_by_tma(sweep) if self.geometry.is_boxed(x.view)]

    def stored(self, sweep: Sweep) -> list[Output]:
        return [x for x in stored_by_tma(sweep) if self.geometry.is_boxed(x.view)]

    def column(self, panel: int) -> Expression:
        return self._panels.get(panel, lift(panel)) * PANEL

    def steps(self, sweep: Sweep) -> Iterator[tuple[int, int]]:
        """Each panel of a sweep, with its place among all steps; within a loop, if it is rolled."""
        steps = list(self.plan.steps())
        if self.plan.is_rolled(sweep):
            with self.build.loop("panel", sweep.panels) as self._panels[EACH]:
                yield steps.index((sweep, EACH)), EACH
        else:
            yield from ((steps.index((sweep, panel)), panel) for panel in self.plan.panels(sweep))

    def turns(self) -> AbstractContextManager[Expression]:
        """A block's consumers take as many turns as each other, if need be past the last tile."""
        return self.build.loop("turn", self._turns, self.first_turn, self.turn_step)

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

    def copy(self, view: View, corner: Corner, column: Expression, box: int = 0) -> Copy:
        """For the panel at `column`. A panel of floats has a second `box`."""
        geometry, access = self.geometry, self.geometry.accesses[view]
        (dim,) = view.columns
        sides = [(view.tensor.shape[dim], access.stride(COLUMNS), column)]
        for axis in reversed(self.extents):
            if axis in access.strides:
                sides.append((geometry.extents[axis], access.stride(axis), corner[axis]))
        if geometry.is_transposed(view):
            sides[:2] = sides[1::-1]
        return self._copy(view, view.tensor, sides, box * PANEL // 2)

    def weight_copy(self, box: WeightBox) -> Copy:
        tensor, strides = box.tensor, self.segment.placements[box.tensor].strides
        panels = sorted(box.panels, key=lambda pair: pair[0] != self.along_lines[tensor])
        sides = [(tensor.shape[dim], strides[dim], self.column(panel)) for dim, panel in panels]
        return self._copy(tensor, tensor, sides, 0)

    def offset(self, view: View, indices: Corner, column: Operand = 0) -> Expression:
        return self.addressing.offset(self.geometry.accesses[view], {COLUMNS: column, **indices})

    def _copy(
        self,
        key: View | Value,
        tensor: Value,
        sides: list[tuple[int, int, Expression]],
        shift: int,
    ) -> Copy:
        extents, strides, (first, *others) = zip(*sides, strict=True)
        if key not in self._maps:
            size = tensor.dtype.itemsize
            described = TensorMap(
                self.addressing.positions[tensor],
                size,
                extents,
                tuple(n * size for n in strides[1:]),
            )
            self._maps[key] = self.build.encoded(f"{tensor.name}_map", TENSOR_MAP, described)
        return Copy(self._maps[key], (first + shift, *others))

    def _boxes(self, name: str, count: int) -> Buffer:
        return self.build.shared(name, torch.uint16, count * HALVES_IN_BOX, alignment=1024)
