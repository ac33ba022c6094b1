"""Shardings as DTensor's placements, and back."""

from __future__ import annotations

from collections.abc import Sequence

from torch.distributed.tensor import Placement, Replicate, Shard

from fuser_dist.ir.graph import Shape
from fuser_dist.sharding.sharding import Axis, Piece, Sharding, axes_of, mesh_axes
from host_ir.program import Mesh


def from_placements(shape: Shape, placements: Sequence[Placement], mesh: Mesh) -> Sharding:
    """`placements` holds only `Shard` and `Replicate`."""
    axes: list[list[Axis]] = [[] for _ in shape]
    for axis, placement in zip(mesh_axes(mesh), placements, strict=True):
        if isinstance(placement, Shard):
            axes[placement.dim].append(axis)
    return Sharding(tuple((Piece(n, tuple(over)),) for n, over in zip(shape, axes, strict=True)))


def to_placements(sharding: Sharding, mesh: Mesh) -> tuple[Placement, ...]:
    """The placements that split the same dimensions by the same axes.

    They describe `sharding` exactly if its dimensions are single pieces, nested in mesh order.
    """
    dims = {axis: dim for dim, tiling in enumerate(sharding.dimensions) for axis in axes_of(tiling)}
    return tuple(Shard(dims[axis]) if axis in dims else Replicate() for axis in mesh_axes(mesh))


def expressible(sharding: Sharding, mesh: Mesh) -> Sharding:
    """The nearest sharding that a DTensor can have."""
    return from_placements(sharding.shape, to_placements(sharding, mesh), mesh)
