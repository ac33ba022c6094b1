"""Products by wgmma, which reads boxes itself and runs while the threads go on."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, lift
from fuser_dist.kernel.hopper import (
    MatrixDescriptor,
    Pin,
    Wgmma,
    WgmmaCommit,
    WgmmaFence,
    WgmmaWait,
)
from fuser_dist.kernel.tiles.box import BOX, LINES, Box
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.mma import Factor, Matrix, Mma

# A descriptor counts in 16 bytes. 16 terms are 32 bytes of each line, or else 16 whole lines.
_BOX, _TERMS, _TRANSPOSED_TERMS = BOX // 16, 2, 128


class WarpgroupMma(Mma):
    instructions = 12
    has_outer_products = True

    def __init__(self, build: KernelBuilder, lanes: Lanes) -> None:
        super().__init__(build, lanes)
        self._descriptors: dict[Buffer, Expression] = {}
        self._busy: dict[Buffer, None] = {}
        """The registers of the products that have not been waited for."""

    def prepare(self, name: str, boxes: Buffer) -> None:
        first = self._descriptor(Box(boxes))
        self._descriptors[boxes] = self._build.let(f"{name}_descriptor", first)

    def clear(self, sums: Buffer) -> None:
        super().clear(sums)
        self._pin(sums)

    def begin(self, operands: Iterable[Factor]) -> None:
        for registers in operands:
            if isinstance(registers, Buffer) and registers not in self._busy:
                self._busy[registers] = None
                if registers.dtype != torch.float32:
                    self._pin(registers)
        self._build.do(WgmmaFence())

    def start(self, sums: Buffer, a: Factor, b: Matrix, adds: bool) -> None:
        build, step = self._build, _TRANSPOSED_TERMS if b.transposed else _TERMS
        with build.loop("terms", 4, unroll=True) as terms:
            left = self._descriptor(a) + _TERMS * terms if isinstance(a, Box) else a.at(4 * terms)
            right, accumulate = self._descriptor(b.box) + step * terms, adds or terms > 0
            build.do(Wgmma(b.dtype, LINES, False, b.transposed, sums, left, right, accumulate))

    def start_outer(self, sums: Buffer, dtype: torch.dtype, a: Box, b: Box, panels: int) -> None:
        build, columns = self._build, LINES if panels % 2 else 2 * LINES
        with (
            build.loop("first", panels * LINES, step=columns, unroll=True) as first,
            build.loop("terms", 4, unroll=True) as terms,
        ):
            left = self._descriptor(a) + _TRANSPOSED_TERMS * terms
            right = self._descriptor(b) + first // LINES * _BOX + _TRANSPOSED_TERMS * terms
            into = sums.at(first // 2)
            build.do(Wgmma(dtype, columns, True, True, into, left, right, lift(True)))

    def commit(self) -> None:
        self._build.do(WgmmaCommit())

    def wait(self, pending: int = 0) -> None:
        if not self._busy:
            return
        self._build.do(WgmmaWait(pending))
        if not pending:
            for registers in self._busy:
                self._pin(registers)
            self._busy.clear()

    def _pin(self, registers: Buffer) -> None:
        self._build.do(Pin(registers.size or 0, registers))

    def _descriptor(self, box: Box) -> Expression:
        if box.memory in self._descriptors:
            return self._descriptors[box.memory] + _BOX * box.number
        return MatrixDescriptor(box.memory.offset // 16 + box.number * _BOX)
