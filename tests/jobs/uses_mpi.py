"""A job that calls MPI after `init_mesh`, and whose last rank then does what the first argument
says. With a second argument it imports MPI first. The others wait, in MPI if they are to be ended.
"""

import json
import os
import sys
import time
from collections import Counter
from contextlib import suppress
from importlib import import_module

if sys.argv[2:]:
    import_module("mpi4py.MPI")

import torch

import fuser_dist
from tests.jobs.launchers import listening

inherited = Counter(listening(os.getpid()))  # Hydra leaves its own listener open in the ranks.
mesh = fuser_dist.init_mesh((1, 2), device="cpu")
world = import_module("mpi4py.MPI").COMM_WORLD
backends = [group._get_backend(torch.device("cpu")) for group in mesh.get_all_groups()]
facts = {
    "ranks": world.allgather(mesh.get_rank()),
    "cpus": min(len(os.sched_getaffinity(int(each))) for each in os.listdir("/proc/self/task")),
    "listening": sorted(Counter(listening(os.getpid())) - inherited),
    "timeouts": [backend.options._timeout.total_seconds() for backend in backends],
    "time": time.time(),
}
os.write(1, f"{json.dumps(facts)}\n".encode())
with suppress(SystemExit):
    sys.exit(9)
world.Barrier()
if world.rank == 1:
    exec(sys.argv[1])
elif sys.argv[1] == "sys.exit(0)":
    time.sleep(2)
    os.write(1, b"finished\n")
else:
    world.Barrier()
