"""The values of a definition: what each is computed from, and how its user has annotated it."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from fuser_dist.frontend.trace import pytree
from fuser_dist.ir.builder import rounded
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.ir.graph import Source
from fuser_dist.nvfuser.checks import dimension
from fuser_dist.nvfuser.domain import IterDomain
from fuser_dist.nvfuser.enums import DataType, MemoryType, ParallelType
from fuser_dist.nvfuser.mesh import DeviceMesh

Number = bool | int | float | complex


@dataclass(eq=False)
class Call:
    """What the user wrote, such as `ops.add` and its arguments. It serves printing and errors."""

    name: str
    arguments: Sequence[Any]
    keywords: Mapping[str, Any]
    source: Source | None = None
    results: Sequence[Val | None] = field(default_factory=list)


CURRENT_CALL: ContextVar[Call | None] = ContextVar("call", default=None)
_SERIALS = itertools.count()


class Val:
    """`function(*operands)` gives it, once the values among the operands are known.

    An input has no function. A call may make values beside its results, which its user never sees.
    """

    def __init__(
        self,
        type: torch.dtype,
        function: Callable[..., Any] | None = None,
        operands: tuple[Any, ...] = (),
    ) -> None:
        self.type, self.function, self.operands = type, function, operands
        self.needs = values_in(operands)
        self.call = CURRENT_CALL.get()
        self.serial = next(_SERIALS)

    def dtype(self) -> DataType:
        return DataType(self.type)

    def is_symbolic(self) -> bool:
        """Whether it is anything but a constant."""
        return True

    def is_tensor(self) -> bool:
        return isinstance(self, TensorView)

    def is_scalar(self) -> bool:
        return isinstance(self, Scalar)

    def spell(self, name: str, *arguments: Any, **keywords: Any) -> None:
        """Makes it the one result of this call."""
        source = self.call.source if self.call else None
        self.call = Call(name, arguments, keywords, source, [self])


def values_in(nested: Any) -> list[Val]:
    return [x for x in pytree.tree_leaves(nested) if isinstance(x, Val)]


class Scalar(Val):
    """A Python number when the definition is replayed."""

    value: Number | None = None
    """That of a constant."""

    def is_symbolic(self) -> bool:
        return self.value is None

    @cached_property
    def tensors(self) -> dict[torch.dtype, ScalarTensor]:
        """One for each type that it is used in, since each is an argument of the kernels."""
        return {}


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
        self._logical_axes = self._axes.copy()
        self.places = list(map(self._axes.index, self.dimensions))
        """The number that `axis` gave each dimension before any annotation."""
        self.mesh: DeviceMesh | None = None
        self.memory_order: Sequence[int] | None = None
        """Outermost first, as the op that made it says. It shows only in an output."""
        self.allocation_order: Sequence[int] | None = None
        """The same from an annotation, which wins."""
        self.memory_type: MemoryType | None = None
        self.unexpanded: TensorView | None = None
        """The same elements, with extent 1 where this view repeats them."""
        self.sources: list[list[Dimension]] = [[] for _ in range(ndim)]
        """For each dimension, those of the operands that run along it, if the op has said so."""
        self.holds_integers = not is_inexact(type)
        """Floats do if they are only integers that were promoted."""

    def follows(self, operand: TensorView, dims: Iterable[int | None]) -> TensorView:
        """`dims` has for each dimension the operand's, or None. The view then varies along a
        dimension only if one of those that it follows there does."""
        for sources, dim in zip(self.sources, dims, strict=True):
            if dim is not None:
                sources.append((operand, dim))
        return self

    @property
    def is_annotated(self) -> bool:
        parallel = any(x.type is not ParallelType.serial for x in self._axes if x.dim is not None)
        return self.mesh is not None or parallel

    @property
    def order(self) -> Sequence[int] | None:
        """Of its dimensions in memory, outermost first, if anything has said so."""
        return self.allocation_order or self.memory_order

    def size(self, dim: int) -> Scalar:
        dim = dimension(dim, self.ndim)
        extent = Scalar(torch.int64, lambda x: x.shape[dim], (self,))
        extent.spell("ops.size", self, dim=dim)
        return extent

    def shape(self) -> list[Scalar]:
        return [self.size(dim) for dim in range(self.ndim)]

    def axis(self, index: int) -> IterDomain:
        return self._axes[self._place(index)]

    def get_logical_domain(self) -> list[IterDomain]:
        """The axes before any split or reordering."""
        return self._logical_axes.copy()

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

    def set_allocation_domain(
        self,
        new_allocation_domain: Sequence[IterDomain],
        new_contiguity: Any = None,
        *,
        contiguity: Any = None,
    ) -> None:
        """Results are dense, so the contiguity, under either name, says nothing more."""
        axes = (leaf for axis in new_allocation_domain for leaf in axis.leaves())
        local = [x.dim for x in axes if x.dim is not None and x.type.value >= 0]
        self.allocation_order = [
            *(d for d in range(self.ndim) if d not in local),
            *dict.fromkeys(local),
        ]

    def set_memory_type(self, type: MemoryType) -> None:
        self.memory_type = MemoryType(type)

    def _place(self, index: int) -> int:
        if not -len(self._axes) <= index < len(self._axes):
            raise IndexError(f"axis {index} is out of range for a tensor of {len(self._axes)} axes")
        return index % len(self._axes)


Dimension = tuple[TensorView, int]


class InputTensor(TensorView):
    def __init__(self, type: torch.dtype, declared_shape: Sequence[int]) -> None:
        super().__init__(type, len(declared_shape))
        self.declared_shape = declared_shape


class ScalarTensor(TensorView):
    """A scalar as a tensor of no dimensions. No shape depends on it, so it need not be known when
    the definition is compiled."""

    def __init__(self, scalar: Scalar | Number, type: torch.dtype) -> None:
        super().__init__(type, 0, self.filled, (scalar,))
        number = scalar.value if isinstance(scalar, Scalar) else scalar
        self.holds_integers |= number is not None and number.real % 1 == 0

    def filled(self, number: Number, device: torch.device | None = None) -> torch.Tensor:
        return torch.full((), rounded(number, self.type), dtype=self.type, device=device)
