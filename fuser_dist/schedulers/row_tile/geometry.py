"""A row program once its tensors have strides: the tiles, and how each tensor lies in them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass

from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Iota
from fuser_dist.schedulers.access import Access, can_merge
from fuser_dist.schedulers.row_tile.program import (
    PANEL,
    Generated,
    Output,
    RowProgram,
    View,
    Weight,
)
from fuser_dist.schedulers.scheduler import Placement, Segment

COLUMNS = -1
"""The axis of a row's columns. Those of the rows count from 0."""
_SHORT_AXIS = 256
"""A longer axis wastes little in its last tile. It is left unmerged, so that one kernel serves
padded and unpadded tensors."""


@dataclass(frozen=True)
class Geometry:
    extents: Mapping[int, int]
    """Of the row axes, outermost first. A tile is 64 neighbours along the last."""
    accesses: Mapping[View, Access]
    """Along the row axes and `COLUMNS`."""

    @staticmethod
    def of(program: RowProgram, segment: Segment) -> Geometry:
        longer = {axis: n for axis, n in enumerate(program.extents) if n > 1}
        views = [x.view for x in program.inputs]
        views += [x.view for x in program.results if isinstance(x, Output)]
        accesses = {x: _access(x, x.tensor, segment.placements[x.tensor], longer) for x in views}
        for value in program.values:
            if isinstance(value, Generated) and isinstance(value.node.op, Iota):
                accesses[value.view] = _access(value.view, None, Placement((1,)), longer)
        extents = _merged(longer or {0: 1}, accesses.values())
        accesses = {view: x.along([COLUMNS, *sorted(extents)]) for view, x in accesses.items()}
        return Geometry(_ordered(extents, accesses.values()), accesses)

    @property
    def along(self) -> int:
        return list(self.extents)[-1]

    @property
    def tiles(self) -> int:
        *outer, inner = self.extents.values()
        return math.prod(outer) * -(-inner // PANEL)

    def is_boxed(self, view: View) -> bool:
        """Whether its panels can be copied as boxes, whose lines are made of aligned 16 bytes.
        Otherwise threads move its elements one by one."""
        fits = self.extents[self.along] < 2**31 - 4 * PANEL
        return fits and _along_lines(self.accesses[view], self.along, COLUMNS) is not None

    def is_transposed(self, view: View) -> bool:
        """Whether a line of its boxes is a column."""
        return self.accesses[view].stride(COLUMNS) != 1


def matrix_access(tensor: Value, dims: Iterable[int], segment: Segment) -> Access:
    """Of a weight or a sum over rows, whose axes are its own dimensions."""
    return Access.of(tensor, segment.placements[tensor], ((dim, dim) for dim in dims))


def contiguous_dim(weight: Weight, segment: Segment) -> int | None:
    """The dimension that runs along the lines of a weight's boxes, if it can be copied as boxes."""
    dims = weight.summed, weight.kept
    return _along_lines(matrix_access(weight.tensor, dims, segment), *dims)


def _along_lines(access: Access, first: int, second: int) -> int | None:
    assert access.tensor is not None
    for inner, outer in ((first, second), (second, first)):
        if access.stride(outer) and access.is_vector(inner, 16 // access.tensor.dtype.itemsize):
            return inner
    return None


def _access(view: View, tensor: Value | None, placement: Placement, axes: Container[int]) -> Access:
    columns = [(COLUMNS, dim) for dim in view.columns]
    rows = [(axis, dim) for axis, dim in enumerate(view.rows) if axis in axes]
    return Access.of(tensor, placement, [*columns, *rows])


def _merged(extents: Mapping[int, int], accesses: Collection[Access]) -> Mapping[int, int]:
    for outer, inner in itertools.permutations(extents, 2):
        if extents[inner] < _SHORT_AXIS and can_merge(accesses, outer, inner, extents[inner]):
            rest = {axis: n for axis, n in extents.items() if axis != outer}
            return _merged(rest | {inner: extents[inner] * extents[outer]}, accesses)
    return extents


def _ordered(extents: Mapping[int, int], accesses: Collection[Access]) -> dict[int, int]:
    """Tiles run along the axis that transposed tensors need, or else the innermost long one."""
    vectors = [x.strides for x in accesses if COLUMNS in x.strides and len(x.strides) > 1]
    votes = Counter(axis for strides in vectors for axis, stride in strides.items() if stride == 1)
    lead = vectors[0] if vectors else {}
    order = sorted(extents, key=lambda a: (votes[a], extents[a] >= PANEL, -lead.get(a, math.inf)))
    return {axis: extents[axis] for axis in order}
