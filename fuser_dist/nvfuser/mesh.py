"""The ranks of the job, and meshes of them."""

from __future__ import annotations

import socket
from collections.abc import Iterable
from functools import cache

import torch
import torch.distributed as dist

from fuser_dist.errors import FuserError
from fuser_dist.problem import mesh_of
from fuser_dist.runtime.launch import init_mesh
from fuser_dist.runtime.launch.job import network
from fuser_dist.sharding.sharding import Piece, Sharding, mesh_axes
from fuser_dist.sharding.whole import tile_of


class Communicator:
    def __init__(self) -> None:
        init_mesh()
        self._hosts = network().share("hosts", socket.gethostname(), range(self.size()))

    @staticmethod
    @cache
    def instance() -> Communicator:
        return Communicator()

    def size(self) -> int:
        return dist.get_world_size()

    def rank(self) -> int:
        return dist.get_rank()

    def local_size(self) -> int:
        return self._hosts.count(self._hosts[self.rank()])

    def local_rank(self) -> int:
        return self._hosts[: self.rank()].count(self._hosts[self.rank()])

    def barrier(self) -> None:
        dist.barrier()


class DeviceMesh:
    def __init__(self, devices: torch.Tensor | Iterable[int]) -> None:
        grid = devices if isinstance(devices, torch.Tensor) else torch.tensor(list(devices))
        self.ranks: tuple[int, ...] = tuple(grid.flatten().tolist())
        self.grid = mesh_of(tuple(grid.shape))
        if len(set(self.ranks)) < len(self.ranks):
            raise ValueError(f"a mesh names each rank once, not {list(self.ranks)}")

    @property
    def size(self) -> int:
        return self.grid.size

    @property
    def shape(self) -> list[int]:
        return list(self.grid.shape)

    @property
    def position(self) -> int:
        """This rank's."""
        job = Communicator.instance()
        if job.rank() not in self.ranks or not set(self.ranks) <= set(range(job.size())):
            raise FuserError(f"rank {job.rank()} of {job.size()} cannot run on {self}")
        return self.ranks.index(job.rank())

    def shard_tensor(
        self, tensor: torch.Tensor, axis: int, device_id: int | None = None
    ) -> torch.Tensor:
        """This rank's part over `mesh_x`, or that of the rank `device_id`."""
        position = self.position if device_id is None else self.ranks.index(device_id)
        tiling = (Piece(tensor.shape[axis], mesh_axes(self.grid)[-1:]),)
        sharding = Sharding.replicated(tuple(tensor.shape)).with_tiling(axis % tensor.ndim, tiling)
        return tile_of(tensor, sharding, self.grid, position)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceMesh) and (self.ranks, self.grid) == (
            other.ranks,
            other.grid,
        )

    def __hash__(self) -> int:
        return hash(self.ranks)

    def __repr__(self) -> str:
        return f"DeviceMesh({torch.tensor(self.ranks).view(self.grid.shape).tolist()})"
