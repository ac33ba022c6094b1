"""A job in which one rank meets the fault that is named. Each rank first prints its process id."""

import contextlib
import os
import signal
import sys
import time

import torch
from torch.distributed.tensor import DTensor, Shard

import fuser_dist
from fuser_dist.runtime.launch import inspector

fault, culprit = sys.argv[1], int(sys.argv[2])
mesh = fuser_dist.init_mesh(device="cpu")
x = DTensor.from_local(torch.ones(2), mesh, [Shard(0)])
total = fuser_dist.compile(torch.sum)
assert total(x).item() == 2 * mesh.size()
if fault.endswith(" late"):
    # As on a GPU, where a warm call does not wait for the others.
    inspector.LAGS["cpu"], fault = 2, fault.removesuffix(" late")
    for _ in range(5):
        total(x)
os.write(1, f"ready {os.getpid()}\n".encode())
if mesh.get_rank() == culprit:
    match fault:
        case "raises":
            raise ValueError("a planted fault")
        case "exhausts":
            torch.empty(2**60, dtype=torch.uint8)
        case "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        case "leaves":
            sys.exit(0)
        case "stalls":
            time.sleep(600)
        case "strays":
            with contextlib.suppress(fuser_dist.RanksDisagree):
                fuser_dist.compile(torch.amax)(x)
if fault == "differs":
    # As on a GPU, the verdict on the last call comes after it.
    inspector.LAGS["cpu"] = 2
    scale = fuser_dist.compile(lambda x, factor: x * factor)
    for factor in (1, 1, 1 + (mesh.get_rank() == culprit)):
        scale(x, torch.full((1,), factor))
    sys.exit(0)
while fault != "none":
    total(x)
    time.sleep(0.05)
