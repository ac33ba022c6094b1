"""What instructions read and write, nested ones included."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from host_ir.program import Buffer, Collective, Instruction, Launch, Loop, View, When


def walk(body: Iterable[Instruction]) -> Iterator[Instruction]:
    for instruction in body:
        yield instruction
        if isinstance(instruction, Loop | When):
            yield from walk(instruction.body)


def reads(instruction: Instruction) -> list[View]:
    views: list[View] = []
    for inner in walk([instruction]):
        if isinstance(inner, Launch | Collective):
            views += inner.inputs if isinstance(inner, Launch) else [inner.source]
    return views


def writes(instruction: Instruction) -> list[View]:
    views: list[View] = []
    for inner in walk([instruction]):
        if isinstance(inner, Launch | Collective):
            views += inner.outputs if isinstance(inner, Launch) else [inner.destination]
    return views


def buffers(instruction: Instruction) -> list[Buffer]:
    """One entry for each view, in order."""
    return [view.buffer for view in reads(instruction) + writes(instruction)]
