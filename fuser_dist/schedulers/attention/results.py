"""Stores from a warp's registers, with whatever strides a result has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from fuser_dist.kernel.expressions import Address, Expression, Operand, convert, equal, lift
from fuser_dist.kernel.grid import AtomicSum, AtomicSumPair
from fuser_dist.kernel.threads import Store
from fuser_dist.kernel.tiles.strips import SIDE, Strips
from fuser_dist.schedulers.attention.position import Position
from fuser_dist.schedulers.attention.task import Labelled


class Results:
    """A thread has two positions of each strip: its `own` ones, which count from 0."""

    def __init__(self, position: Position) -> None:
        self._position, self._grid = position, position.grid
        self._build, self._task = self._grid.build, self._grid.plan.task

    def store_vector(self, x: Labelled, row: Expression, values: Address) -> None:
        """A number for each own position, which all four lanes that share it know."""
        build, memory = self._build, self._grid.addressing.tensors[x.value]
        with build.when(equal(self._grid.warp.lane % 4, 0)), self._lines(x, row) as (own, line):
            build.assign(memory[line], values.buffer[values.index + own])

    def store_heads(self, x: Labelled, row: Expression, matrix: Strips) -> None:
        self._write(x, row, matrix, x.labels[-1], lift(0), adds=False)

    def add_to_plane(self, x: Labelled, matrix: Strips, first: Expression) -> None:
        """It starts as zeros. One thread's atomic sums at one address keep their order."""
        adds = self._grid.plan.turns > 1
        self._write(x, 0, matrix, self._task.streamed, first, adds)

    @contextmanager
    def _lines(self, x: Labelled, row: Operand) -> Iterator[tuple[Expression, Expression]]:
        """Each own position that exists, and its offset."""
        build, grid, task = self._build, self._grid, self._task
        within = grid.warp_offset + grid.warp.row(0, 0)
        corner = build.let("corner", self._position.offset(x, 0, {task.owned: within}))
        if task.row_axis is not None:
            corner += convert(row, torch.int64) * grid.addressing.stride(x.access, task.row_axis)
        left = grid.extents[task.owned] - self._position.warp_first - grid.warp.row(0, 0)
        with build.loop("own", 2 * grid.warp.strips, unroll=True) as own:
            below = own * (SIDE // 2)
            with build.when((below < left) & self._position.has_row(row)):
                down = convert(below, torch.int64) * grid.addressing.stride(x.access, task.owned)
                yield own, build.let("target", corner + down)

    def _write(
        self, x: Labelled, row: Operand, matrix: Strips, axis: int, first: Expression, adds: bool
    ) -> None:
        """The matrix's columns lie along `axis`, from `first` on. A thread has them in pairs, at
        distances from its first that the instructions hold."""
        build, grid = self._build, self._grid
        memory, stride = grid.addressing.tensors[x.value], grid.addressing.stride(x.access, axis)
        is_paired = x.access.is_vector(axis, 2)
        start = build.let("first_column", first + grid.warp.column(0, 0))
        left = build.let("columns", grid.extents[axis] - start)

        def write(width: int, target: Address, source: Address) -> None:
            if not adds:
                build.do(Store(width, target, source))
            elif width == 2:
                build.do(AtomicSumPair(target, source))
            else:
                build.do(AtomicSum(1, target, source))

        with self._lines(x, row) as (own, line):
            line = build.let("target", line + convert(start, torch.int64) * stride)
            with build.loop("pair", 2 * matrix.across, unroll=True) as pair:
                column, register = pair * (SIDE // 2), pair % 2 * 4 + own % 2 * 2

                def ends(i: Operand) -> tuple[Address, Address]:
                    target = memory.at(line + convert(column + i, torch.int64) * stride)
                    return target, matrix.at(own // 2, pair // 2, register + i)

                if is_paired:
                    with build.when(column + 1 < left):
                        write(2, *ends(0))
                    if self._task.extents[axis] % 2:
                        with build.when(equal(column + 1, left)):
                            write(1, *ends(0))
                else:
                    with build.loop("i", 2, unroll=True) as i, build.when(column + i < left):
                        write(1, *ends(i))
