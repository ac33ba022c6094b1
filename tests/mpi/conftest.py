import math
import os

import pytest
import torch
from mpi4py import MPI
from torch.distributed.device_mesh import DeviceMesh

import fuser_dist


def pytest_runtest_logreport(report):
    """A rank that failed ends the job, which would else wait for it in silence."""
    if report.failed and MPI.COMM_WORLD.size > 1:
        print(f"\nrank {MPI.COMM_WORLD.rank}: {report.nodeid}\n{report.longreprtext}", flush=True)
        os._exit(1)


@pytest.fixture(scope="session")
def meshes():
    """Gives a mesh of any shape, on the first ranks of the job. The others sit the test out."""

    whole, made = fuser_dist.init_mesh(), {}

    def mesh_of(shape):
        size = math.prod(shape)
        if size > MPI.COMM_WORLD.size:
            pytest.skip(f"needs {size} ranks")
        if shape not in made:
            made[shape] = (
                fuser_dist.init_mesh(shape)
                if size == whole.size()
                else DeviceMesh(whole.device_type, torch.arange(size).view(shape))
            )
        if made[shape].get_coordinate() is None:
            pytest.skip("this rank is not in the mesh")
        return made[shape]

    return mesh_of


@pytest.fixture(autouse=True)
def together(meshes):
    """A rank that sat many tests out would else wait past the timeout for the rest."""
    torch.distributed.all_reduce(torch.zeros(1))
