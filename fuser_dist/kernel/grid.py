"""Primitives through which blocks meet, and atomics."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.kernel.expressions import Address, Expression, Location
from fuser_dist.kernel.primitive import Place, Primitive, require


@dataclass(frozen=True)
class _Counted(Primitive):
    header = "grid.cuh"

    semaphore: Location
    blocks: Expression

    def check(self, place: Place) -> None:
        require(place.divergent, "one thread counts for its block")


class ArrivesLast(_Counted):
    """Whether the other blocks have all been here."""

    function = "arrives_last"
    type = torch.bool


@dataclass(frozen=True)
class MeetBlocks(_Counted):
    """Waits for the other blocks, which a cooperative launch lets run."""

    function = "meet_blocks"

    number: Expression
    """Of this block among them."""


@dataclass(frozen=True)
class LoadCoherent(Primitive):
    """Reads what another block of this launch has written."""

    header = "grid.cuh"
    function = "load_coherent"

    memory: Address

    @property
    def type(self) -> torch.dtype:
        return self.memory.buffer.dtype


@dataclass(frozen=True)
class _Atomic(Primitive):
    """Combines `width` registers into as many neighbouring elements, aligned like a vector."""

    header = "grid.cuh"

    width: int
    memory: Address
    registers: Location

    def check(self, place: Place) -> None:
        require(self.memory.type.dtype == self.registers.type.dtype, "an atomic converts nothing")


class AtomicSum(_Atomic):
    function = "atomic_sum"


class AtomicMax(_Atomic):
    function = "atomic_max"


class AtomicMin(_Atomic):
    function = "atomic_min"


@dataclass(frozen=True)
class AtomicSumPair(Primitive):
    """Adds two registers into an aligned pair of floats: one instruction, from sm_90 on."""

    header = "hardware.cuh"
    function = "atomic_add_two"

    memory: Address
    registers: Location


_INTEGERS = (torch.int32, torch.int64)
ATOMICS: dict[tuple[str, torch.dtype], type[_Atomic]] = {
    **{("sum", dtype): AtomicSum for dtype in (torch.float32, torch.float64, *_INTEGERS)},
    **{("max", dtype): AtomicMax for dtype in (torch.float32, *_INTEGERS)},
    **{("min", dtype): AtomicMin for dtype in (torch.float32, *_INTEGERS)},
}
"""By operator and dtype."""
