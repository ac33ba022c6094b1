"""Moves tensors between sources and the tiles of a (data, rows, columns) mesh."""

from __future__ import annotations

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from fuser_dist.cli.benchmarks.sources import Region, Source, grid
from fuser_dist.problem import mesh_of
from fuser_dist.sharding.placements import from_placements
from fuser_dist.sharding.sharding import span_of
from host_ir.integers import evaluate

TILES = (Shard(0), Shard(1), Shard(2))


def tile_region(shape: Sequence[int], mesh_shape: Sequence[int], rank: int) -> Region:
    """What a rank holds."""
    mesh = mesh_of(tuple(mesh_shape))
    spans = map(span_of, from_placements(tuple(shape), TILES, mesh).dimensions[: len(TILES)])
    at = mesh.bindings(rank)
    return tuple(evaluate(x.start, at) + torch.arange(evaluate(x.length, at)) for x in spans)


def distribute(source: Source, mesh: DeviceMesh) -> DTensor:
    region = tile_region(source.shape, mesh.shape, mesh.get_rank())
    whole = torch.empty(source.shape, device="meta")
    tile = source.read(region, torch.device(mesh.device_type))
    return DTensor.from_local(tile, mesh, TILES, shape=whole.shape, stride=whole.stride())


def collect(tensor: DTensor, region: Region, destination: torch.Tensor | None) -> None:
    """Copies a region into rank 0's `destination`, one rank's part at a time."""
    mesh, tile = tensor.device_mesh, tensor.to_local()
    here = mesh.get_rank()
    for rank in range(mesh.size()) if here == 0 else [here]:
        held = tile_region(tensor.shape, mesh.shape, rank)
        within_tile = _positions(held, region)
        shape = (*map(len, within_tile), *tile.shape[len(region) :])
        if 0 in shape:
            continue
        part = tile[grid(within_tile)].contiguous() if rank == here else tile.new_empty(shape)
        if here != 0:
            dist.send(part, 0)
        elif rank != 0:
            dist.recv(part, rank)
        if destination is not None:
            destination[grid(_positions(region, held))] = part.to(destination.device)


def _positions(region: Region, other: Region) -> Region:
    """Where in `region` its overlap with `other` lies."""
    return tuple(torch.isin(a, b).nonzero().flatten() for a, b in zip(region, other, strict=True))
