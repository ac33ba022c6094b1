"""Starts the ranks that a mesh needs, or joins those that a launcher started."""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from fuser_dist import environment
from fuser_dist.cli.options import MeshShape
from fuser_dist.errors import FuserError
from fuser_dist.explain.units import format_mesh
from fuser_dist.problem import squarest
from fuser_dist.runtime.launch import init_mesh, mpirun_command

T = TypeVar("T")


def is_first() -> bool:
    """Whether this is the rank that prints and writes files."""
    launcher = environment.launcher()
    return launcher is None or launcher.rank == 0


def start(options: argparse.Namespace, prepare: Callable[[MeshShape], T]) -> tuple[DeviceMesh, T]:
    """The mesh, and the result of `prepare`, which checks the request.

    A lone process that needs more ranks checks first, and is then replaced by mpirun, so that
    signals and the exit status need no forwarding.
    """
    shape = mesh_shape(options.mesh)
    if environment.launcher() is None and math.prod(shape) > 1:
        with shared_errors():
            prepare(shape)
            mpirun = mpirun_command(math.prod(shape))
        sys.stdout.flush()
        os.execv(mpirun[0], [*mpirun, sys.executable, "-m", "fuser_dist.cli", *options.arguments])
    mesh = init_mesh(shape, options.device)
    with shared_errors():
        prepared = prepare(shape)
    return mesh, prepared


@contextmanager
def shared_errors() -> Iterator[None]:
    """Raises on every rank the first error that any met, such as a file missing on one host."""
    message = None
    try:
        yield
    except FuserError as error:
        message = str(error)
    for rank, text in enumerate(from_all(message)):
        if text is not None:
            raise FuserError(f"on rank {rank}: {text}" if rank else text)


def from_all(value: T) -> list[T]:
    """Each rank's `value`."""
    if environment.launcher() is None:
        return [value]
    values = [value] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def mesh_shape(asked: MeshShape | None) -> MeshShape:
    """What was asked for, or else the squarest grid of the ranks that there are."""
    launcher = environment.launcher()
    if launcher is None:
        return asked or (1, 1, 1)
    size = launcher.size
    if asked is None:
        return squarest(size)
    if math.prod(asked) != size:
        raise FuserError(
            f"the mesh {format_mesh(asked)} needs {math.prod(asked)} ranks, "
            f"but {launcher.name} started {size}"
        )
    return asked
