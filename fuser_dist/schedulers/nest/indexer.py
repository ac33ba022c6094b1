"""The one indexer of loop nests: from positions to indices, and from indices to memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert, lift, minimum
from fuser_dist.kernel.threads import Load, Store
from fuser_dist.schedulers.access import Access, Addressing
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


class Indexer(Addressing):
    """Extents are launch arguments too. Indices and offsets have 32 bits where those suffice."""

    def __init__(self, build: KernelBuilder, space: Space) -> None:
        self._space, placements = space, space.segment.placements
        self.type = _integer_for(math.prod(space.extents.values()))
        self.extents = {
            axis: build.scalar("extent", n, self.type) for axis, n in space.extents.items()
        }
        super().__init__(build, space.segment)
        self._offset_types = {
            x: _integer_for(
                sum(n * stride for n, stride in zip(x.shape, placements[x].strides, strict=True))
            )
            for x in self.tensors
        }

    def count(self, axes: Sequence[int], vectors: Vectors) -> Expression:
        """How many positions the axes have."""
        counts = (self._positions(axis, vectors) for axis in axes)
        return self._build.let("positions", math.prod(counts, start=lift(1, self.type)))

    def indices(
        self, position: Expression, axes: Sequence[int], vectors: Vectors
    ) -> dict[int, Expression]:
        found = {}
        for axis in reversed(axes):
            count, is_first = self._positions(axis, vectors), axis == axes[0]
            index = position if is_first else position % count
            found[axis] = self._build.let(
                "index", index * (vectors.width if axis == vectors.axis else 1)
            )
            position = position if is_first else self._build.let("rest", position // count)
        return found

    def load(
        self,
        access: Access,
        registers: Buffer,
        start: Operand,
        at: Indices,
        vectors: Vectors,
        looked_up: Sequence[Expression] = (),
    ) -> None:
        """Into the registers from `start` on: a vector, or one element if it does not vary."""
        assert access.tensor is not None
        memory = self.tensors[access.tensor]
        first = self._build.let("offset", self.offset(access, at, looked_up))
        if access.is_vector(vectors.axis, vectors.width):
            self._build.do(
                Load(vectors.width, registers.at(start), memory.at(first), self._tail(at, vectors))
            )
            return
        with self.elements(access, at, vectors) as (lane, step):
            self._build.assign(
                registers[start + lane], convert(memory[first + step], registers.dtype)
            )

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
        if access.is_vector(vectors.axis, vectors.width):
            self._build.do(
                Store(vectors.width, memory.at(first), registers, self._tail(at, vectors))
            )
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
        stride, tail = self.stride(access, vectors.axis), self._tail(at, vectors)
        with (
            self._build.loop("i", vectors.width, unroll=True) as lane,
            self._build.when(lift(True) if tail is None else lane < tail),
        ):
            yield lane, convert(lane, stride.type) * stride

    def _tail(self, at: Indices, vectors: Vectors) -> Expression | None:
        """How many elements are left along the axis, unless every vector is whole."""
        if vectors.axis is None or self._space.extents[vectors.axis] % vectors.width == 0:
            return None
        left = self.extents[vectors.axis] - at[vectors.axis]
        return convert(
            left if self.type == torch.int32 else minimum(left, vectors.width), torch.int32
        )

    def _positions(self, axis: int, vectors: Vectors) -> Expression:
        width = vectors.width if axis == vectors.axis else 1
        return (self.extents[axis] + (width - 1)) // width

    def _stride_name(self, access: Access) -> str:
        return f"{access.tensor.name if access.tensor else 'iota'}_stride"

    def _offset_type(self, access: Access) -> torch.dtype:
        return self._offset_types[access.tensor] if access.tensor else torch.int64


def _integer_for(count: int) -> torch.dtype:
    return torch.int32 if count < _LARGEST_NARROW else torch.int64
