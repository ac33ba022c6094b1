"""The op that pins a value's sharding."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch.distributed.tensor import Replicate, Shard

from fuser_dist.errors import FuserError, require
from fuser_dist.ir.graph import Graph, Node
from fuser_dist.ir.ops import Identity, Place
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


def constrain_placed(graph: Graph, mesh: Mesh) -> Graph:
    """With each `Place` as the sharding that it means on this mesh."""

    def constrained(node: Node) -> Node:
        if not isinstance(node.op, Place):
            return node
        if len(node.op.dims) != len(mesh.shape):
            raise FuserError(
                f"a mesh of {len(mesh.shape)} axes needs as many placements, at {node.source}"
            )
        placements = [Replicate() if dim is None else Shard(dim) for dim in node.op.dims]
        return replace(node, op=Constrain(from_placements(node.result.shape, placements, mesh)))

    return replace(graph, nodes=tuple(map(constrained, graph.nodes)))
