"""A consumer's use of the tensor cores: what it has started, and has yet to wait for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser_dist.kernel.expressions import Buffer, Expression, Operand, lift
from fuser_dist.kernel.hopper import (
    MatrixDescriptor,
    Pin,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from fuser_dist.kernel.ring import Cursor, Slot
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.plan import BOX, Multiplication
from fuser_dist.schedulers.row_tile.program import PANEL

SUMS = PANEL // 2
"""A thread's registers for a panel of floats."""
PAIRS = PANEL // 4
"""And for a panel of halves."""

# A descriptor counts in 16 bytes. 16 terms are 32 bytes of each line, or else 16 whole lines.
_BOX, _TERMS, _TRANSPOSED_TERMS = BOX // 16, 2, 128


@dataclass(frozen=True)
class Panel:
    """The `number`th panel in an array of registers, or box in shared memory."""

    memory: Buffer
    number: Operand = 0


class TensorCores:
    def __init__(self, frame: Frame, is_elected: Expression) -> None:
        self._frame, self._build, self._is_elected = frame, frame.build, is_elected
        self._cursor = Cursor(frame.weight_ring)
        self._weights = self._build.let("weight_descriptor", self._descriptor(Panel(frame.weights)))
        self._busy: dict[Buffer, None] = {}
        self._slot: Slot | None = None
        self._begun: set[tuple[Buffer, int]] = set()
        if frame.plan.weight_boxes and not frame.plan.weight_slots:
            self._cursor.take()

    def clear(self, sums: Buffer) -> None:
        """For sums that a loop adds to, which has no first multiplication to overwrite them."""
        with self._build.loop("i", SUMS, unroll=True) as i:
            self._build.assign(sums[i], 0.0)
        self._pin(sums)
        self._begun.add((sums, 0))

    def multiply(self, work: Sequence[tuple[Multiplication, Panel, Panel]]) -> None:
        """Starts each multiplication of an operand, into sums that the first one overwrites."""
        build, plan = self._build, self._frame.plan
        if not work:
            return
        self._open([panel.memory for _, *panels in work for panel in panels])
        for multiplication, operand, sums in work:
            weight, slot = multiplication.weight, self._cursor.take() if plan.weight_slots else None
            box = slot.number if slot else plan.weight_boxes.index(multiplication.box)
            transposed = self._frame.along_lines[weight.tensor] == weight.kept
            assert isinstance(sums.number, int)
            is_begun = (sums.memory, sums.number) in self._begun
            self._begun.add((sums.memory, sums.number))
            with build.loop("terms", 4, unroll=True) as terms:
                if operand.memory.space == "register":
                    a: Expression = operand.memory.at(operand.number * PAIRS + 4 * terms)
                else:
                    a = self._descriptor(operand) + _TERMS * terms
                b = (
                    self._weights
                    + _BOX * box
                    + (_TRANSPOSED_TERMS if transposed else _TERMS) * terms
                )
                into, adds = sums.memory.at(sums.number * SUMS), is_begun or terms > 0
                build.do(Wgmma(weight.tensor.dtype, PANEL, False, transposed, into, a, b, adds))
            if slot:
                # A box goes back to the ring while the next one is being multiplied.
                build.do(WgmmaCommit())
                if self._slot:
                    build.do(WgmmaWait(1))
                self._release()
                self._slot = slot
        if not plan.weight_slots:
            build.do(WgmmaCommit())

    def add_outer_product(
        self, sums: Buffer, dtype: torch.dtype, panel: Panel, other: Panel, width: int
    ) -> None:
        """Starts `sums += panel.T @ other`, which is `width` wide. Rows are the terms."""
        build, columns = self._build, PANEL if width % (2 * PANEL) else 2 * PANEL
        self._open([sums])
        with build.loop("first", width, step=columns, unroll=True) as first:
            a, b = self._descriptor(panel), self._descriptor(other) + first // PANEL * _BOX
            with build.loop("terms", 4, unroll=True) as terms:
                a, b = a + _TRANSPOSED_TERMS * terms, b + _TRANSPOSED_TERMS * terms
                build.do(Wgmma(dtype, columns, True, True, sums.at(first // 2), a, b, lift(True)))
        build.do(WgmmaCommit())

    def settle(self) -> None:
        """After this, threads may touch the registers and boxes of all that was started."""
        if self._busy:
            self._build.do(WgmmaWait(0))
            for registers in self._busy:
                self._pin(registers)
            self._busy.clear()
            self._release()

    def _open(self, memories: Sequence[Buffer]) -> None:
        for registers in memories:
            if registers.space == "register" and registers not in self._busy:
                self._busy[registers] = None
                if registers.dtype != torch.float32:
                    self._pin(registers)
        self._build.do(WgmmaFence())

    def _pin(self, registers: Buffer) -> None:
        self._build.do(Pin(registers.size or 0, registers))

    def _release(self) -> None:
        if self._slot:
            with self._build.when(self._is_elected):
                self._cursor.release(self._slot)
            self._slot = None

    def _descriptor(self, panel: Panel) -> Expression:
        return MatrixDescriptor(panel.memory.offset // 16 + panel.number * _BOX)
