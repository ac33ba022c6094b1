"""Fits a row program into a multiprocessor's registers and shared memory.

A box of shared memory holds a panel of a tile in a half type, or 64 x 64 elements of a weight. One
box is copied at a time, and the tensor cores multiply two.

The input side of a triangle update of 128 channels, for example, has four weights of four boxes.
On an H100 all 16 stay in shared memory, and each consumer has a ring for the panels of z and a box
for each result. Where they do not fit, the weights too stream through a ring.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Value
from fuser_dist.kernel.architectures import Architecture
from fuser_dist.kernel.hopper import REGISTER_SHARES
from fuser_dist.kernel.tiles.box import BOX
from fuser_dist.kernel.tiles.lanes import WORDS
from fuser_dist.schedulers.row_tile.loads import boxes_per_panel
from fuser_dist.schedulers.row_tile.program import (
    EACH,
    PANEL,
    PART,
    ColumnSum,
    Input,
    OuterSum,
    Output,
    Product,
    Result,
    RowProgram,
    RowValue,
    Vector,
    Weight,
    panels_in,
)
from fuser_dist.schedulers.row_tile.sweeps import Accumulate, Fold, Hold, Sweep, connect, order
from fuser_dist.schedulers.scheduler import Refused, Target

_OWN_REGISTERS = {3: 168, 2: 255}
"""And those of a consumer where there is no producer."""

SHAPES = ((3, True), (2, True), (2, False))
"""Consumers, and whether operands are held in registers, from fastest to slowest."""

_SCRATCH_REGISTERS = 32  # Addresses, numbers of the row, and values on their way.
_BARRIER_BYTES = 1024
# A longer kernel overflows the instruction cache and spills, and is slower than its halves.
_MOST_INSTRUCTIONS = 5120
_STREAMING = 20  # The instructions that take a box of weights from a ring.


@dataclass(frozen=True)
class WeightBox:
    tensor: Value
    panels: frozenset[tuple[int, int]]
    """Each of the matrix's two dimensions, with the panel along it."""


@dataclass(frozen=True)
class Multiplication:
    """A panel of a vector, times a box of a weight, towards a panel of a product."""

    product: Product
    vector: Vector
    weight: Weight
    summed: int
    kept: int

    @property
    def box(self) -> WeightBox:
        panels = {(self.weight.summed, self.summed), (self.weight.kept, self.kept)}
        return WeightBox(self.weight.tensor, frozenset(panels))


@dataclass(frozen=True)
class _LiveRange:
    """Registers that fill a panel at a time in sweep `first`, and are last read in sweep `last`."""

    first: int
    last: int
    registers: int
    ends_by_panel: bool = True
    """Whether each panel is free once it is read. All panels of a product read a held operand."""


@dataclass(frozen=True)
class Plan:
    program: RowProgram
    architecture: Architecture
    sweeps: tuple[Sweep, ...]
    parts: int
    """Among how many blocks the last sweep's panels are dealt, each repeating the other sweeps."""
    consumers: int
    operands_in_registers: bool
    weight_slots: int
    """The boxes of the ring through which weights stream, or zero if they all stay."""
    input_slots: int
    """The boxes of each consumer's ring."""
    store_depth: int = 1
    """The sets of boxes, one or two, that a consumer's stores take turns with."""

    @property
    def has_producer(self) -> bool:
        """A producer pays only where it can give its registers away, as it can with TMA."""
        return self.architecture.copies == "tma"

    def is_rolled(self, sweep: Sweep) -> bool:
        """Whether its panels are turns of a loop, which they can be if no register is one panel's.

        Unrolled, a wide sweep overflows the instruction cache, and runs several times slower.
        """
        keeps = sweep.taken or any(self.takers(value, sweep) for value in sweep.computed)
        passes = all(isinstance(task, Accumulate | Fold | Output) for task in sweep.tasks)
        return bool(self.weight_slots) and sweep.panels > 2 and passes and not keeps

    def panels(self, sweep: Sweep) -> list[int]:
        if self.is_rolled(sweep):
            return [EACH]
        return [PART] if self.parts > 1 and sweep is self.sweeps[-1] else list(range(sweep.panels))

    def steps(self) -> Iterator[tuple[Sweep, int]]:
        return ((sweep, panel) for sweep in self.sweeps for panel in self.panels(sweep))

    @cached_property
    def packed(self) -> list[Vector]:
        """The operands that are held in registers."""
        return _operands(self.sweeps) if self.operands_in_registers else []

    @cached_property
    def staged(self) -> list[Vector]:
        """The operands that are held in shared memory, as those of outer sums must be."""
        others = [task.other for task in self.outer_sums]
        unpacked = [vector for vector in _operands(self.sweeps) if vector not in self.packed]
        return list(dict.fromkeys(others + unpacked))

    @cached_property
    def outer_sums(self) -> list[OuterSum]:
        return [task for sweep in self.sweeps for task in sweep.tasks if isinstance(task, OuterSum)]

    @cached_property
    def multiplications(self) -> list[Multiplication]:
        return [each for step in self.steps() for each in (*opening(*step), *closing(*step))]

    @cached_property
    def weight_boxes(self) -> list[WeightBox]:
        return list(dict.fromkeys(each.box for each in self.multiplications))

    @property
    def store_boxes(self) -> int:
        """The most that one panel's stores take."""
        return max(len(stored_in_boxes(sweep)) for sweep in self.sweeps)

    @property
    def starves(self) -> bool:
        """Whether many boxes of each tile come through so short a ring that it waits for each."""
        inputs = {x for sweep in self.sweeps for x in loaded_in_boxes(sweep)}
        boxes = sum(boxes_per_panel(x) * panels_in(x.width) for x in inputs)
        return self.has_producer and 0 < 4 * self.input_slots <= boxes

    @property
    def boxes(self) -> int:
        staged = sum(panels_in(vector.width) for vector in self.staged) + len(self.outer_sums)
        own = self.input_slots + staged + self.store_depth * self.store_boxes
        return (self.weight_slots or len(self.weight_boxes)) + self.consumers * own

    @property
    def shared_memory(self) -> int:
        tables = sum(
            4 * PANEL * panels_in(value.width) for value in self.program.inputs if is_table(value)
        )
        return self.boxes * BOX + tables + (_BARRIER_BYTES if self.has_producer else 0)

    @property
    def instructions(self) -> int:
        """An estimate of the length of a consumer's loop. A thread has 32 elements of a panel."""
        passes = sum(len(sweep.computed) + len(sweep.tasks) for sweep, _ in self.steps())
        each = self.architecture.mma.instructions + (_STREAMING if self.weight_slots else 0)
        return 32 * passes + each * len(self.multiplications)

    @property
    def registers(self) -> int:
        """An estimate of the most that a consumer thread needs."""
        totals = sum(
            len(self.panels(sweep))
            * (panels_in(task.other.width) * 32 if isinstance(task, OuterSum) else 4)
            for sweep in self.sweeps
            for task in sweep.tasks
            if isinstance(task, OuterSum | ColumnSum)
        )
        return totals + max(self._live_registers()) + _SCRATCH_REGISTERS

    @property
    def most_registers(self) -> int:
        """That a consumer thread can have."""
        if self.has_producer:
            return REGISTER_SHARES[self.consumers][0]
        return _OWN_REGISTERS[self.consumers]

    @property
    def register_shares(self) -> tuple[int, int]:
        """Of a consumer's thread and a producer's. A producer that streams weights can use more."""
        is_spare = self.weight_slots and self.consumers == 2 and self.registers <= 208
        return (224, 56) if is_spare else REGISTER_SHARES[self.consumers]

    def _live_registers(self) -> Iterator[int]:
        """In the first and the last panel of each sweep. A panel of floats takes 32."""
        lives = list(self._live_ranges())
        for number, sweep in enumerate(self.sweeps):
            passing = WORDS * sum(isinstance(task, Accumulate) for task in sweep.tasks)
            for done in (0, sweep.panels - 1):
                live, making = 0, passing
                for life in lives:
                    if life.first == number:
                        live += life.registers * done // sweep.panels
                        making += life.registers // sweep.panels
                    elif life.last == number and life.ends_by_panel:
                        live += life.registers * (sweep.panels - done) // sweep.panels
                        making -= life.registers // sweep.panels
                    elif life.first < number <= life.last:
                        live += life.registers
                yield live + max(making, 32 * len(sweep.products), 16)

    def _live_ranges(self) -> Iterator[_LiveRange]:
        last: dict[RowValue | Vector, int] = {}
        for number, sweep in enumerate(self.sweeps):
            last.update(dict.fromkeys(sweep.taken, number))
            held = [vector for product in sweep.products for vector, _ in product.terms]
            last.update((vector, number) for vector in held if vector in self.packed)
        accumulators: set[Product] = set()
        for number, sweep in enumerate(self.sweeps):
            for task in sweep.tasks:
                if isinstance(task, Hold) and task.vector in last:
                    registers = panels_in(task.vector.width) * WORDS
                    yield _LiveRange(number, last[task.vector], registers, ends_by_panel=False)
                elif isinstance(task, Accumulate) and task.into not in accumulators:
                    # All of an accumulator is live from its sweep's first panel.
                    accumulators.add(task.into)
                    yield _LiveRange(number - 1, last[task.into], panels_in(task.into.width) * 32)
            for value in sweep.computed:
                if takers := self.takers(value, sweep):
                    yield _LiveRange(number, takers[-1], panels_in(value.width) * 32)

    def takers(self, value: RowValue, sweep: Sweep) -> list[int]:
        """The numbers of the sweeps that take a value as `sweep` computed it."""
        later = list(enumerate(self.sweeps))[self.sweeps.index(sweep) + 1 :]
        until = itertools.takewhile(lambda each: value not in each[1].computed, later)
        return [number for number, each in until if value in each.taken]

    def __str__(self) -> str:
        weights = f"stream through {self.weight_slots} boxes" if self.weight_slots else "stay"
        parts = f" in {self.parts} parts" if self.parts > 1 else ""
        return (
            f"{len(self.sweeps)} sweeps{parts}, "
            f"{self.consumers} consumers of about {self.registers} registers; weights {weights}; "
            f"inputs stream through {self.input_slots} boxes a consumer"
        )


def choose_plan(program: RowProgram, architecture: Architecture, target: Target) -> Plan:
    """The first plan that fits and is fed. Spare shared memory is spent on running ahead."""
    too_large, least_memory, fitting = [], [], []
    for plan in _candidates(program, architecture, target):
        if plan.instructions > _MOST_INSTRUCTIONS:
            continue
        too_large.append(plan)
        # A third consumer gains less than a spill costs, and cp.async takes registers of its own.
        margin = 16 if plan.consumers == 3 and not plan.has_producer else 0
        if plan.registers + margin <= plan.most_registers:
            least_memory.append(plan.shared_memory)
            if plan.shared_memory <= target.shared_memory:
                fitting.append(_deepened(plan, target))
                if not fitting[-1].starves:
                    return fitting[-1]
    if fitting:
        return fitting[0]
    if least_memory:
        raise Refused(
            f"it needs {min(least_memory)} bytes of shared memory, of {target.shared_memory}"
        )
    if too_large:
        needed, most = min(x.registers for x in too_large), max(x.most_registers for x in too_large)
        raise Refused(f"a thread would need {needed} registers, of {most}")
    raise Refused(f"it would unroll to more than {_MOST_INSTRUCTIONS} instructions")


def opening(sweep: Sweep, panel: int) -> list[Multiplication]:
    """The multiplications that a panel's work starts from, by their operands' panels."""
    multiplications = (
        Multiplication(product, vector, weight, summed, panel)
        for product in sweep.products
        for vector, weight in product.terms
        for summed in range(panels_in(vector.width))
    )
    return sorted(multiplications, key=lambda each: each.summed)


def closing(sweep: Sweep, panel: int) -> list[Multiplication]:
    """The multiplications that a panel's work ends in."""
    return [
        Multiplication(task.into, task.vector, task.weight, panel, kept)
        for task in sweep.tasks
        if isinstance(task, Accumulate)
        for kept in range(panels_in(task.into.width))
    ]


def is_table(value: Input) -> bool:
    """Whether an input is one vector for all rows, which is copied to shared memory as floats."""
    floats = value.value.dtype in (*HALVES, torch.float32)
    return floats and bool(value.width) and not value.view.has_rows


def loaded_in_boxes(sweep: Sweep) -> list[Input]:
    """The inputs that come in boxes, strides permitting."""
    return [
        value
        for value in sweep.computed
        if isinstance(value, Input)
        and value.view.has_rows
        and value.value.dtype in (*HALVES, torch.float32)
    ]


def stored_in_boxes(sweep: Sweep) -> list[Output]:
    """Likewise for outputs. Wider types fill whole sectors straight from registers."""
    outputs = (task for task in sweep.tasks if isinstance(task, Output))
    return [output for output in outputs if output.vector.dtype in HALVES]


def _operands(sweeps: tuple[Sweep, ...]) -> list[Vector]:
    products = (product for sweep in sweeps for product in sweep.products)
    return list(dict.fromkeys(vector for product in products for vector, _ in product.terms))


def _candidates(program: RowProgram, architecture: Architecture, target: Target) -> Iterator[Plan]:
    """From fastest to smallest."""
    bare = order(program)
    last = bare[-1]
    # A part sees only its own columns, so it can neither reduce a row nor multiply one.
    divisible = len(last.tasks) == len(program.results) and all(
        isinstance(task, Result) for task in last.tasks
    )
    for parts in dict.fromkeys([1, last.panels if divisible else 1]):
        whole = len(bare) - 1 if parts > 1 else len(bare)
        variants = [tuple(connect(program, bare, carrying)) for carrying in (whole, 0)]
        if parts > 1 and (variants[0][-1].taken or parts > target.multiprocessors):
            return
        for weight_slots, (consumers, in_registers), sweeps in itertools.product(
            (0, 4), SHAPES, variants
        ):
            slots = max(sum(map(boxes_per_panel, loaded_in_boxes(sweep))) for sweep in sweeps)
            slots = max(slots, 2) if slots else 0
            plan = Plan(
                program, architecture, sweeps, parts, consumers, in_registers, weight_slots, slots
            )
            if plan.outer_sums and not weight_slots:
                # A kernel that would starve for the sake of a weight gradient is better as two.
                yield replace(plan, input_slots=max(slots, 4))
            elif not plan.outer_sums and parts == 1:
                yield plan


def _deepened(plan: Plan, target: Target) -> Plan:
    """Takes each of these steps, most useful first, for which there is room."""
    wishes = [
        ("weight_slots", 8),
        ("weight_slots", max(len(opening(*step) + closing(*step)) for step in plan.steps())),
        ("input_slots", 3),
        ("store_depth", 2 if plan.has_producer else 1),  # Only TMA stores while threads go on.
        *(("input_slots", slots) for slots in range(4, 9)),
        *(("weight_slots", slots) for slots in range(5, 25)),
    ]
    for field, value in wishes:
        if 0 < getattr(plan, field) < value:
            deeper = replace(plan, **{field: value})  # type: ignore[arg-type]
            plan = deeper if deeper.shared_memory <= target.shared_memory else plan
    return plan
