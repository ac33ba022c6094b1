"""Torch's tensors share memory and change; the IR's values do neither."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import CustomGradient, Detach, Rearrange, Reshape, Slice, Take


@dataclass(eq=False)
class Storage:
    value: Value
    """What it holds now."""
    strides: Sequence[int] | None = None
    """Those that it has in eager, if it is a tensor of the user's."""


@dataclass(frozen=True)
class Alias:
    """One of the user's tensors: a view, which is taken again whenever it is read."""

    storage: Storage
    view: Callable[[Value], Value] = lambda value: value

    def read(self) -> Value:
        return self.view(self.storage.value)

    def viewed(self, view: Callable[[Value], Value]) -> Alias:
        return Alias(self.storage, lambda value: view(self.view(value)))

    def memory(self, build: Builder) -> Alias:
        """All the elements of its storage, in the order in which they lie in eager."""
        shape, strides = self.storage.value.shape, self.storage.strides or ()
        order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
        dense = (
            torch.empty_permuted(shape, order, device="meta") if len(order) == len(shape) else None
        )
        if dense is None or any(
            n > 1 and a != b for n, a, b in zip(shape, strides, dense.stride(), strict=True)
        ):
            raise Unsupported(f"as_strided depends on memory that has gaps, at {build.source}")
        return Alias(
            self.storage, lambda x: build.reshape(build.rearrange(x, order), (math.prod(shape),))
        )

    def write(self, build: Builder, new: Value) -> None:
        """Undoes the view's steps, last to first, with `new` in place of its elements."""
        part = self.read()
        while part is not self.storage.value:
            node = build.producers[part]
            whole = node.operands[0]
            match node.op:
                case Detach():
                    new = unseen_by_autograd(build, whole, new)
                case Slice():
                    new = node.op.put(build, whole, new)
                case Take(lookup):
                    new = build.put(whole, new, node.operands[1:], lookup.dims)
                case Reshape():
                    new = build.reshape(new, whole.shape)
                case Rearrange(dims) if part.type.nbytes == whole.type.nbytes:
                    back = [dims.index(dim) if dim in dims else None for dim in range(whole.ndim)]
                    new = build.rearrange(new, back)
                case _:
                    raise Unsupported(
                        f"a view made by {node.op} cannot be written to, at {build.source}. "
                        "Clone it first, or use the op's out-of-place form."
                    )
            part = whole
        self.storage.value = new


def unseen_by_autograd(build: Builder, old: Value, new: Value) -> Value:
    """`new`, whose gradient goes to `old` as if nothing had been written."""
    return build.emit(CustomGradient(_unchanged), [new, old], new.type, new.name)


def _unchanged(
    build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
) -> Sequence[Value | None]:
    return cotangents
