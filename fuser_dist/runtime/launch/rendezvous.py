"""Gives all the ranks of a job one store, without a port or a variable from the user."""

from __future__ import annotations

import re
import socket
import subprocess
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

from fuser_dist import environment
from fuser_dist.runtime.launch import hosts, mpi

LOOPBACK = "127.0.0.1"


def open_store(launcher: environment.Launcher | None) -> dist.Store:
    timeout = timedelta(seconds=environment.timeout())
    if launcher is None or launcher.size == 1:
        return dist.HashStore()
    if launcher.name == "mpirun":
        return _through_mpi(launcher, timeout)
    address = environment.store_address(launcher)
    if launcher.rank or address.is_served:
        host = _slurm_address(address.host) if launcher.name == "srun" else address.host
        store = dist.TCPStore(host, address.port, timeout=timeout)
    else:
        store = _serve(address.host, address.port, timeout)
    return dist.PrefixStore(f"fuser_dist/{address.attempt}", store)


def _slurm_address(node: str) -> str:
    """The name of a node need mean nothing outside Slurm's configuration."""
    if node == LOOPBACK or hosts.address_of(node):
        return node
    with suppress(OSError):
        shown = subprocess.run(["scontrol", "show", "node", node], capture_output=True, text=True)
        if address := re.search(r"NodeAddr=(\S+)", shown.stdout):
            return address[1]
    return node


def _through_mpi(launcher: environment.Launcher, timeout: timedelta) -> dist.Store:
    world = mpi.world(launcher)
    everywhere = world.gather(hosts.this_host())
    if world.rank:
        host, port = world.bcast(None)
        return dist.TCPStore(host, port, timeout=timeout)
    host = LOOPBACK if len(set(everywhere)) == 1 else hosts.address_for(everywhere)
    server = _serve(host, 0, timeout)
    world.bcast((host, server.port))
    return server


def _serve(host: str, port: int, timeout: timedelta) -> dist.TCPStore:
    """Left to itself, TCPStore listens on every interface, whatever host it is given."""
    listener = socket.create_server((LOOPBACK if host in (LOOPBACK, "localhost") else "", port))
    port = listener.getsockname()[1]
    return dist.TCPStore(
        LOOPBACK,
        port,
        is_master=True,
        timeout=timeout,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        # In older versions only the slower server takes a socket that is given to it.
        use_libuv=torch.__version__ >= "2.11",
    )
