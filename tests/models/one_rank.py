"""Measures a whole prediction's memory as the first rank of a mesh, with its collectives faked.

python -m tests.models.one_rank boltz 13000 2x4
"""

import math
import resource
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils import _pytree as pytree

from fuser_dist import environment
from fuser_dist.alphafold.folding.calls import filled
from fuser_dist.alphafold.folding.ranks import show_progress
from fuser_dist.alphafold.models import install
from fuser_dist.alphafold.models.inputs import placements_for
from fuser_dist.explain.units import format_bytes, format_fields
from fuser_dist.problem import H100_MEMORY, mesh_of
from fuser_dist.runtime.launch import Team, team
from fuser_dist.runtime.tracing import Options
from host_ir import FakeCommunicator
from tests.models.stretched import call_of
from tests.ranks import DEVICE, ON_GPU


def first_tile(slot, whole, mesh):
    if slot.dims is None:
        return whole.detach().to(slot.device(DEVICE), copy=whole.is_inference())
    placements, shape = placements_for(slot.dims, mesh.ndim), list(slot.shape)
    for placement, ranks in zip(placements, mesh.shape, strict=True):
        if placement.is_shard():
            shape[placement.dim] = math.ceil(shape[placement.dim] / ranks)
    tile = torch.zeros(shape, dtype=slot.dtype, device=DEVICE)
    stride = torch.empty(slot.shape, device="meta").stride()
    return DTensor.from_local(tile, mesh, placements, shape=whole.shape, stride=stride)


def faked_mesh(shape):
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=math.prod(shape))
    device = torch.empty(0, device=DEVICE).device
    alone = Team(FakeCommunicator(mesh_of(shape)), device, H100_MEMORY)
    team.team_among = lambda *_: alone
    return init_device_mesh(DEVICE.type, shape, mesh_dim_names=mesh_of(shape).names)


def predict(command, call, weights, features, mesh):
    slots, wholes = call.weights + call.features, weights + features
    model, arguments, keywords = call.opened(
        filled(slots, lambda number: first_tile(slots[number], wholes[number], mesh))
    )
    report = install(model, Options(in_parts=True, mesh=mesh), gather=False)
    show_progress(model, report.blocks + report.parts, call.tokens)
    with call.modes.entered(DEVICE):
        return getattr(model, command.method)(*arguments, **keywords)


def measure(command, call, weights, features, mesh):
    if ON_GPU:
        memory = torch.cuda.get_device_properties().total_memory
        torch.cuda.set_per_process_memory_fraction(min(H100_MEMORY / memory, 1))
    start = time.monotonic()
    results = predict(command, call, weights, features, mesh)
    tiled = pytree.tree_leaves_with_path(results)
    lines = {
        "tiled results": ", ".join(pytree.keystr(at) for at, x in tiled if isinstance(x, DTensor)),
        "host's peak": format_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10),
        "whole features, not made": format_bytes(sum(x.nbytes for x in features)),
    }
    if ON_GPU:
        torch.cuda.synchronize()
        lines["GPU's peak, allocated"] = format_bytes(torch.cuda.max_memory_allocated())
        lines["GPU's peak, reserved"] = format_bytes(torch.cuda.max_memory_reserved())
    print(f"{command.package}, {call.tokens:,} tokens, {time.monotonic() - start:.0f} s")
    print(format_fields(lines, "  "))


if __name__ == "__main__":
    environment.prefer_expandable_segments()
    name, tokens, grid = sys.argv[1:]
    measure(*call_of(name, int(tokens)), faked_mesh((1, *map(int, grid.split("x")))))
