"""Products of half types on the tensor cores, a panel of 64 x 64 by a box at a time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Address, Buffer, Expression
from fuser_dist.kernel.fragments import PackFragment
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.lanes import SUMS, Lanes

Factor = Buffer | Box
"""A panel that multiplies from the left: packed in registers, or in shared memory."""


@dataclass(frozen=True)
class Matrix:
    """A box that multiplies from the right."""

    box: Box
    dtype: torch.dtype
    transposed: bool
    """Whether a line is one of its rows, and not one of its columns."""


@dataclass(frozen=True)
class PanelProduct:
    """`sums = a @ b`, or `+=`."""

    sums: Buffer
    a: Factor
    b: Matrix
    adds: bool


class Mma(ABC):
    """A warpgroup's use of the tensor cores. Products go in groups: `begin`, each `start`, and
    `commit`. Until a `wait` has passed them, their registers and boxes must be left alone."""

    instructions: ClassVar[int]
    """About how many one product takes."""
    has_outer_products: ClassVar[bool] = False

    def __init__(self, build: KernelBuilder, lanes: Lanes) -> None:
        self._build, self._lanes = build, lanes

    @abstractmethod
    def prepare(self, name: str, boxes: Buffer) -> None:
        """Works out once, outside all loops, how to find right operands in these boxes."""

    def pack(
        self, words: Buffer, dtype: torch.dtype, fragment: Expression, floats: Address
    ) -> None:
        """Rounds one fragment of a left operand."""
        self._build.do(PackFragment(dtype, words.at(4 * fragment), floats))

    def clear(self, sums: Buffer) -> None:
        with self._build.loop("i", SUMS, unroll=True) as i:
            self._build.assign(sums[i], 0.0)

    @abstractmethod
    def begin(self, operands: Iterable[Factor]) -> None:
        """Takes the left operands and the sums of the products that follow."""

    @abstractmethod
    def start(self, products: Sequence[PanelProduct]) -> None:
        """In their order. Those that share a left operand should be neighbours."""

    def start_outer(self, sums: Buffer, dtype: torch.dtype, a: Box, b: Box, panels: int) -> None:
        """`sums += a.T @ b`, where `b` is the first of so many boxes. Lines are the terms."""
        raise NotImplementedError

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def wait(self, pending: int = 0) -> None:
        """Until all but the last `pending` groups have read their boxes. With none pending, their
        sums may be read too."""
