"""nvFuser's description of strides.

A stride order ranks each dimension, 0 being the innermost. A contiguity lists the dimensions as
they lie, outermost first: whether each follows the next without a gap, or None if it broadcasts.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.errors import FuserError
from fuser_dist.nvfuser.checks import permutation


def compute_tensor_descriptor(
    sizes: Sequence[int], strides: Sequence[int]
) -> tuple[list[bool | None], list[int]]:
    """The contiguity and the stride order. A dimension of stride 0 keeps its place."""
    if len(sizes) != len(strides) or any(stride < 0 for stride in strides):
        raise FuserError(f"{list(strides)} are not strides for the sizes {list(sizes)}")
    dims = range(len(sizes))
    by_stride = iter(sorted(dims, key=lambda dim: -strides[dim]))
    order = [next(by_stride) if strides[dim] else dim for dim in dims]
    contiguity: list[bool | None] = []
    dense = 1
    for dim in reversed(order):
        if sizes[dim] == 1 or strides[dim] == 0:
            contiguity.insert(0, None)
        else:
            contiguity.insert(0, strides[dim] == dense)
            dense = strides[dim] * sizes[dim]
    return contiguity, [order[::-1].index(dim) for dim in dims]


def memory_order(stride_order: Sequence[int], ndim: int) -> list[int]:
    """The dimensions, outermost first."""
    ranks = permutation(stride_order, ndim)
    return sorted(range(ndim), key=lambda dim: -ranks[dim])
