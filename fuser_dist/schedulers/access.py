"""How a tensor moves along a kernel's axes, and the offsets of its elements. Every scheduler
numbers its own axes, and reaches memory through here."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch

from fuser_dist.ir.graph import Value
from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Buffer, Expression, Operand, convert, lift
from fuser_dist.schedulers.scheduler import Placement, Segment


@dataclass(frozen=True, eq=False)
class Access:
    tensor: Value | None
    """None for an `Iota`, whose values are the offsets themselves."""
    strides: Mapping[int, int]
    """In elements, by axis, but for those that it does not move along."""
    alignment: int = 16
    indexed: tuple[int, ...] = ()
    """The strides of the dimensions that are looked up."""

    @staticmethod
    def of(
        tensor: Value | None,
        placement: Placement,
        axes: Iterable[tuple[int | None, int | None]],
        indexed: tuple[int, ...] = (),
    ) -> Access:
        """`axes` pairs each axis with the tensor's dimension along it. Either may be None."""
        strides = {
            axis: placement.strides[dim]
            for axis, dim in axes
            if axis is not None and dim is not None and placement.strides[dim]
        }
        return Access(tensor, strides, placement.alignment, indexed)

    def stride(self, axis: int) -> int:
        return self.strides.get(axis, 0)

    def is_vector(self, axis: int | None, width: int) -> bool:
        """Whether `width` neighbours along `axis` are always one aligned piece of memory."""
        if self.tensor is None or axis is None or self.stride(axis) != 1:
            return False
        size = self.tensor.dtype.itemsize
        unit = min(width * size, 16)
        others = [*(stride for each, stride in self.strides.items() if each != axis), *self.indexed]
        return self.alignment % unit == 0 and all(stride * size % unit == 0 for stride in others)

    def along(self, axes: Iterable[int]) -> Access:
        """With only these axes, in their order."""
        return replace(self, strides={a: self.strides[a] for a in axes if a in self.strides})


def can_merge(accesses: Iterable[Access], outer: int, inner: int, inner_extent: int) -> bool:
    """Whether two axes are one to all of the tensors."""
    return all(each.stride(outer) == each.stride(inner) * inner_extent for each in accesses)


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
        self._strides: dict[tuple[Access, Hashable], Expression] = {}

    def offset(
        self, access: Access, indices: Mapping[int, Operand], looked_up: Sequence[Expression] = ()
    ) -> Expression:
        type = self._offset_type(access)
        terms = [(indices[axis], self.stride(access, axis)) for axis in access.strides]
        for number, (index, n) in enumerate(zip(looked_up, access.indexed, strict=True)):
            terms.append((index, self._argument(access, f"index {number}", n)))
        return sum((convert(index, type) * stride for index, stride in terms), lift(0, type))

    def stride(self, access: Access, axis: int) -> Expression:
        return self._argument(access, axis, access.stride(axis))

    def _argument(self, access: Access, key: Hashable, stride: int) -> Expression:
        type = self._offset_type(access)
        if stride in (0, 1):
            return lift(stride, type)
        if (access, key) not in self._strides:
            self._strides[access, key] = self._build.scalar(self._stride_name(access), stride, type)
        return self._strides[access, key]

    def _offset_type(self, access: Access) -> torch.dtype:
        return torch.int64

    def _stride_name(self, access: Access) -> str:
        return "stride"
