"""A tensor's axes as its user has split, ordered and parallelized them, and the sharding meant."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuser_dist.errors import Unsupported
from fuser_dist.ir.graph import Shape
from fuser_dist.nvfuser.enums import ParallelType
from fuser_dist.sharding.sharding import Axis, Piece, Sharding, Tiling, join, mesh_axes, subdivide
from host_ir.integers import Variable
from host_ir.program import Mesh


@dataclass(eq=False)
class IterDomain:
    """A dimension, or one of the two parts of a split."""

    dim: int | None
    """None for an axis that the op reduced."""
    type: ParallelType = ParallelType.serial
    swizzle: ParallelType | None = None
    parts: tuple[IterDomain, IterDomain] | None = None
    factor: int = 1
    is_factor_inner: bool = True

    def parallelize(self, parallel_type: ParallelType) -> None:
        self.type = ParallelType(parallel_type)

    def split(self, factor: int, is_inner: bool) -> tuple[IterDomain, IterDomain]:
        if self.type is not ParallelType.serial:
            raise Unsupported("an axis is split before it is parallelized, not after")
        if not isinstance(factor, int) or factor < 1:
            raise ValueError(f"a split's factor is a positive integer, not {factor!r}")
        self.parts, self.factor = (IterDomain(self.dim), IterDomain(self.dim)), factor
        self.is_factor_inner = is_inner
        return self.parts

    def leaves(self) -> Iterator[IterDomain]:
        for part in self.parts or ():
            yield from part.leaves()
        if not self.parts:
            yield self

    def ranks(self, mesh: Mesh) -> int:
        """Among how many ranks it is divided."""
        if self.parts:
            return self.parts[0].ranks(mesh) * self.parts[1].ranks(mesh)
        return _mesh_axis(self.type, mesh).size if self.type.value < 0 else 1

    def tiling(self, extent: int, mesh: Mesh) -> Tiling:
        if all(leaf.type is ParallelType.serial for leaf in self.leaves()):
            return (Piece(extent),)
        if not self.parts:
            return (Piece(extent, (self._axis(extent, mesh),)),)
        outer, inner = self.parts
        if extent % self.factor == 0:
            extents = (extent // self.factor, self.factor)[:: 1 if self.is_factor_inner else -1]
            return join(outer.tiling(extents[0], mesh) + inner.tiling(extents[1], mesh))
        if (
            self.is_factor_inner
            or outer.parts
            or outer.type is ParallelType.serial
            or any(leaf.type is not ParallelType.serial for leaf in inner.leaves())
        ):
            raise Unsupported(f"an extent of {extent} cannot be split by {self.factor} this way")
        return subdivide((Piece(extent),), outer._axis(self.factor, mesh))

    def _axis(self, extent: int, mesh: Mesh) -> Axis:
        if self.type is ParallelType.stream:
            swizzle = self.swizzle and _mesh_axis(self.swizzle, mesh)
            axis = Axis(Variable(f"stream{extent}{swizzle or ''}", extent), swizzle=swizzle)
            across = swizzle or axis
        else:
            axis = across = _mesh_axis(self.type, mesh)
        if self.swizzle and not axis.is_loop:
            raise Unsupported("only an axis that is parallelized on the stream can be swizzled")
        if across.size != extent:
            raise Unsupported(
                f"an axis of extent {extent} is parallelized over {across.size} ranks: "
                f"outer_split it by {across.size} first"
            )
        return axis


def sharding_of(dimensions: Sequence[IterDomain], shape: Shape, mesh: Mesh) -> Sharding:
    sharding = Sharding(tuple(map(IterDomain.tiling, dimensions, shape, [mesh] * len(shape))))
    if len(set(sharding.axes)) < len(sharding.axes) or sum(a.is_loop for a in sharding.axes) > 1:
        raise Unsupported(f"one parallel type is on two axes of a tensor, in {sharding}")
    return sharding


def _mesh_axis(type: ParallelType, mesh: Mesh) -> Axis:
    if not -len(mesh.shape) <= type.value < 0:
        raise Unsupported(f"a mesh of shape {list(mesh.shape)} has no {type.name}")
    return mesh_axes(mesh)[type.value]
