"""Gives all the ranks of a job one store, without a port or a variable from the user."""

from __future__ import annotations

import socket
from datetime import timedelta
from importlib import import_module

import torch
import torch.distributed as dist

from fuser_dist import environment
from fuser_dist.errors import FuserError

LOOPBACK = "127.0.0.1"


def open_store(launcher: environment.Launcher | None) -> dist.Store:
    timeout = timedelta(seconds=environment.timeout())
    if launcher is None or launcher.size == 1:
        return dist.HashStore()
    if launcher.name == "mpirun":
        return _through_mpi(timeout)
    address = environment.store_address(launcher)
    if launcher.rank or address.is_served:
        store = dist.TCPStore(address.host, address.port, timeout=timeout)
    else:
        store = _serve(address.host, address.port, timeout)
    return dist.PrefixStore(f"fuser_dist/{address.attempt}", store)


def _through_mpi(timeout: timedelta) -> dist.Store:
    try:
        import_module("mpi4py").rc(initialize=False, finalize=False)
        mpi = import_module("mpi4py.MPI")
    except (ImportError, RuntimeError) as error:
        raise FuserError(f"mpirun started this rank, but mpi4py cannot load MPI: {error}") from None
    if mpi.Is_finalized():
        raise FuserError("MPI was finalized before init_mesh could hand round an address")
    if ours := not mpi.Is_initialized():
        mpi.Init()
    world = mpi.COMM_WORLD
    hosts = world.allgather(socket.gethostname())
    host = LOOPBACK if len(set(hosts)) == 1 else hosts[0]
    server = _serve(host, 0, timeout) if world.rank == 0 else None
    port = world.bcast(server and server.port)
    if ours:
        # While MPI is initialised, a rank that raises waits for the others in MPI_Finalize.
        mpi.Finalize()
    return server or dist.TCPStore(host, port, timeout=timeout)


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
