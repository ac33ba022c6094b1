"""A rank's tile of a tensor that is at hand whole."""

from __future__ import annotations

import torch

from fuser_dist.sharding.sharding import Sharding
from host_ir.integers import evaluate
from host_ir.program import Mesh


def tile_of(tensor: torch.Tensor, sharding: Sharding, mesh: Mesh, rank: int) -> torch.Tensor:
    bindings = mesh.bindings(rank)
    pieces = [piece for tiling in sharding.dimensions for piece in tiling]
    tile = tensor.reshape([piece.extent for piece in pieces])
    for dim, piece in enumerate(pieces):
        tile = tile.narrow(
            dim, *(evaluate(n, bindings) for n in (piece.span.start, piece.span.length))
        )
    return tile.reshape([evaluate(n, bindings) for n in sharding.tile]).contiguous()
