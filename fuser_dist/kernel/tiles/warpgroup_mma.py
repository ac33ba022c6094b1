"""Products by wgmma, which reads boxes itself and runs while the threads go on."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace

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
    WideWgmma,
)
from fuser_dist.kernel.tiles.box import BOX, LINES, Box
from fuser_dist.kernel.tiles.lanes import SUMS, Lanes
from fuser_dist.kernel.tiles.mma import Factor, Mma, PanelProduct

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

    def start(self, products: Sequence[PanelProduct]) -> None:
        build, waiting = self._build, deque(products)
        while waiting:
            first = waiting.popleft()
            apart = _boxes_apart(first, waiting[0]) if waiting else None
            second = waiting.popleft() if apart else None
            a, b = first.a, first.b
            with build.loop("terms", 4, unroll=True) as terms:
                left = self._terms(a, terms, False) if isinstance(a, Box) else a.at(4 * terms)
                right = self._terms(b.box, terms, b.transposed)
                operands = left, right, lift(first.adds or terms > 0)
                if apart and second:
                    sums = first.sums, second.sums
                    build.do(WideWgmma(b.dtype, False, b.transposed, apart, *sums, *operands))
                else:
                    build.do(Wgmma(b.dtype, LINES, False, b.transposed, first.sums, *operands))

    def start_outer(self, sums: Buffer, dtype: torch.dtype, a: Box, b: Box, panels: int) -> None:
        build, together = self._build, 1 if panels % 2 else 2
        with (
            build.loop("panel", panels, step=together, unroll=True) as panel,
            build.loop("terms", 4, unroll=True) as terms,
        ):
            left, right = self._terms(a, terms, True), self._terms(b, terms, True) + _BOX * panel
            first, second = sums.at(SUMS * panel), sums.at(SUMS * (panel + 1))
            if together == 2:
                build.do(WideWgmma(dtype, True, True, 1, first, second, left, right, True))
            else:
                build.do(Wgmma(dtype, LINES, True, True, first, left, right, True))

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

    def _terms(self, box: Box, terms: Expression, transposed: bool) -> Expression:
        """The descriptor of one of a box's four groups of 16 terms."""
        return self._descriptor(box) + (_TRANSPOSED_TERMS if transposed else _TERMS) * terms

    def _descriptor(self, box: Box) -> Expression:
        if box.memory in self._descriptors:
            return self._descriptors[box.memory] + _BOX * box.number
        return MatrixDescriptor(box.memory.offset // 16 + box.number * _BOX)


def _boxes_apart(first: PanelProduct, second: PanelProduct) -> int | None:
    """Of two products that one wide instruction can take."""
    box, later = first.b.box, second.b.box
    moved = replace(first, sums=second.sums, b=replace(first.b, box=Box(box.memory, later.number)))
    if moved != second or first.sums is second.sums:
        return None
    apart = later.number - box.number
    if isinstance(apart, int) and WideWgmma.reaches(apart, first.b.transposed):
        return apart
    return None
