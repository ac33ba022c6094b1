"""Where the buffers that peers store to lie within a rank's symmetric memory, its heap.

Their places follow from the program alone and have room for any rank's size. So each buffer starts
at the same offset on all ranks, and a rank can address a peer's with no exchange.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from host_ir.integers import bounds
from host_ir.packing import packed
from host_ir.passes.effects import walk
from host_ir.program import Allocate, Buffer, Free, Program, Push


@dataclass(frozen=True)
class Heap:
    offsets: Mapping[Buffer, int]
    """In bytes."""
    nbytes: int


def heap_of(program: Program) -> Heap:
    instructions = list(walk(program.body))
    pushed = {each.destination.buffer for each in instructions if isinstance(each, Push)}
    born: dict[Buffer, int] = {}
    lives = []
    for position, instruction in enumerate(instructions):
        match instruction:
            case Allocate(buffer) if buffer in pushed:
                born[buffer] = position
            case Free(buffer) if buffer in born:
                nbytes = bounds(buffer.size)[1] * buffer.dtype.itemsize
                lives.append((born[buffer], position, nbytes))
    offsets, nbytes = packed(lives)
    return Heap({x: offsets[first] for x, first in born.items() if first in offsets}, nbytes)
