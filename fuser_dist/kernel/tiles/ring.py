"""A circular buffer in shared memory, which TMA fills and warps empty."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Expression, Operand, equal, select
from fuser_dist.kernel.hopper import (
    MbarrierArrive,
    MbarrierExpect,
    MbarrierInit,
    MbarrierInvalidate,
    MbarrierWait,
)


class Ring:
    """The barriers of `copies` rings. Each slot is `full` when its bytes have arrived, and `empty`
    when `readers` threads have said so."""

    def __init__(
        self, build: KernelBuilder, name: str, slots: int, readers: int, copies: int = 1
    ) -> None:
        self.build, self.name, self.slots = build, name, slots
        self._readers, self._count = readers, copies * slots
        self.full = build.shared(f"{name}_full", torch.uint64, self._count)
        self.empty = build.shared(f"{name}_empty", torch.uint64, self._count)

    def initialise(self) -> None:
        with self.build.loop("slot", self._count) as slot:
            self.build.do(MbarrierInit(1, self.full.at(slot)))
            self.build.do(MbarrierInit(self._readers, self.empty.at(slot)))

    def invalidate(self) -> None:
        with self.build.loop("slot", self._count) as slot:
            self.build.do(MbarrierInvalidate(self.full.at(slot)))
            self.build.do(MbarrierInvalidate(self.empty.at(slot)))


@dataclass(frozen=True)
class Slot:
    number: Expression
    """Among the slots of all copies."""
    full: Address
    empty: Address


class Cursor:
    """One role's place in one ring. Writer and readers go round it in the same order."""

    def __init__(self, ring: Ring, copy: Operand = 0) -> None:
        self._ring, self._build, self._first = ring, ring.build, copy * ring.slots
        self._slot = ring.build.variable(f"{ring.name}_slot", 0)
        self._lap = ring.build.variable(f"{ring.name}_lap", 0)

    def fill(self, nbytes: int) -> Slot:
        """Waits for the next slot to be empty. The caller then starts loads of `nbytes`."""
        slot = self._here()
        self._build.do(MbarrierWait(slot.empty, self._lap ^ 1))
        self._build.do(MbarrierExpect(nbytes, slot.full))
        self._advance()
        return slot

    def acquire(self) -> Slot:
        """Waits for the next slot to be full."""
        slot = self._here()
        self._build.do(MbarrierWait(slot.full, self._lap))
        self._advance()
        return slot

    def release(self, slot: Slot) -> None:
        self._build.do(MbarrierArrive(slot.empty))

    def slot(self, number: Expression) -> Slot:
        return Slot(number, self._ring.full.at(number), self._ring.empty.at(number))

    def _here(self) -> Slot:
        return self.slot(self._build.let("slot", self._first + self._slot))

    def _advance(self) -> None:
        is_last = equal(self._slot, self._ring.slots - 1)
        self._build.assign(self._lap, select(is_last, self._lap ^ 1, self._lap))
        self._build.assign(self._slot, select(is_last, 0, self._slot + 1))
