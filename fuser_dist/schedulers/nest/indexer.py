"""The one indexer of loop nests: from positions to indices, and from indices to memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce

import torch

from fuser_dist.ir.graph import Node
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import (
    Buffer,
    Expression,
    Formula,
    Operand,
    convert,
    lift,
    maximum,
    minimum,
    select,
)
from fuser_dist.kernel.threads import Load, Store
from fuser_dist.kernel.types import NAMES
from fuser_dist.schedulers.access import Access, Addressing, Range
from fuser_dist.schedulers.nest.space import Space

Indices = Mapping[int, Expression]
"""By axis. Along the vector axis it is that of a vector's first element."""

_LARGEST_NARROW = 2**31 - 2**24
"""Positions run past their count by up to a grid's span before they are found out."""


@dataclass(frozen=True)
class Vectors:
    """Neighbouring elements along an axis, which a thread moves together."""

    axis: int | None
    width: int

    def shifted(self, at: Indices, lane: Operand) -> Indices:
        """The indices of one of a vector's elements."""
        return {axis: index + lane if axis == self.axis else index for axis, index in at.items()}


class Indexer(Addressing):
    """Extents are launch arguments too. Indices and offsets have 32 bits where those suffice."""

    def __init__(self, build: KernelBuilder, space: Space) -> None:
        self._space, placements = space, space.segment.placements
        self.type = _integer_for(math.prod(space.extents.values()))
        self.extents = {
            axis: build.scalar("extent", n, self.type) for axis, n in space.extents.items()
        }
        super().__init__(build, space.segment)
        self._reaches = {
            x: sum(n * stride for n, stride in zip(x.shape, placements[x].strides, strict=True))
            for x in self.tensors
        }
        self._scalars: dict[tuple[Node, str], Expression] = {}

    def scalar(
        self, node: Node, name: str, value: float, type: torch.dtype = torch.int64
    ) -> Expression:
        """One argument for all passes, so that the compiler can keep what follows from it."""
        if (node, name) not in self._scalars:
            self._scalars[node, name] = self._build.scalar(name, value, type)
        return self._scalars[node, name]

    def count(self, axes: Sequence[int], vectors: Vectors) -> Expression:
        """How many positions the axes have."""
        counts = (self._positions(axis, vectors) for axis in axes)
        return self._build.let("positions", math.prod(counts, start=lift(1, self.type)))

    def indices(
        self, position: Expression, axes: Sequence[int], vectors: Vectors
    ) -> dict[int, Expression]:
        found = {}
        for axis in reversed(axes):
            index = position
            if axis != axes[0]:
                position, index = self._divide(position, axis, vectors)
            width = vectors.width if axis == vectors.axis else 1
            found[axis] = self._build.let("index", index * width)
        return found

    def nearest(self, at: Indices, axes: Sequence[int], vectors: Vectors) -> Indices:
        """The indices of the last vector, along those of the axes whose ends they are past."""
        found = dict(at)
        for axis in axes:
            width = vectors.width if axis == vectors.axis else 1
            last = (self._positions(axis, vectors) - 1) * width
            found[axis] = self._build.let("nearest", minimum(at[axis], last))
        return found

    def is_within(
        self, ranges: Sequence[Range], at: Indices, vectors: Vectors, lane: Operand = 0
    ) -> Expression:
        found = lift(True)
        for each in ranges:
            if each.holds_along(self._space.extents):
                continue
            index = self._build.let("place", self._deciding_index(each, at, vectors, lane))
            extent = self._argument(each, "extent", each.extent)
            unsigned = torch.uint32 if extent.type == torch.int32 else torch.uint64
            found &= convert(index, unsigned) < convert(extent, unsigned)
        return found

    def load(
        self,
        alternatives: Sequence[Access],
        registers: Buffer,
        start: Operand,
        at: Indices,
        vectors: Vectors,
        looked_up: Sequence[Expression] = (),
    ) -> None:
        """Into the registers from `start` on: a vector, or one element if it does not vary.

        It takes whichever of the alternatives exists. If none does, nothing will select what it
        loads, and a vector is the tensor's first: a branch would split the packed registers.
        """
        access = alternatives[0]
        assert access.tensor is not None
        build, memory = self._build, self.tensors[access.tensor]
        if len(alternatives) == 1 and self._space.is_shifted(access, vectors.axis, vectors.width):
            self._load_shifted(access, registers, start, at, vectors)
            return
        if (width := self.piece(access, vectors)) is not None:
            piece = Vectors(vectors.axis, width)
            with build.loop("lane", vectors.width, step=width, unroll=True) as lane:
                own = vectors.shifted(at, lane)
                source = self._existing(alternatives, own, piece, looked_up)
                build.do(Load(width, registers.at(start + lane), source, *self._ends(own, vectors)))
            return
        first = build.let("offset", self.offset(access, at, looked_up))
        with self.elements(access, at, vectors) as (lane, step):
            with build.when(self.is_within(access.ranges, at, vectors, lane)):
                build.assign(
                    registers[start + lane], convert(memory[first + step], registers.dtype)
                )
            if access.ranges:
                with build.otherwise():
                    build.assign(registers[start + lane], zero(registers.dtype))

    def store(
        self,
        access: Access,
        registers: Buffer,
        at: Indices,
        vectors: Vectors,
        looked_up: Sequence[Expression] = (),
    ) -> None:
        assert access.tensor is not None
        memory = self.tensors[access.tensor]
        first = self._build.let("offset", self.offset(access, at, looked_up))
        if (width := self.piece(access, vectors)) is not None:
            with self._build.loop("lane", vectors.width, step=width, unroll=True) as lane:
                ends = self._ends(vectors.shifted(at, lane), vectors)
                self._build.do(Store(width, memory.at(first + lane), registers.at(lane), *ends))
            return
        with self.elements(access, at, vectors) as (lane, step):
            self._build.assign(memory[first + step], convert(registers[lane], memory.dtype))

    @contextmanager
    def elements(
        self, access: Access, at: Indices, vectors: Vectors
    ) -> Iterator[tuple[Expression, Expression]]:
        """Each lane of a vector that exists, with its distance in memory from the first."""
        if vectors.axis is None or vectors.axis not in access.strides:
            yield lift(0), lift(0)
            return
        with (
            self._build.loop("i", vectors.width, unroll=True) as lane,
            self._build.when(self.exists(at, vectors, lane)),
        ):
            if access.groups and access.groups.size % 2:
                yield lane, self.offset(access, vectors.shifted(at, lane)) - self.offset(access, at)
                return
            terms = self._terms(access, vectors.axis, lane)
            yield lane, reduce(operator.add, (convert(n, step.type) * step for n, step in terms))

    def exists(self, at: Indices, vectors: Vectors, lane: Operand) -> Expression:
        """Whether a lane lies within its row."""
        count, skipped = self._ends(at, vectors)
        found = lift(True) if count is None else lift(lane) < count
        return found if skipped is None else found & (lift(lane) >= skipped)

    def aligned(self, at: Indices) -> Indices:
        """A vector's indices, moved back by its row's skew if there is one."""
        skew, along = self._space.skew, self._space.along
        if skew is None or along is None:
            return at
        past = convert(self.offset(skew.lead, {**at, along: 0}) % skew.width, self.type)
        return {**at, along: self._build.let("index", at[along] - past)}

    def piece(self, access: Access, vectors: Vectors) -> int | None:
        """That of the access, but on skewed rows a vector moves whole or an element at a time."""
        if self._space.skew:
            return vectors.width if self._space.skew.fits(access) else None
        return access.piece(vectors.axis, vectors.width)

    def _existing(
        self,
        alternatives: Sequence[Access],
        at: Indices,
        vectors: Vectors,
        looked_up: Sequence[Expression],
    ) -> Expression:
        """The address of the one that exists. Within a tensor only offsets are selected."""
        offsets: dict[Buffer, Expression] = {}
        is_used: dict[Buffer, Expression] = {}
        for each in alternatives:
            assert each.tensor is not None
            memory, exists = self.tensors[each.tensor], self.is_within(each.ranges, at, vectors)
            offsets[memory] = select(
                exists, self.offset(each, at, looked_up), offsets.get(memory, 0)
            )
            is_used[memory] = is_used.get(memory, lift(False)) | exists
        first, *others = (x.at(self._build.let("offset", n)) for x, n in offsets.items())
        address: Expression = first
        for other in others:
            address = select(is_used[other.buffer], other, address)
        return address

    def _deciding_index(
        self, span: Range, at: Indices, vectors: Vectors, lane: Operand
    ) -> Expression:
        """The index that says whether a lane is in a range. If the range holds whole vectors of
        memory, it is that of the vector that the lane lies in, so lanes share a comparison."""
        axis, width = vectors.axis, vectors.width
        if axis is None or span.is_uniform(axis, width):
            return self.offset(span, at)
        shift = span.start % width
        if not self._space.skew and (aligned := span.moved(axis, -shift)).is_uniform(axis, width):
            span, lane = aligned, (lift(lane) + shift) // width * width
        return self.offset(span, vectors.shifted(at, lane))

    def _load_shifted(
        self, access: Access, registers: Buffer, start: Operand, at: Indices, vectors: Vectors
    ) -> None:
        """From the two vectors of memory that it lies in, which its neighbours load too."""
        build, axis, width = self._build, vectors.axis, vectors.width
        shift = access.shift(axis, width)
        assert axis is not None and shift is not None
        both = build.registers("around", registers.dtype, 2 * width)
        for first in (0, width):
            self.load([access.moved(axis, first - shift)], both, first, at, vectors)
        with build.loop("i", width, unroll=True) as lane:
            build.assign(registers[start + lane], both[lane + shift])

    def _ends(self, at: Indices, vectors: Vectors) -> tuple[Expression | None, Expression | None]:
        """The lane at which the row ends, and that at which it starts, if either can be within."""
        axis, is_skewed = vectors.axis, self._space.skew is not None
        if axis is None or (self._space.extents[axis] % vectors.width == 0 and not is_skewed):
            return None, None
        count, skipped = self.extents[axis] - at[axis], 0 - at[axis]
        if self.type != torch.int32:
            count, skipped = minimum(count, vectors.width), maximum(skipped, 0)
        return convert(count, torch.int32), convert(skipped, torch.int32) if is_skewed else None

    def _positions(self, axis: int, vectors: Vectors) -> Expression:
        width = vectors.width if axis == vectors.axis else 1
        return (self.extents[axis] + (self._space.room_for_skew(width) + width - 1)) // width

    def _divide(
        self, position: Expression, axis: int, vectors: Vectors
    ) -> tuple[Expression, Expression]:
        """By the positions of an axis."""
        if self.type != torch.int32:
            count = self._positions(axis, vectors)
            return self._build.let("rest", position // count), position % count
        key = axis, vectors.width if axis == vectors.axis else 1
        return self._divisor("positions", key, self._space.positions(*key)).divide(position)

    def _stride_name(self, access: Access) -> str:
        return f"{access.tensor.name if access.tensor else 'iota'}_stride"

    def _offset_type(self, access: Access) -> torch.dtype:
        if not access.tensor and not isinstance(access, Range):
            return torch.int64
        reach = self._reaches[access.tensor] if access.tensor else 0
        if access.ranges or isinstance(access, Range):
            steps = (self._space.extents[axis] * n for axis, n in access.strides.items())
            reach = max(reach, abs(access.start) + sum(steps))
        return _integer_for(reach)


def zero(dtype: torch.dtype) -> Expression:
    """Not a converted number, which would cost an instruction wherever it stands."""
    return Formula(f"{NAMES[dtype]}()", (), dtype)


def _integer_for(count: int) -> torch.dtype:
    return torch.int32 if count < _LARGEST_NARROW else torch.int64
