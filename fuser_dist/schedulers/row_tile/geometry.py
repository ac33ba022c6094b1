"""A row program once its tensors have strides: the tiles, and how each tensor lies in them."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from fuser_dist.ir.ops import Iota
from fuser_dist.schedulers.row_tile.program import (
    PANEL,
    Access,
    Generated,
    Output,
    RowProgram,
    Weight,
)
from fuser_dist.schedulers.scheduler import Placement, Segment

_SHORT_AXIS = 256
"""A longer axis wastes little in its last tile. It is left unmerged, so that one kernel serves
padded and unpadded tensors."""


@dataclass(frozen=True)
class Layout:
    """Strides in elements."""

    rows: Mapping[int, int]
    """By axis, but for those that it does not move along."""
    column: int
    itemsize: int
    alignment: int

    def is_aligned(self, unit: int, *others: int) -> bool:
        strides = (*self.rows.values(), *others)
        return self.alignment % unit == 0 and all(
            n == 1 or n * self.itemsize % unit == 0 for n in strides
        )


@dataclass(frozen=True)
class Geometry:
    extents: Mapping[int, int]
    """Of the row axes, outermost first. A tile is 64 neighbours along the last."""
    layouts: Mapping[Access, Layout]

    @staticmethod
    def of(program: RowProgram, segment: Segment) -> Geometry:
        longer = {axis: n for axis, n in enumerate(program.extents) if n > 1}
        extents: Mapping[int, int] = longer or {0: 1}
        accesses = [x.access for x in program.inputs]
        accesses += [x.access for x in program.results if isinstance(x, Output)]
        layouts = {x: _layout(x, segment.placements[x.tensor], extents) for x in accesses}
        for value in program.values:
            if isinstance(value, Generated) and isinstance(value.node.op, Iota):
                layouts[value.access] = _layout(value.access, Placement((1,)), extents)
        extents = _merged(extents, layouts)
        layouts = {
            access: Layout(
                {a: n for a, n in x.rows.items() if a in extents}, x.column, x.itemsize, x.alignment
            )
            for access, x in layouts.items()
        }
        return Geometry(_ordered(extents, layouts), layouts)

    @property
    def along(self) -> int:
        return list(self.extents)[-1]

    @property
    def tiles(self) -> int:
        *outer, inner = self.extents.values()
        return math.prod(outer) * -(-inner // PANEL)

    def is_boxed(self, access: Access) -> bool:
        """Whether TMA can copy its panels. Otherwise threads move its elements one by one."""
        layout = self.layouts[access]
        step = layout.rows.get(self.along, 0)
        units = [n for n in (*layout.rows.values(), layout.column) if n == 1]
        is_plane = 1 in (step, layout.column) and 0 not in (step, layout.column)
        fits = self.extents[self.along] < 2**31 - 4 * PANEL
        return is_plane and fits and len(units) == 1 and layout.is_aligned(16, layout.column)

    def is_transposed(self, access: Access) -> bool:
        """Whether a line of its boxes is a column."""
        return self.layouts[access].column != 1


def contiguous_dim(weight: Weight, placement: Placement) -> int | None:
    """The dimension that runs along the lines of a weight's boxes, if TMA can copy it."""
    for inner, outer in itertools.permutations((weight.summed, weight.kept)):
        pitch = placement.strides[outer]
        if placement.strides[inner] == 1 and pitch and pitch % 8 == 0 and placement.alignment == 16:
            return inner
    return None


def _layout(access: Access, placement: Placement, extents: Mapping[int, int]) -> Layout:
    strides = placement.strides
    rows = {
        axis: strides[dim]
        for axis, dim in enumerate(access.rows)
        if dim is not None and extents.get(axis, 1) > 1 and strides[dim]
    }
    column = sum(strides[dim] for dim in access.columns)
    return Layout(rows, column, access.tensor.dtype.itemsize, placement.alignment)


def _merged(extents: Mapping[int, int], layouts: Mapping[Access, Layout]) -> Mapping[int, int]:
    for outer, inner in itertools.permutations(extents, 2):
        if extents[inner] < _SHORT_AXIS and all(
            x.rows.get(outer, 0) == x.rows.get(inner, 0) * extents[inner] for x in layouts.values()
        ):
            rest = {axis: n for axis, n in extents.items() if axis != outer}
            return _merged(rest | {inner: extents[inner] * extents[outer]}, layouts)
    return extents


def _ordered(extents: Mapping[int, int], layouts: Mapping[Access, Layout]) -> dict[int, int]:
    """Tiles run along the axis that transposed tensors need, or else the innermost long one."""
    vectors = [x for x in layouts.values() if x.column and x.rows]
    votes = Counter(axis for x in vectors for axis, stride in x.rows.items() if stride == 1)
    lead = vectors[0].rows if vectors else {}
    order = sorted(extents, key=lambda a: (votes[a], extents[a] >= PANEL, -lead.get(a, math.inf)))
    return {axis: extents[axis] for axis in order}
