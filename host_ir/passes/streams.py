"""Lets communication run beside compute, by putting distance between a collective and its Wait.

In straight code a Wait sinks to the first use. A pipelined loop is cut into stages at its Waits,
and stage s works s iterations behind the first:

    for i in range(4):             for i in range(5):
      x = pack(a[i])                 if 0 <= i < 4:
      y = AllToAll(x)                  x[i % 2] = pack(a[i])
      wait                             y[i % 2] = AllToAll(x[i % 2])
      b[i] = product(y)              if 1 <= i < 5:
                                       wait [(i - 1) % 2]
                                       b[i - 1] = product(y[(i - 1) % 2])
"""

from __future__ import annotations

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from host_ir.integers import Expression, Int, Variable, substitute, tabulate, variables
from host_ir.passes.effects import buffers, walk, writes
from host_ir.program import (
    Buffer,
    Collective,
    Event,
    Instruction,
    Launch,
    Loop,
    Program,
    View,
    Wait,
    When,
)

# Every copy within a double buffer is as well aligned as an allocation of its own.
_ALIGNMENT = 256


def overlap(program: Program, pipelined: Collection[Variable] = ()) -> Program:
    """Takes a body without Allocate or Free, in which a Wait follows each collective at once.

    `pipelined` holds the indices of loops whose iterations may overlap: nothing before a Wait may
    depend on what an earlier iteration does after it. A buffer that only such a loop uses belongs
    to one iteration.
    """
    uses = Counter(buffer for instruction in program.body for buffer in buffers(instruction))
    uses.update(view.buffer for view in program.arguments + program.results)

    def rewrite(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
        rewritten: list[Instruction] = []
        for instruction in body:
            if isinstance(instruction, Loop) and instruction.index in pipelined:
                inside = Counter(buffers(instruction))
                private = {buffer for buffer, count in inside.items() if count == uses[buffer]}
                stages = _stages([descend(each) for each in instruction.body])
                if len(stages) > 1 and instruction.index.extent > 1:
                    rewritten.append(_pipeline(instruction.index, stages, private))
                    continue
            rewritten.append(descend(instruction))
        return _sink_waits(rewritten)

    def descend(instruction: Instruction) -> Instruction:
        if isinstance(instruction, Loop | When):
            return replace(instruction, body=rewrite(instruction.body))
        return instruction

    return replace(program, body=rewrite(program.body))


def _sink_waits(body: Sequence[Instruction]) -> tuple[Instruction, ...]:
    sunk: list[Instruction] = []
    in_flight: list[Collective] = []
    for instruction in body:
        if isinstance(instruction, Wait):
            continue
        needed = [each for each in in_flight if _conflicts(each, instruction)]
        in_flight = [each for each in in_flight if each not in needed]
        sunk += [*(Wait(each.event) for each in needed), instruction]
        if isinstance(instruction, Collective):
            in_flight.append(instruction)
    return (*sunk, *(Wait(each.event) for each in in_flight))


def _stages(body: Sequence[Instruction]) -> list[list[Instruction]]:
    """Cuts wherever a collective's memory is needed. The Waits at the cuts are left implied."""
    stages: list[list[Instruction]] = [[]]
    for instruction in body:
        if not isinstance(instruction, Wait):
            if any(_conflicts(each, instruction) for each in _collectives(stages[-1])):
                stages.append([])
            stages[-1].append(instruction)
    return [*stages, []] if _collectives(stages[-1]) else stages


def _collectives(body: Sequence[Instruction]) -> list[Collective]:
    return [instruction for instruction in body if isinstance(instruction, Collective)]


def _conflicts(collective: Collective, later: Instruction) -> bool:
    return (
        collective.destination.buffer in buffers(later)
        or any(view.buffer is collective.source.buffer for view in writes(later))
        or any(each.event.name == collective.event.name for each in _collectives([*walk([later])]))
    )


def _pipeline(
    index: Variable, stages: Sequence[Sequence[Instruction]], private: Collection[Buffer]
) -> Loop:
    lives: dict[Buffer, list[int]] = defaultdict(list)
    for number, stage in enumerate(stages):
        for instruction in stage:
            for buffer in buffers(instruction):
                lives[buffer] += [number, number + isinstance(instruction, Collective)]
    step = Variable(index.name, index.extent + len(stages) - 1)
    moved = {
        buffer: _rotating(buffer, max(life) - life[0] + 1, {index: step - life[0]})
        for buffer, life in lives.items()
        if buffer in private
    }
    body = []
    for number, stage in enumerate(stages):
        iteration = step - number
        waits = [Wait(each.event) for each in _collectives(stages[number - 1])]
        shifted = [
            _Shift(index, iteration, moved, isinstance(each, Collective | Wait)).apply(each)
            for each in (*waits, *stage)
        ]
        body.append(When(step, number, number + index.extent, tuple(shifted)))
    return Loop(step, tuple(body))


@dataclass(frozen=True)
class _Copies:
    """Where a temporary went: `count` copies of it in `buffer`, `stride` elements apart."""

    buffer: Buffer
    count: int
    stride: int


def _rotating(buffer: Buffer, count: int, shift: Mapping[Variable, Int]) -> _Copies:
    if count == 1:
        return _Copies(replace(buffer, size=substitute(buffer.size, shift)), 1, 0)
    free = list(variables(buffer.size))
    grid = np.indices([variable.extent for variable in free], sparse=True)
    largest = int(np.max(tabulate(buffer.size, dict(zip(free, grid, strict=True)))))
    unit = _ALIGNMENT // buffer.dtype.itemsize
    stride = -(-largest // unit) * unit
    return _Copies(replace(buffer, size=(count - 1) * stride + largest), count, stride)


@dataclass(frozen=True)
class _Shift:
    """Restates an instruction for another iteration, on that iteration's copies and events."""

    index: Variable
    iteration: Int
    moved: Mapping[Buffer, _Copies]
    crosses_stages: bool

    def apply(self, node: Any) -> Any:
        match node:
            case Expression():
                return substitute(node, {self.index: self.iteration})
            case tuple():
                return tuple(map(self.apply, node))
            case View(buffer, shape, strides, offset):
                copies = self.moved.get(buffer, _Copies(buffer, 1, 0))
                offset = self.apply(offset) + self.iteration % copies.count * copies.stride
                return View(copies.buffer, self.apply(shape), self.apply(strides), offset)
            case Event(name, slot) if self.crosses_stages:
                return Event(name, 2 * self.apply(slot) + self.iteration % 2)
            case Launch() | Collective() | Wait() | Loop() | When() | Event():
                names = {field.name for field in dataclasses.fields(node)} - {"kernel"}
                return replace(node, **{name: self.apply(getattr(node, name)) for name in names})
        return node
