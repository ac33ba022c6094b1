"""How a tensor moves along a kernel's axes, and the offsets of its elements. Every scheduler
numbers its own axes, and reaches memory through here."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

import torch

from fuser_dist.ir.graph import Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.divisor import Divisor
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert, lift
from fuser_dist.schedulers.scheduler import Placement, Segment

if TYPE_CHECKING:
    from typing_extensions import Self

_NEAR = 8
"""A start within so many elements shows in the source, so NVRTC finds what neighbours share."""


class Groups(NamedTuple):
    """An axis that runs through groups of a few elements. Its stride is then a whole group's."""

    axis: int
    size: int
    """A power of two, or odd. Vectors then start anywhere within a group."""
    stride: int
    """Within a group."""


@dataclass(frozen=True, eq=False)
class Access:
    tensor: Value | None
    """None for an `Iota`, whose values are the offsets themselves."""
    strides: Mapping[int, int]
    """In elements, by axis, but for those that it does not move along."""
    alignment: int = 16
    indexed: tuple[int, ...] = ()
    """The strides of the dimensions that are looked up."""
    start: int = 0
    """The offset where every axis is at zero."""
    ranges: tuple[Range, ...] = ()
    """The element exists only within all of them."""
    groups: Groups | None = None
    index_axes: frozenset[int] = frozenset()
    """Those along which the indices that it is looked up at may change."""
    row_unit: int = 1
    """The tensor's contiguous rows all start and end at multiples of it."""

    @staticmethod
    def of(
        tensor: Value | None, placement: Placement, axes: Iterable[tuple[int | None, int | None]]
    ) -> Access:
        """`axes` pairs each axis with the tensor's dimension along it. Either may be None."""
        strides = {
            axis: placement.strides[dim]
            for axis, dim in axes
            if axis is not None and dim is not None and placement.strides[dim]
        }
        return Access(tensor, strides, placement.alignment)

    def stride(self, axis: int) -> int:
        return self.strides.get(axis, 0)

    @property
    def axes(self) -> set[int]:
        """Those that it moves along, by a stride or by its indices."""
        return {*self.strides, *self.index_axes}

    def is_vector(self, axis: int | None, width: int) -> bool:
        """Whether `width` neighbours along `axis` are always one aligned piece of memory."""
        if self.tensor is None or axis is None:
            return False
        stride, others = self.stride(axis), self._steps_beside(axis)
        if self.groups and self.groups.axis == axis:
            if self.groups.size % width:
                return False
            stride, others = self.groups.stride, [*self.strides.values(), *self.indexed, self.start]
        size = self.tensor.dtype.itemsize
        unit = min(width * size, 16)
        return (
            stride == 1
            and self.alignment % unit == 0
            and all(step * size % unit == 0 for step in others)
            and all(each.is_uniform(axis, width) for each in self.ranges)
        )

    def piece(self, axis: int | None, width: int) -> int | None:
        """How many of a vector's `width` elements move at a time, unless they go one by one."""
        widths = (width, *(each for each in (4, 2) if each < width))
        return next((each for each in widths if self.is_vector(axis, each)), None)

    def shift(self, axis: int | None, width: int) -> int | None:
        """By how many elements its vectors miss those of memory, if that is all that they lack.
        Each then lies in two of those, as for the neighbours of a pixel."""
        shift = self.start % width
        if not shift or self.indexed or self.groups or not self.tensor or axis is None:
            return None
        # Neither of the two may pass the end of the tensor.
        has_whole_rows = self.row_unit % width == 0
        return shift if has_whole_rows and self.moved(axis, -shift).is_vector(axis, width) else None

    def moved(self, axis: int, steps: int) -> Self:
        """The element that is so many steps further along an axis."""
        ranges = tuple(each.moved(axis, steps) for each in self.ranges)
        return replace(self, start=self.start + steps * self.stride(axis), ranges=ranges)

    def is_alternative_to(self, other: Access) -> bool:
        """Whether both read one type, and never exist at the same position."""
        if not (self.tensor and other.tensor and self.tensor.dtype == other.tensor.dtype):
            return False
        return any(own.excludes(theirs) for own in self.ranges for theirs in other.ranges)

    def moves_as(self, other: Access) -> bool:
        return self.strides == other.strides and self.groups == other.groups

    def along(self, axes: Collection[int]) -> Self:
        """With only these axes, in their order."""
        strides = {axis: self.strides[axis] for axis in axes if axis in self.strides}
        ranges = tuple(each.along(axes) for each in self.ranges)
        index_axes = self.index_axes.intersection(axes)
        return replace(self, strides=strides, ranges=ranges, index_axes=index_axes)

    def grouped(self, outer: int, inner: int, size: int) -> Self:
        """With `inner`, whose extent is `size`, running through `outer` too."""
        ranges = tuple(each.grouped(outer, inner, size) for each in self.ranges)
        strides = {axis: stride for axis, stride in self.strides.items() if axis != outer}
        index_axes = frozenset(inner if axis == outer else axis for axis in self.index_axes)
        joined = replace(self, strides=strides, ranges=ranges, index_axes=index_axes)
        if can_merge([self], outer, inner, size):
            return joined
        groups = Groups(inner, size, self.stride(inner))
        return replace(joined, strides={**strides, inner: self.stride(outer)}, groups=groups)

    def _steps_beside(self, axis: int) -> list[int]:
        others = (stride for each, stride in self.strides.items() if each != axis)
        return [*others, *self.indexed, self.start, self.groups.stride if self.groups else 0]


@dataclass(frozen=True, eq=False)
class Range(Access):
    """Whether an index, which is this access's offset, lies in `range(extent)`."""

    extent: int = 0

    def excludes(self, other: Range) -> bool:
        shift = self.start - other.start
        return self.moves_as(other) and (shift >= self.extent or -shift >= other.extent)

    def holds_along(self, extents: Mapping[int, int]) -> bool:
        """Whether it does at every position of axes that have these extents."""
        last = self.start + sum((extents[axis] - 1) * n for axis, n in self.strides.items())
        return not self.groups and self.start >= 0 and last < self.extent

    def is_uniform(self, axis: int | None, width: int) -> bool:
        """Whether the answer is the same for all of a vector's elements."""
        if axis is None or axis not in self.strides:
            return True
        steps = [*self._steps_beside(axis), self.extent]
        return (
            self.strides[axis] == 1 and not self.groups and all(step % width == 0 for step in steps)
        )


def can_merge(accesses: Iterable[Access], outer: int, inner: int, inner_extent: int) -> bool:
    """Whether two axes are one to all of the tensors."""
    return all(
        each.stride(outer) == each.stride(inner) * inner_extent
        for access in accesses
        for each in (access, *access.ranges)
    )


class Addressing:
    """A segment's tensors as a kernel's parameters. Strides are launch arguments, so that one
    source serves all extents: only those of 0 and 1 show in it."""

    def __init__(self, build: KernelBuilder, segment: Segment) -> None:
        self._build, graph = build, segment.graph
        self.positions = {x: position for position, x in enumerate(graph.inputs + graph.outputs)}
        self.tensors: dict[Value, Buffer] = {
            x: build.tensor(x.name, x.dtype, position, writable=x in graph.outputs)
            for x, position in self.positions.items()
        }
        self._strides: dict[Hashable, Expression] = {}
        self._divisors: dict[Hashable, Divisor] = {}

    def offset(
        self, access: Access, indices: Mapping[int, Operand], looked_up: Sequence[Expression] = ()
    ) -> Expression:
        type = self._offset_type(access)
        terms = [
            term for axis in access.strides for term in self._terms(access, axis, indices[axis])
        ]
        for number, (index, n) in enumerate(zip(looked_up, access.indexed, strict=True)):
            terms.append((index, self._argument(access, f"index {number}", n)))
        is_near = abs(access.start) <= _NEAR
        start = (
            lift(access.start, type) if is_near else self._argument(access, "start", access.start)
        )
        return sum((convert(index, type) * stride for index, stride in terms), start)

    def stride(self, access: Access, axis: int) -> Expression:
        return self._argument(access, axis, access.stride(axis))

    def _terms(self, access: Access, axis: int, index: Operand) -> list[tuple[Operand, Expression]]:
        """The indices and strides whose products add up to the distance along an axis."""
        if not access.groups or access.groups.axis != axis:
            return [(index, self.stride(access, axis))]
        group, within = self._in_groups(lift(index), access.groups.size)
        return [
            (group, self.stride(access, axis)),
            (within, self._argument(access, "in a group", access.groups.stride)),
        ]

    def _in_groups(self, index: Expression, size: int) -> tuple[Expression, Expression]:
        """The group, and the place within it."""
        if size % 2 == 0:
            return index >> (size.bit_length() - 1), index & (size - 1)
        if index.type != torch.int32:
            return index // size, index % size
        return self._divisor("group_size", size, size).divide(index)

    def _divisor(self, name: str, key: Hashable, number: int) -> Divisor:
        """One set of launch arguments for each name and key."""
        if (name, key) not in self._divisors:
            self._divisors[name, key] = Divisor(self._build, name, number)
        return self._divisors[name, key]

    def _argument(self, access: Access, key: Hashable, stride: int) -> Expression:
        type = self._offset_type(access)
        if stride in (0, 1):
            return lift(stride, type)
        # The accesses of one tensor share their arguments, so the compiler finds what they share.
        shared = access.tensor, key, stride, type
        if shared not in self._strides:
            self._strides[shared] = self._build.scalar(self._stride_name(access), stride, type)
        return self._strides[shared]

    def _offset_type(self, access: Access) -> torch.dtype:
        return torch.int64

    def _stride_name(self, access: Access) -> str:
        return "stride"
