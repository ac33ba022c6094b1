"""The values of a definition: what each is computed from, and how its user has annotated it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from fuser_dist.nvfuser.domain import IterDomain
from fuser_dist.nvfuser.enums import DataType, MemoryType, ParallelType

if TYPE_CHECKING:
    from fuser_dist.nvfuser.multidevice import DeviceMesh


@dataclass(eq=False)
class Val:
    """`function(*operands)` gives it, once the values among the operands are known."""

    type: torch.dtype
    function: Callable[..., Any] | None = None
    """None for an input."""
    operands: tuple[Any, ...] = ()

    def dtype(self) -> DataType:
        return DataType(self.type)


class Scalar(Val):
    """A Python number when the definition is replayed."""


class TensorView(Val):
    def __init__(
        self,
        type: torch.dtype,
        ndim: int,
        function: Callable[..., Any] | None = None,
        operands: tuple[Any, ...] = (),
        reduced: Sequence[int] = (),
    ) -> None:
        """`reduced` holds the places that the reduced axes keep among the others."""
        super().__init__(type, function, operands)
        self.ndim = ndim
        self.dimensions = [IterDomain(dim) for dim in range(ndim)]
        self._axes = self.dimensions.copy()
        for place in sorted(reduced):
            self._axes.insert(place, IterDomain(None))
        self.mesh: DeviceMesh | None = None
        self.memory_order: Sequence[int] | None = None
        """Outermost first. It shows only in an output."""
        self.memory_type: MemoryType | None = None
        self.unexpanded: TensorView | None = None
        """The same elements, with extent 1 where this view repeats them."""

    @property
    def is_annotated(self) -> bool:
        parallel = any(x.type is not ParallelType.serial for x in self._axes if x.dim is not None)
        return self.mesh is not None or parallel

    def axis(self, index: int) -> IterDomain:
        return self._axes[self._place(index)]

    def get_loop_domain(self) -> list[IterDomain]:
        return self._axes.copy()

    def set_device_mesh(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def split(self, axis: int, factor: int, inner_split: bool = True) -> TensorView:
        place = self._place(axis)
        self._axes[place : place + 1] = self._axes[place].split(factor, inner_split)
        return self

    def outer_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor, inner_split=False)

    def inner_split(self, axis: int, factor: int) -> TensorView:
        return self.split(axis, factor)

    def reorder(self, old2new: Mapping[int, int] | Sequence[int]) -> TensorView:
        """Renumbers the axes. The tensor's own dimensions stay as they are."""
        pairs = old2new.items() if isinstance(old2new, Mapping) else enumerate(old2new)
        moved = {self._place(new): self.axis(old) for old, new in pairs}
        if len(set(moved.values())) < len(old2new):
            raise ValueError(f"{old2new} moves two axes to one place, or one axis twice")
        rest = (axis for axis in self._axes if axis not in moved.values())
        self._axes = [moved.get(place) or next(rest) for place in range(len(self._axes))]
        return self

    def rfactor(self, axes: Sequence[int]) -> TensorView:
        """The partial results, which the planner makes by itself. So the view that is returned only
        takes the annotations, and this one no longer has these axes."""
        taken = [self.axis(axis) for axis in axes]
        if any(axis.dim is not None for axis in taken):
            raise ValueError("rfactor takes reduced axes")
        partial = TensorView(self.type, self.ndim)
        partial._axes = copy.deepcopy(self._axes)
        self._axes = [axis for axis in self._axes if axis not in taken]
        return partial

    def swizzle1d(self, axis: int, type: ParallelType) -> TensorView:
        self.axis(axis).swizzle = ParallelType(type)
        return self

    def set_allocation_domain(self, axes: Sequence[IterDomain], contiguity: Any) -> None:
        local = [x.dim for x in axes if x.dim is not None and x.type.value >= 0]
        self.memory_order = [
            *(d for d in range(self.ndim) if d not in local),
            *dict.fromkeys(local),
        ]

    def set_memory_type(self, type: MemoryType) -> None:
        self.memory_type = MemoryType(type)

    def _place(self, index: int) -> int:
        if not -len(self._axes) <= index < len(self._axes):
            raise IndexError(f"axis {index} is out of range for a tensor of {len(self._axes)} axes")
        return index % len(self._axes)
