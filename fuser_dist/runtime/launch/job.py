"""This process among the others: its device, its connections, and torch's default group."""

from __future__ import annotations

import atexit
import math
import os
import sys
from collections.abc import Sequence
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fuser_dist import environment
from fuser_dist.errors import FuserError
from fuser_dist.explain.units import format_mesh
from fuser_dist.problem import mesh_of
from fuser_dist.runtime.launch import cores, faults
from fuser_dist.runtime.launch.hosts import hosts_of
from fuser_dist.runtime.launch.rendezvous import open_store
from fuser_dist.runtime.launch.seats import name_of
from host_ir import Network


def init_mesh(
    shape: Sequence[int] | int | None = None, device: str | torch.device | None = None
) -> DeviceMesh:
    """A mesh of one to three named axes over all the ranks; by default, of one.

    Joins the default process group, or starts it: under mpirun, torchrun or srun, or in a lone
    process. `device` is "cuda" where there is a GPU, and else "cpu". The ranks of a host take its
    GPUs in turn, unless `device` names this rank's, as "cuda:3" does.
    """
    asked = _available(torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu")))
    launcher = environment.launcher()
    size = dist.get_world_size() if dist.is_initialized() else launcher.size if launcher else 1
    extents = (size,) if shape is None else (shape,) if isinstance(shape, int) else tuple(shape)
    mesh = mesh_of(extents)
    if mesh.size != size:
        raise FuserError(
            f"the mesh {format_mesh(extents)} needs {math.prod(extents)} ranks, but there "
            f"{'is 1' if size == 1 else f'are {size}'}: start them with mpirun -np {mesh.size}"
        )
    if asked.type == "cuda" and asked.index is not None:
        torch.cuda.set_device(asked.index)
    if not dist.is_initialized():
        _start(launcher, asked)
    timeout = timedelta(seconds=network().timeout)
    device_mesh = init_device_mesh(asked.type, extents, mesh_dim_names=mesh.names)
    for group in device_mesh.get_all_groups():
        # A new group has torch's default, not the timeout of the default group.
        if group is not dist.group.WORLD:
            dist.distributed_c10d._set_pg_timeout(timeout, group)
    return device_mesh


@cache
def network() -> Network:
    """The connections that compiled programs use. The default process group has been started."""
    connections, store = _connect("fuser_dist")
    if dist.get_world_size() > 1:
        faults.watch(connections, store)
    return connections


@cache
def side_network(purpose: str) -> Network:
    """For another thread."""
    return _connect(f"fuser_dist_{purpose}")[0]


def _connect(name: str) -> tuple[Network, dist.Store]:
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    connections = Network(store, dist.get_rank(), environment.timeout())
    atexit.register(connections.close)
    return connections, store


def _available(device: torch.device) -> torch.device:
    if device.type == "cpu":
        return device
    if device.type != "cuda" or not torch.cuda.is_available():
        raise FuserError(
            f"device {device.type} is not available: choose cpu, or cuda where there is a GPU"
        )
    if (device.index or 0) >= (gpus := torch.cuda.device_count()):
        raise FuserError(f"device {device} is not available: the last here is cuda:{gpus - 1}")
    return device


def _start(launcher: environment.Launcher | None, device: torch.device) -> None:
    rank, size = (launcher.rank, launcher.size) if launcher else (0, 1)
    if environment.is_under_open_mpi():
        cores.unbind()
    store, timeout = open_store(launcher), environment.timeout()
    early = Network(dist.PrefixStore("fuser_dist_start", store), rank, timeout)
    hosts = hosts_of(early, range(size))
    neighbours = hosts.count(hosts[rank])
    if neighbours == size:
        environment.set_defaults({"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
    torch.set_num_threads(min(torch.get_num_threads(), max((os.cpu_count() or 1) // neighbours, 1)))
    if device.type == "cuda":
        if device.index is None:
            torch.cuda.set_device(hosts[:rank].count(hosts[rank]) % torch.cuda.device_count())
        gpus = early.share("gpu", name_of(device), range(size))
        if len(set(gpus)) < size:
            _share_gpus(rank, size, len(set(gpus)))
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    dist.init_process_group(
        backend, store=store, rank=rank, world_size=size, timeout=timedelta(seconds=timeout)
    )
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())


def _share_gpus(rank: int, size: int, gpus: int) -> None:
    """NCCL refuses two ranks on one GPU, unless it takes them to be on different hosts."""
    environment.set_defaults(
        {
            "NCCL_HOSTID": f"fuser-dist-{rank}",
            "NCCL_IB_DISABLE": "1",
            "TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1",
        }
    )
    if rank == 0:
        print(
            f"fuser_dist: {size} ranks share {gpus} GPU{'s' * (gpus > 1)}. That is for testing: "
            "results are right, and times mean nothing.",
            file=sys.stderr,
        )
