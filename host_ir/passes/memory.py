"""Allocates each buffer as late, and frees it as early, as its uses allow."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from host_ir.integers import Variable, variables
from host_ir.passes.effects import buffers, reads, walk, writes
from host_ir.program import (
    Allocate,
    Buffer,
    Collective,
    Free,
    Instruction,
    Loop,
    Program,
    Wait,
    When,
)


def manage_memory(program: Program, donated: Collection[Buffer] = ()) -> Program:
    """Inserts every Allocate and Free into a body that has none, and frees `donated` arguments.

    A collective's buffers live until its Wait. A buffer that only one loop uses lives within an
    iteration, unless it may carry values to the next.
    """
    arguments = dict.fromkeys(view.buffer for view in program.arguments)
    results = dict.fromkeys(view.buffer for view in program.results)
    users = _users(program.body)
    temporaries = [buffer for buffer in users if buffer not in arguments and buffer not in results]
    before: dict[int, list[Instruction]] = defaultdict(list)
    for buffer in results:
        if buffer not in arguments:
            before[users.get(buffer, [len(program.body)])[0]].append(Allocate(buffer))
    for buffer in arguments:
        if buffer in donated and buffer not in results:
            before[users.get(buffer, [-1])[-1] + 1].insert(0, Free(buffer))
    return replace(program, body=_manage(program.body, temporaries, before))


def _manage(
    body: Sequence[Instruction], owned: Iterable[Buffer], before: dict[int, list[Instruction]]
) -> tuple[Instruction, ...]:
    """Gives a life to each buffer that only `body` uses. `before` holds what to insert where."""
    users = _users(body)
    inner: dict[int, list[Buffer]] = defaultdict(list)
    for buffer in owned:
        first, last = users[buffer][0], users[buffer][-1]
        if first == last and _lives_within(body[first], buffer):
            inner[first].append(buffer)
        else:
            before[first].append(Allocate(buffer))
            before[last + 1].insert(0, Free(buffer))
    managed: list[Instruction] = []
    for position, instruction in enumerate(body):
        if isinstance(instruction, Loop | When):
            nested = _manage(instruction.body, inner[position], defaultdict(list))
            instruction = replace(instruction, body=nested)
        managed += [*before[position], instruction]
    return (*managed, *before[len(body)])


def _users(body: Sequence[Instruction]) -> dict[Buffer, list[int]]:
    """The positions in `body` at which each buffer is used, or a collective lets go of it."""
    users: dict[Buffer, list[int]] = defaultdict(list)
    owned: dict[str, list[Buffer]] = {}
    for position, instruction in enumerate(body):
        used = buffers(instruction)
        for inner in walk([instruction]):
            if isinstance(inner, Collective):
                owned[inner.event.name] = buffers(inner)
            elif isinstance(inner, Wait):
                used += owned.get(inner.event.name, [])
        for buffer in dict.fromkeys(used):
            users[buffer].append(position)
    return dict(users)


def _lives_within(instruction: Instruction, buffer: Buffer) -> bool:
    if not isinstance(instruction, Loop | When):
        return False
    indices = {inner.index for inner in walk([instruction]) if isinstance(inner, Loop)}
    if isinstance(instruction, When) or indices & variables(buffer.size):
        return True
    views = [view for view in reads(instruction) + writes(instruction) if view.buffer is buffer]
    if any(instruction.index in variables(view.offset) for view in views):
        return False
    return _begins_afresh(instruction.body, buffer, instruction.index)


def _begins_afresh(body: Sequence[Instruction], buffer: Buffer, index: Variable) -> bool:
    """Whether every iteration that uses `buffer` begins by writing it."""
    first, *later = (instruction for instruction in body if buffer in buffers(instruction))
    if isinstance(first, When) and later and index in variables(first.value):
        return False
    if isinstance(first, Loop | When):
        return _begins_afresh(first.body, buffer, index)
    return all(view.buffer is not buffer for view in reads(first))
