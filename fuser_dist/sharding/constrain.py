"""The ops that pin a value's sharding."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from torch.distributed.tensor import Replicate, Shard

from fuser_dist.errors import FuserError, require
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Identity, Place, Retile
from fuser_dist.sharding.placements import from_placements
from fuser_dist.sharding.sharding import Sharding
from host_ir import Mesh


@dataclass(frozen=True)
class Constrain(Identity):
    """Its result has exactly this sharding. Planning removes it."""

    sharding: Sharding

    def check(self, node: Node) -> None:
        super().check(node)
        require(node.result.shape == self.sharding.shape, "the sharding has the value's shape")

    def __str__(self) -> str:
        return f"constrain{self.sharding}"


class Pin(NamedTuple):
    """The shardings that a node demands of its operand, and gives its result."""

    operand: Sharding
    result: Sharding


def constrain_placed(graph: Graph, mesh: Mesh) -> Graph:
    """With each `Place` as the sharding that it means on this mesh."""

    def constrained(node: Node) -> Node:
        if not isinstance(node.op, Place):
            return node
        return replace(node, op=Constrain(_sharding(node.result, node.op.dims, node, mesh)))

    return replace(graph, nodes=tuple(map(constrained, graph.nodes)))


def pins(graph: Graph, mesh: Mesh) -> dict[Node, Pin]:
    found = {}
    for node in graph.nodes:
        if isinstance(node.op, Constrain):
            found[node] = Pin(node.op.sharding, node.op.sharding)
        elif isinstance(node.op, Retile):
            ends = node.operands[0], node.result
            tiled, local = ends if node.op.to_local else reversed(ends)
            pair = _sharding(tiled, node.op.dims, node, mesh), Sharding.replicated(local.shape)
            found[node] = Pin(*(pair if node.op.to_local else reversed(pair)))
    return found


def _sharding(value: Value, dims: Sequence[int | None], node: Node, mesh: Mesh) -> Sharding:
    if len(dims) != len(mesh.shape):
        raise FuserError(
            f"a mesh of {len(mesh.shape)} axes needs as many placements, at {node.source}"
        )
    placements = [Replicate() if dim is None else Shard(dim) for dim in dims]
    return from_placements(value.shape, placements, mesh)
