"""Where the ranks of a mesh run, and the one machine for which all of them must plan."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import astuple, dataclass

import networkx
import torch

from fuser_dist.codegen import current_target
from fuser_dist.runtime.launch import nvlink
from fuser_dist.runtime.launch.hosts import hosts_of
from fuser_dist.schedulers.scheduler import Target
from host_ir import Network

_HOPPER, _AMPERE = (9, 0), (8, 0)


@dataclass(frozen=True)
class Seat:
    host: int
    """The position of the first rank on it."""
    device: str
    """A GPU's UUID, or "cpu"."""
    index: int | None
    """Among the GPUs that the rank sees."""
    memory: int
    target: Target
    peers: tuple[str, ...] = ()
    """The GPUs that NVLink joins to this one."""


def name_of(device: torch.device) -> str:
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else "cpu"


def memory_of(device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def seats_of(network: Network, ranks: Sequence[int], device: torch.device) -> tuple[Seat, ...]:
    """Each rank describes only its own, so all come to the same list."""
    hosts, position = hosts_of(network, ranks), ranks.index(network.rank)
    prefix = f"seat/{hash(tuple(ranks))}/{device.type}"
    names = network.share(f"{prefix}/device", name_of(device), ranks)
    near = {name for name, host in zip(names, hosts, strict=True) if host == hosts[position]}
    others = sorted(near - {names[position]})
    own = Seat(
        hosts.index(hosts[position]),
        names[position],
        device.index,
        memory_of(device),
        current_target(device),
        tuple(nvlink.peers(names[position], others) if others else ()),
    )
    return tuple(map(_parse, network.share(prefix, json.dumps(astuple(own)), ranks)))


def least_memory(seats: Sequence[Seat]) -> int:
    """Ranks that share a device share its memory."""
    devices = [(seat.host, seat.device) for seat in seats]
    return min(seat.memory // devices.count((seat.host, seat.device)) for seat in set(seats))


def common_target(seats: Sequence[Seat]) -> Target:
    """What every one of the GPUs can run. Each rank still compiles the kernels for its own."""
    targets = [seat.target for seat in seats]
    capabilities = {target.capability for target in targets}
    oldest = min(capabilities)
    return Target(
        # Later GPUs lack Hopper's own instructions.
        _AMPERE if oldest == _HOPPER and len(capabilities) > 1 else oldest,
        min(target.multiprocessors for target in targets),
        min(target.shared_memory for target in targets),
    )


def islands(seats: Sequence[Seat]) -> tuple[int, ...]:
    """For each rank, the first whose device is its own or is joined to it by a path of NVLinks."""
    devices = [(seat.host, seat.device) for seat in seats]
    joined = networkx.utils.UnionFind(devices)
    for seat in seats:
        joined.union(*((seat.host, name) for name in (seat.device, *seat.peers)))
    firsts: dict[object, int] = {}
    return tuple(firsts.setdefault(joined[device], rank) for rank, device in enumerate(devices))


def _parse(text: str) -> Seat:
    host, device, index, memory, (capability, *sizes), peers = json.loads(text)
    return Seat(host, device, index, memory, Target(tuple(capability), *sizes), tuple(peers))
