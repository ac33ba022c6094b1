"""What a segment does to one row.

A row is one position in the segment's leading dimensions. Its values are numbers, or vectors of
`width` columns. Transposes and broadcasts are gone: only a `View` knows how
a tensor's dimensions lie.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import torch

from fuser_dist.ir.graph import Node, Value

PANEL = 64
"""The rows of a tile, and the columns that are computed at a time. One wgmma has 64 rows, and 64
half elements are the 128-byte line of TMA's widest swizzle."""
PART, EACH = -1, -2
"""In place of a panel's number: the one that this block was given, and a loop's index."""
_MOST_HELD_PARTS = 6
"""In panels."""


def panels_in(width: int) -> int:
    """The last may be ragged. Its spare columns are computed like any, and reach no result."""
    return -(-width // PANEL)


@dataclass(frozen=True)
class View:
    """A tensor's dimension for each row axis, or None, and those that are columns."""

    tensor: Value
    rows: tuple[int | None, ...]
    columns: tuple[int, ...]

    @property
    def width(self) -> int:
        """Of a vector; zero for a number."""
        return sum(self.tensor.shape[dim] for dim in self.columns)

    @property
    def has_rows(self) -> bool:
        return any(dim is not None for dim in self.rows)


@dataclass(frozen=True, eq=False)
class RowValue:
    value: Value
    width: int
    """Zero for one number a row."""
    operands: tuple[RowValue, ...]
    """The values that it is made from, column by column."""


@dataclass(frozen=True, eq=False)
class Input(RowValue):
    view: View


@dataclass(frozen=True, eq=False)
class Generated(RowValue):
    """A `Full`, or an `Iota` along the rows or columns that `view` names."""

    node: Node
    view: View


@dataclass(frozen=True, eq=False)
class Mapped(RowValue):
    """An elementwise op."""

    node: Node


@dataclass(frozen=True)
class Vector:
    """`width` columns of a value, a number being repeated, as `dtype` will hold them."""

    source: RowValue
    width: int
    dtype: torch.dtype


@dataclass(frozen=True, eq=False)
class Folded(RowValue):
    """A reduction of a row's columns."""

    node: Node
    vector: Vector


@dataclass(frozen=True)
class Weight:
    """A matrix, with the dimension that a product sums over and the one that it keeps."""

    tensor: Value
    summed: int
    kept: int


@dataclass(frozen=True, eq=False)
class Product(RowValue):
    """A sum of vectors times weights."""

    terms: tuple[tuple[Vector, Weight], ...]

    @property
    def accumulates(self) -> bool:
        """Whether its float32 result takes fewer registers than its operands. It is then
        summed as they are made; otherwise they are held, and it is made a panel at a time.

        The parts of split floats are held if they can be, to add the smallest products first.
        """
        vectors = {vector for vector, _ in self.terms}
        operands = sum(panels_in(vector.width) for vector in vectors)
        if len(vectors) < len(self.terms) and operands <= _MOST_HELD_PARTS:
            return False
        return operands > 2 * panels_in(self.width)


@dataclass(frozen=True, eq=False)
class Output:
    """A vector or number that is stored for each row."""

    vector: Vector
    view: View


@dataclass(frozen=True, eq=False)
class ColumnSum:
    """A vector, summed over all rows."""

    vector: Vector
    view: View


@dataclass(frozen=True, eq=False)
class OuterSum:
    """The outer product of two vectors, summed over all rows: a weight's gradient."""

    vector: Vector
    other: Vector
    view: View


Sum = ColumnSum | OuterSum
Result = Output | Sum


@dataclass(frozen=True, eq=False)
class RowProgram:
    extents: tuple[int, ...]
    """Of the row axes."""
    values: tuple[RowValue, ...]
    """Each after those that it needs."""
    results: tuple[Result, ...]

    @cached_property
    def inputs(self) -> tuple[Input, ...]:
        return tuple(value for value in self.values if isinstance(value, Input))

    @cached_property
    def products(self) -> tuple[Product, ...]:
        return tuple(value for value in self.values if isinstance(value, Product))

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(weight for product in self.products for _, weight in product.terms)

    def is_complete(self, view: View) -> bool:
        """Whether the tensor has something of its own for every row."""
        axes = zip(view.rows, self.extents, strict=True)
        return all(dim is not None or extent == 1 for dim, extent in axes)


def cone(roots: Iterable[RowValue], given: Iterable[RowValue] = ()) -> list[RowValue]:
    """`roots` and what they are made from column by column, operands first, down to `given`."""
    stop = set(given)
    found: dict[RowValue, None] = {}

    def visit(value: RowValue) -> None:
        if value not in found:
            for operand in () if value in stop else value.operands:
                visit(operand)
            found[value] = None

    for root in roots:
        visit(root)
    return list(found)
