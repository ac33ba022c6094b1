"""The ranks of one mesh, as a compiled function sees them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from torch.distributed.device_mesh import DeviceMesh

from fuser_dist.codegen import current_target
from fuser_dist.errors import FuserError
from fuser_dist.problem import mesh_of
from fuser_dist.runtime.launch.agreement import agreement_among
from fuser_dist.runtime.launch.inspector import LAGS, Inspector
from fuser_dist.runtime.launch.job import network
from fuser_dist.runtime.launch.seats import (
    Seat,
    common_target,
    islands,
    least_memory,
    memory_of,
    seats_of,
)
from fuser_dist.schedulers.scheduler import Target
from fuser_dist.sharding.cost import Topology
from host_ir import Communicator, LoneCommunicator, NetworkCommunicator, SymmetricCommunicator

_CPU = torch.device("cpu")


@dataclass(frozen=True, eq=False)
class Team:
    communicator: Communicator
    device: torch.device
    memory: int
    """That of the rank with least, so that all plan alike."""
    ranks: tuple[int, ...] = (0,)
    seats: tuple[Seat, ...] = ()
    """Empty for a rank that runs alone."""

    @cached_property
    def target(self) -> Target:
        return common_target(self.seats) if self.seats else current_target(self.device)

    @cached_property
    def topology(self) -> Topology:
        return Topology(self.communicator.mesh, self.communicator.hosts, islands(self.seats))

    @cached_property
    def shares_gpus(self) -> bool:
        return len({(seat.host, seat.device) for seat in self.seats}) < len(self.seats)

    @cached_property
    def inspector(self) -> Inspector:
        return Inspector(self.communicator.mesh, self.ranks, self.communicator.rank, self.device)

    def agree(self, program: int, describe: Callable[[], str], details: int = 0) -> None:
        """See `Agreement.reach`."""
        if len(self.ranks) > 1:
            agreement_among(self.ranks).reach(program, details, describe, LAGS[self.device.type])


@cache
def lone_team(device: torch.device, axes: int = 1) -> Team:
    return Team(LoneCommunicator(mesh_of((1,) * axes)), device, memory_of(device))


def team_of(mesh: DeviceMesh, symmetric: bool = False) -> Team:
    if mesh not in _RANKS:
        if mesh.get_coordinate() is None:
            raise FuserError(f"this rank is not part of {mesh}")
        _RANKS[mesh] = tuple(mesh.mesh.flatten().tolist())
    device = (
        torch.device("cuda", torch.cuda.current_device()) if mesh.device_type == "cuda" else _CPU
    )
    return team_among(_RANKS[mesh], tuple(mesh.shape), device, symmetric)


_RANKS: dict[DeviceMesh, tuple[int, ...]] = {}


@cache
def team_among(
    ranks: tuple[int, ...], shape: tuple[int, ...], device: torch.device, symmetric: bool
) -> Team:
    if len(ranks) == 1:
        return lone_team(device, len(shape))
    seats = seats_of(network(), ranks, device)
    if symmetric and (refusal := symmetric_refusal(seats)):
        raise FuserError(f"the symmetric transport needs {refusal}")
    kind = SymmetricCommunicator if symmetric else NetworkCommunicator
    communicator = kind(
        mesh_of(shape),
        network(),
        ranks,
        "symmetric" if symmetric else "nccl" if device.type == "cuda" else "gloo",
        [seat.host for seat in seats],
    )
    return Team(communicator, device, least_memory(seats), ranks, seats)


def symmetric_refusal(seats: Sequence[Seat]) -> str | None:
    """What these ranks lack, to map one another's memory."""
    if any(seat.device == "cpu" or seat.host != seats[0].host for seat in seats):
        return "GPUs on one host"
    if len({seat.index for seat in seats}) < len({seat.device for seat in seats}):
        return "each rank to see all the GPUs: give srun --gpus-per-node, not --gpus-per-task"
    return None
