"""Which lane of a warp, and which of its registers, holds each element of a small matrix.

The tensor cores give their sums, and take their left operand, in fragments of 16 rows by 16
columns. Each cell shows a lane, and then its two registers that hold neighbouring columns:

    columns    0-1     2-3     4-5     6-7     8-9    10-11   12-13   14-15
    row 0     0:0,1   1:0,1   2:0,1   3:0,1   0:4,5   1:4,5   2:4,5   3:4,5
    row 1     4:0,1   5:0,1   6:0,1   7:0,1   4:4,5   5:4,5   6:4,5   7:4,5
    ...
    row 8     0:2,3   1:2,3   2:2,3   3:2,3   0:6,7   1:6,7   2:6,7   3:6,7

So the row is `lane // 4 + register // 2 % 2 * 8`: a digit of the lane's number, and one of the
register's. `FRAGMENT` lists those digits. It is the same for wgmma and for mma.sync.
"""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from fuser_dist.kernel.expressions import Expression, Operand, lift

WARP, WARPGROUP = 32, 128


@dataclass(frozen=True)
class Digit:
    """`number // unit % radix`, of a lane's or a register's number. It counts `step` elements."""

    of: Literal["lane", "register"]
    unit: int
    radix: int
    step: int


@dataclass(frozen=True)
class Layout:
    registers: int
    """Of each lane."""
    rows: tuple[Digit, ...]
    columns: tuple[Digit, ...]

    def __post_init__(self) -> None:
        holders = itertools.product(range(WARP), range(self.registers))
        held = {(self.row(*holder), self.column(*holder)) for holder in holders}
        rows, columns = (map(lift, range(_extent(each))) for each in (self.rows, self.columns))
        if held != set(itertools.product(rows, columns)):
            raise ValueError(f"{self} leaves elements out")

    def row(self, lane: Operand = 0, register: Operand = 0) -> Expression:
        """The lane's and the register's shares add up, so each can be asked for alone."""
        return self._sum(self.rows, lane, register)

    def column(self, lane: Operand = 0, register: Operand = 0) -> Expression:
        return self._sum(self.columns, lane, register)

    def own_column(self, register: Operand) -> Expression:
        """Which of its lane's columns a register holds, counting from the left."""
        total = lift(0)
        for digit, rank in self._ranks():
            total += self._value(digit, lift(register)) * rank
        return total

    def by_lane(self, column: Expression) -> Expression:
        """A column's place if they are reordered so that each lane's own lie together, in the
        order of `own_column`. Columns past the matrix go on in the same way."""
        width = _extent(self.columns)
        own = math.prod(digit.radix for digit, _ in self._ranks())
        lanes = [(digit, digit.unit * own) for digit in self.columns if digit.of == "lane"]
        place = column // width * width
        for digit, weight in [*lanes, *reversed(self._ranks())]:
            place += column % (digit.step * digit.radix) // digit.step * weight
        return place

    def _ranks(self) -> list[tuple[Digit, int]]:
        """The register's digits of a column, each with how many own columns it counts."""
        digits = [digit for digit in self.columns if digit.of == "register"]
        return [
            (digit, math.prod(each.radix for each in digits if each.step < digit.step))
            for digit in digits
        ]

    def _sum(self, digits: tuple[Digit, ...], lane: Operand, register: Operand) -> Expression:
        numbers = {"lane": lift(lane), "register": lift(register)}
        return sum((self._value(each, numbers[each.of]) * each.step for each in digits), lift(0))

    def _value(self, digit: Digit, number: Expression) -> Expression:
        is_highest = digit.unit * digit.radix == (WARP if digit.of == "lane" else self.registers)
        return number // digit.unit if is_highest else number // digit.unit % digit.radix


def _extent(digits: tuple[Digit, ...]) -> int:
    return math.prod(digit.radix for digit in digits)


FRAGMENT = Layout(
    registers=8,
    rows=(Digit("lane", 4, 8, step=1), Digit("register", 2, 2, step=8)),
    columns=(
        Digit("lane", 1, 4, step=2),
        Digit("register", 1, 2, step=1),
        Digit("register", 4, 2, step=8),
    ),
)

COLUMN_SUMS = Layout(
    registers=1,
    rows=(Digit("lane", 4, 2, step=1),),
    columns=(
        Digit("lane", 1, 4, step=2),
        Digit("lane", 8, 2, step=1),
        Digit("lane", 16, 2, step=8),
    ),
)
"""What `SumFragmentRows` leaves: two rows, each the sum of half of a fragment's."""

# ldmatrix and stmatrix move four matrices of 8 x 8, and each lane points at one line of one. In
# these two a row is one of 16 lines, and a column is one of two pieces.
MATRICES_DOWN = Layout(
    registers=1, rows=(Digit("lane", 1, 16, step=1),), columns=(Digit("lane", 16, 2, step=1),)
)
"""The second matrix lies below the first."""

MATRICES_ACROSS = Layout(
    registers=1,
    rows=(Digit("lane", 16, 2, step=8), Digit("lane", 1, 8, step=1)),
    columns=(Digit("lane", 8, 2, step=1),),
)
"""The second matrix lies beside the first."""


def half_of(register: Expression) -> Expression:
    """Which of a thread's two rows a fragment's register is in."""
    return FRAGMENT.row(register=register) // 8
