"""From any sharding to any other, in steps that are each one collective or one local operation."""

from __future__ import annotations

import enum
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from fuser_dist.errors import InvalidGraph, require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, TensorType
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import opaque
from fuser_dist.sharding.boxes import Side, box_sides
from fuser_dist.sharding.sharding import (
    Axis,
    Piece,
    Sharding,
    Tiling,
    axes_of,
    in_mesh_order,
    subdivide,
)


class Kind(enum.Enum):
    SLICE = "slice"
    """Each rank keeps a part of its tile."""
    STORE = "store"
    """Each iteration of a loop fills a part of the tile."""
    ACCUMULATE = "accumulate"
    """The iterations' partial results are combined, in fp32 if they are of a half type."""
    ALL_GATHER = "AllGather"
    ALL_TO_ALL = "AllToAll"
    BROADCAST = "Broadcast"
    SEND_RECEIVE = "SendReceive"
    ALL_REDUCE = "AllReduce"
    REDUCE_SCATTER = "ReduceScatter"
    REDUCE = "Reduce"


@dataclass(frozen=True)
class Reshard(Op):
    """One step of a route. A message is the box where a source tile meets a target tile."""

    source: Sharding
    target: Sharding

    @cached_property
    def sides(self) -> tuple[Side, ...]:
        pairs = enumerate(zip(self.source.dimensions, self.target.dimensions, strict=True))
        return tuple(side for dim, pair in pairs for side in box_sides(dim, *pair) or ())

    @cached_property
    def moved(self) -> tuple[Axis, ...]:
        """The axes along which the source's tiles do not stay where they are."""
        return in_mesh_order(axis for side in self.sides for axis in side.moved)

    @cached_property
    def group(self) -> tuple[Axis, ...]:
        """The mesh axes along which ranks talk."""
        reduced = [axis for axis in self.source.partial if axis not in self.target.partial]
        return in_mesh_order(axis for axis in (*self.moved, *reduced) if not axis.is_loop)

    @cached_property
    def kind(self) -> Kind:
        source, target, group = self.source, self.target, self.group
        if not group:
            if source.partial != target.partial:
                return Kind.ACCUMULATE
            return Kind.STORE if self.moved else Kind.SLICE
        if group[0] in source.partial:
            if group[0] not in target.axes:
                return Kind.ALL_REDUCE
            if source.loop and source.loop.swizzle in group:
                return Kind.SEND_RECEIVE
            return Kind.REDUCE if _is_panel(target, source, group) else Kind.REDUCE_SCATTER
        swizzle = target.loop.swizzle if target.loop else None
        if _is_panel(source, target, group):
            return Kind.SEND_RECEIVE if swizzle in group else Kind.BROADCAST
        if swizzle in group or any(axis in target.axes for axis in group):
            return Kind.ALL_TO_ALL
        return Kind.ALL_GATHER

    def check(self, node: Node) -> None:
        tiles = (node.operands[0].shape, node.result.shape)
        require(tiles == (self.source.largest_tile, self.target.largest_tile), "the tiles fit")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        raise InvalidGraph(f"{self} has no value on one rank alone")

    def __str__(self) -> str:
        over = f" over {', '.join(map(str, self.group))}" if self.group else ""
        return self.kind.value + over


@lru_cache(maxsize=4096)
def route(source: Sharding, target: Sharding) -> tuple[Reshard, ...]:
    """The steps from `source` to `target`, which has no partial results."""
    stops = [source]
    while stops[-1] != target:
        stops.append(_next_stop(stops[-1], target))
    return tuple(itertools.starmap(Reshard, itertools.pairwise(stops)))


def _next_stop(source: Sharding, target: Sharding) -> Sharding:
    loop = source.loop
    if loop in source.partial:
        return source.with_partial(set(source.partial) - {loop})
    if loop and target.loop and not _stays_in_loop(source, target):
        return _next_stop(source, target.outside_loops())
    if loop and source.partial:
        return _leave_loop(source, target, loop)
    if source.partial:
        return _reduced(source, target)
    for dim, pair in enumerate(zip(source.dimensions, target.dimensions, strict=True)):
        if box_sides(dim, *pair) is None:
            # The tiles meet in no box, so the dimension is gathered first. Along a swizzle ranks
            # are at different chunks, and can gather only after the loop.
            axes = axes_of(pair[0])
            return source.without([loop] if loop and loop.swizzle in axes else axes)
    return target


def _stays_in_loop(source: Sharding, target: Sharding) -> bool:
    """Whether each iteration's chunks of `source` hold all of its chunks of `target`."""
    loop, step = source.loop, Reshard(source, target)
    if loop is None or loop != target.loop or not _meet_in_boxes(source, target):
        return False
    # Along the swizzle, ranks are at different chunks.
    return loop not in step.moved and loop.swizzle not in step.group


def _meet_in_boxes(source: Sharding, target: Sharding) -> bool:
    pairs = enumerate(zip(source.dimensions, target.dimensions, strict=True))
    return all(box_sides(dim, *pair) is not None for dim, pair in pairs)


def _reduced(source: Sharding, target: Sharding) -> Sharding:
    """Scatters over the partial axes that the target splits by, and then reduces over the rest."""
    scattered = source
    for dim, tiling in enumerate(target.dimensions):
        axes = [axis for axis in axes_of(tiling) if axis in source.partial]
        finer = source.dimensions[dim]
        if Sharding((tiling,)).without(axes).dimensions[0] == finer and _refines(finer, tiling):
            finer = tiling
        else:
            for axis in axes:
                finer = subdivide(finer, axis)
        if _refines(source.dimensions[dim], finer):
            scattered = scattered.with_tiling(dim, finer)
    if scattered == source:
        return source.with_partial(())
    return scattered.with_partial(set(source.partial) - set(scattered.axes))


def _leave_loop(source: Sharding, target: Sharding, loop: Axis) -> Sharding:
    """The next stop for a chunk of partial results, which is reduced in the loop if it can be."""
    outside = source.without([loop])
    reduced = _reduced(outside, target)
    step = Reshard(source, reduced)
    if not _meet_in_boxes(source, reduced) or set(step.moved) - {loop}:
        return outside
    if loop.swizzle in source.partial:
        # Ranks hold different chunks: each sends its own to the owner, who adds them as they come.
        shifted = _is_panel(reduced, source, step.group) and step.group == (loop.swizzle,)
        return (
            reduced.with_partial({*reduced.partial, loop}, source.operator) if shifted else outside
        )
    return source.with_partial(()) if reduced.axes == outside.axes else reduced


def _is_panel(tiled: Sharding, looped: Sharding, group: tuple[Axis, ...]) -> bool:
    """Whether each iteration's chunk of `looped` is one member's tile of `tiled`."""
    loop = looped.loop
    if loop is None or len(group) != 1 or loop.size != group[0].size:
        return False
    return looped.dimensions == tuple(
        tuple(Piece(p.extent, tuple(loop if a in group else a for a in p.axes)) for p in tiling)
        for tiling in tiled.dimensions
    )


def _refines(coarse: Tiling, fine: Tiling) -> bool:
    sides = box_sides(0, coarse, fine)
    return sides is not None and not any(side.cuts_target for side in sides)
