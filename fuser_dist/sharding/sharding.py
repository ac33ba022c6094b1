"""How a tensor is spread over a mesh, and over the iterations of a loop.

A dimension is a product of pieces, outermost first, and each piece is split by its axes in turn,
as `torch.chunk` splits. Ten rows on two axes of two are `10/rows/columns`: 3, 2, 3 and 2 rows.
Flatten those with six columns and the dimension is `10/rows/columns*6`; nothing has to move.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from fuser_dist.ir.graph import Shape
from host_ir.integers import Int, Variable, minimum
from host_ir.program import Mesh, Operator


@dataclass(frozen=True)
class Axis:
    """A mesh axis, which splits in space, or a loop, which splits in time."""

    variable: Variable
    number: int | None = None
    """Its place in the mesh; None for a loop."""
    swizzle: Axis | None = None
    """A mesh axis whose coordinate is added to this loop's index, so that its ranks start apart."""

    @property
    def size(self) -> int:
        return self.variable.extent

    @property
    def is_loop(self) -> bool:
        return self.number is None

    @property
    def position(self) -> Int:
        if self.swizzle is None:
            return self.variable
        return (self.swizzle.variable + self.variable) % self.size

    def __str__(self) -> str:
        return self.variable.name + (f"~{self.swizzle}" if self.swizzle else "")


def mesh_axes(mesh: Mesh) -> tuple[Axis, ...]:
    return tuple(Axis(mesh.coordinate(number), number) for number in range(len(mesh.shape)))


def in_mesh_order(axes: Iterable[Axis]) -> tuple[Axis, ...]:
    return tuple(sorted(axes, key=lambda axis: (axis.is_loop, axis.number or 0)))


def can_combine(some: Iterable[Axis], others: Iterable[Axis]) -> bool:
    """Whether one tensor can be split by all of them: by each once, and by one loop at most."""
    axes = [*some, *others]
    return len(set(axes)) == len(axes) and sum(axis.is_loop for axis in axes) <= 1


def size_of(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


@dataclass(frozen=True)
class Span:
    """A range of indices, and the most that it holds on any rank."""

    start: Int
    length: Int
    longest: int


@dataclass(frozen=True)
class Piece:
    extent: int
    axes: tuple[Axis, ...] = ()

    @property
    def longest(self) -> int:
        return -(-self.extent // size_of(self.axes))

    @property
    def is_even(self) -> bool:
        return self.extent % size_of(self.axes) == 0

    @cached_property
    def span(self) -> Span:
        start: Int = 0
        length: Int = self.extent
        for axis in self.axes:
            chunk = (length + axis.size - 1) // axis.size
            first = minimum(chunk * axis.position, length)
            start, length = start + first, minimum(chunk, length - first)
        return Span(start, length, self.longest)

    def __str__(self) -> str:
        return "/".join(map(str, (self.extent, *self.axes)))


Tiling = tuple[Piece, ...]


def join(pieces: Iterable[Piece]) -> Tiling:
    """The product of `pieces` in its shortest form, so that equal tilings compare equal."""
    pieces = tuple(pieces)
    if any(piece.extent == 0 for piece in pieces):
        return (Piece(0, axes_of(pieces)),)
    joined = [Piece(1)]
    for piece in pieces:
        last = joined[-1]
        shares = size_of(last.axes)
        if piece == Piece(1):
            continue
        if last.extent == shares or (not piece.axes and last.extent % shares == 0):
            joined[-1] = Piece(last.extent * piece.extent, last.axes + piece.axes)
        else:
            joined.append(piece)
    return tuple(joined)


def split(tiling: Tiling, extents: Sequence[int]) -> list[Tiling] | None:
    """`tiling` as a product of factors with these extents, or None if its tiles are no boxes."""
    if len(extents) == 1:
        return [tiling]
    if not axes_of(tiling):
        return [(Piece(extent),) for extent in extents]
    if 0 in extents:
        return None
    pending, parts = list(tiling), []
    for extent in extents:
        part: list[Piece] = []
        while pending and (extent > 1 or (not part and pending[0].extent == 1)):
            piece = pending.pop(0)
            if extent % piece.extent:
                halves = _halves(piece, extent)
                if halves is None:
                    return None
                piece, rest = halves
                pending.insert(0, rest)
            part.append(piece)
            extent //= piece.extent
        parts.append(join(part))
    return None if pending else parts


def _halves(piece: Piece, outer: int) -> tuple[Piece, Piece] | None:
    if piece.extent % outer:
        return None
    for count in range(len(piece.axes), -1, -1):
        shares = size_of(piece.axes[:count])
        if shares == outer or (count == len(piece.axes) and outer % shares == 0):
            inner = Piece(piece.extent // outer, piece.axes[count:])
            return Piece(outer, piece.axes[:count]), inner
    return None


def axes_of(tiling: Iterable[Piece]) -> tuple[Axis, ...]:
    return tuple(axis for piece in tiling for axis in piece.axes)


def extent_of(tiling: Tiling) -> int:
    return math.prod(piece.extent for piece in tiling)


def is_one_range(tiling: Tiling) -> bool:
    return not axes_of(tiling[1:])


def span_of(tiling: Tiling) -> Span:
    """The range that a tile covers, or the first of them."""
    span, scale = tiling[0].span, extent_of(tiling[1:])
    return Span(span.start * scale, span.length * scale, span.longest * scale)


def subdivide(tiling: Tiling, axis: Axis) -> Tiling:
    """`tiling` with each tile split further by `axis`."""
    first, *rest = tiling
    return join([Piece(first.extent, (*first.axes, axis)), *rest])


@dataclass(frozen=True)
class Sharding:
    """A tiling per dimension. An axis that splits none holds copies, or else partial results."""

    dimensions: tuple[Tiling, ...]
    partial: tuple[Axis, ...] = ()
    operator: Operator = "sum"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Planning looks shardings up all the time."""
        return hash((self.dimensions, self.partial, self.operator == "sum"))

    @staticmethod
    def replicated(shape: Shape) -> Sharding:
        return Sharding(tuple((Piece(extent),) for extent in shape))

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        """The axes that split a dimension."""
        return tuple(axis for tiling in self.dimensions for axis in axes_of(tiling))

    @cached_property
    def uneven_axes(self) -> tuple[Axis, ...]:
        """Those along which the tiles may differ in shape."""
        pieces = (piece for tiling in self.dimensions for piece in tiling)
        return axes_of(piece for piece in pieces if not piece.is_even)

    @property
    def shape(self) -> Shape:
        return tuple(map(extent_of, self.dimensions))

    @cached_property
    def tile(self) -> tuple[Int, ...]:
        return tuple(math.prod(piece.span.length for piece in tiling) for tiling in self.dimensions)

    @cached_property
    def largest_tile(self) -> Shape:
        """The tile of the first rank in the first iteration; none is larger."""
        return tuple(math.prod(piece.longest for piece in tiling) for tiling in self.dimensions)

    @property
    def loop(self) -> Axis | None:
        """The loop that this tensor exists in."""
        return next((axis for axis in self.axes + self.partial if axis.is_loop), None)

    def with_tiling(self, dim: int, tiling: Tiling) -> Sharding:
        return replace(
            self, dimensions=(*self.dimensions[:dim], tiling, *self.dimensions[dim + 1 :])
        )

    def with_partial(self, axes: Iterable[Axis], operator: Operator | None = None) -> Sharding:
        partial = in_mesh_order(axes)
        return Sharding(self.dimensions, partial, (operator or self.operator) if partial else "sum")

    def without(self, axes: Iterable[Axis]) -> Sharding:
        dropped = set(axes)
        dimensions = tuple(
            join(Piece(p.extent, tuple(a for a in p.axes if a not in dropped)) for p in tiling)
            for tiling in self.dimensions
        )
        return Sharding(dimensions).with_partial(set(self.partial) - dropped, self.operator)

    def outside_loops(self) -> Sharding:
        return self.without(axis for axis in self.axes + self.partial if axis.is_loop)

    def __str__(self) -> str:
        text = "[" + ", ".join("*".join(map(str, tiling)) for tiling in self.dimensions) + "]"
        if self.partial:
            text += f" partial {self.operator} over {', '.join(map(str, self.partial))}"
        return text
