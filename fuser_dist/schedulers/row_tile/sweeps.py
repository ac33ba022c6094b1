"""Orders a row program into sweeps: passes over the columns, a panel at a time.

A tile's vectors are too wide for registers, so a panel is taken from its sources to its uses before
the next begins. A row reduction or a product needs all panels of its operand, and so ends a sweep.
A layer norm, a gated projection and a store are four: mean, variance, operand, result.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from fuser_dist.schedulers.row_tile.program import (
    Folded,
    Generated,
    Input,
    OuterSum,
    Product,
    Result,
    RowProgram,
    RowValue,
    Vector,
    Weight,
    cone,
    panels_in,
)


@dataclass(frozen=True)
class Fold:
    vector: Vector
    into: Folded


@dataclass(frozen=True)
class Hold:
    """Rounds a vector and keeps all of it, as an operand of later products."""

    vector: Vector


@dataclass(frozen=True, eq=False)
class Accumulate:
    """Multiplies each panel of a vector by its part of a weight, as soon as it is made."""

    vector: Vector
    weight: Weight
    into: Product


Task = Fold | Hold | Accumulate | Result


@dataclass(frozen=True, eq=False)
class Sweep:
    tasks: tuple[Task, ...]
    computed: tuple[RowValue, ...] = ()
    """The vectors that it computes or reads from memory, operands first."""
    taken: tuple[RowValue, ...] = ()
    """The vectors that earlier sweeps left in registers."""

    @property
    def panels(self) -> int:
        return panels_in(self.tasks[0].vector.width)

    @property
    def products(self) -> list[Product]:
        return [value for value in self.computed if isinstance(value, Product)]


def order(program: RowProgram) -> list[Sweep]:
    """Tasks that share work share a sweep, and a sweep runs just before those that need it."""
    levels = _levels(program)
    results = [_oriented(each, levels) for each in program.results if each.vector.width]
    numbers = [each.vector.source for each in program.results if not each.vector.width]
    makers = {value: list(_makers(value)) for value in program.values}

    def needs(task: Task) -> list[Task]:
        held: list[Task] = [Hold(task.other)] if isinstance(task, OuterSum) else []
        return held + [maker for value in cone([task.vector.source]) for maker in makers[value]]

    def level(task: Task) -> int:
        other = levels[task.other.source] + 1 if isinstance(task, OuterSum) else 0
        return max(levels[task.vector.source], other)

    roots = [*results, *(maker for value in cone(numbers) for maker in makers[value])]
    needed: dict[Task, list[Task]] = {}
    pending = list(reversed(roots))
    while pending:
        if (task := pending.pop()) not in needed:
            needed[task] = needs(task)
            pending += reversed(needed[task])

    varying = _varying(program)
    groups: dict[Task, tuple[Task, ...]] = {}
    first_users: dict[tuple[int, RowValue], Task] = {}
    for task in needed:
        shared = (value for value in cone([task.vector.source]) if value.width and value in varying)
        groups[task] = (task,)
        for value in shared:
            other = first_users.setdefault((level(task), value), task)
            if task not in groups[other]:
                joined = groups[other] + groups[task]
                groups.update(dict.fromkeys(joined, joined))

    ordered: dict[tuple[Task, ...], None] = {}

    def visit(group: tuple[Task, ...]) -> None:
        if group not in ordered:
            for task in sorted(
                (n for each in group for n in needed[each]), key=lambda n: -level(n)
            ):
                visit(groups[task])
            ordered[group] = None

    for root in sorted(roots, key=lambda root: -level(root)):
        visit(groups[root])
    return [Sweep(group) for group in ordered]


def connect(program: RowProgram, sweeps: list[Sweep], carrying: int) -> list[Sweep]:
    """Decides what each sweep computes and what it takes from earlier ones.

    What depends on a product is computed once and kept. The rest is computed again from memory,
    but for what the first `carrying` sweeps can take from the sweep just before them.
    """
    varying, costly = _varying(program), set[RowValue]()
    for value in program.values:
        if isinstance(value, Product) or (costly.intersection(value.operands) and value.width):
            costly.add(value)
    kept: set[RowValue] = {product for product in program.products if product.accumulates}
    previous: set[RowValue] = set()
    connected = []
    for number, sweep in enumerate(sweeps):
        given = kept | (previous & varying if number < carrying else set())
        values = [
            each for each in cone((t.vector.source for t in sweep.tasks), given) if each.width
        ]
        computed = tuple(value for value in values if value not in given)
        connected.append(Sweep(sweep.tasks, computed, tuple(v for v in values if v in given)))
        kept |= costly.intersection(computed)
        previous = set(values)
    return connected


def _makers(value: RowValue) -> Iterator[Task]:
    """The tasks that must be done before a value can be used."""
    if isinstance(value, Folded):
        yield Fold(value.vector, value)
    if isinstance(value, Product):
        for vector, weight in value.terms:
            yield Accumulate(vector, weight, value) if value.accumulates else Hold(vector)


def _levels(program: RowProgram) -> dict[RowValue, int]:
    """How many sweeps, one after another, must come before each value."""
    levels: dict[RowValue, int] = {}
    for value in program.values:
        after = [levels[task.vector.source] + 1 for task in _makers(value)]
        levels[value] = max([0, *after, *(levels[operand] for operand in value.operands)])
    return levels


def _varying(program: RowProgram) -> set[RowValue]:
    """The values that differ between rows."""
    varying: set[RowValue] = set()
    for value in program.values:
        if isinstance(value, Input | Generated):
            if value.view.has_rows:
                varying.add(value)
        elif not value.operands or varying.intersection(value.operands):
            varying.add(value)
    return varying


def _oriented(result: Result, levels: Mapping[RowValue, int]) -> Result:
    """An outer sum holds the vector that is ready first, and takes the other panel by panel."""
    if isinstance(result, OuterSum) and levels[result.other.source] > levels[result.vector.source]:
        view = replace(result.view, columns=result.view.columns[::-1])
        return OuterSum(result.other, result.vector, view)
    return result
