"""The measured speed of a mesh's links, beside that which the cost model takes them to have."""

from __future__ import annotations

import math
from collections.abc import Iterator

import torch
from torch.distributed.device_mesh import DeviceMesh

from fuser_dist.cli import ranks
from fuser_dist.cli.benchmarks import measure
from fuser_dist.explain.units import format_bytes
from fuser_dist.runtime.launch import Team, team_of
from host_ir import Evaluator, Mesh
from host_ir.passes import manage_memory
from host_ir.program import AllGather, AllToAll, Buffer, Event, Program, View, Wait

_BYTES = {"cuda": 256 << 20, "cpu": 8 << 20}
"""What each rank ends up with. NVLink needs this much to reach its speed."""
_REPEATS = 5


def bandwidths(mesh: DeviceMesh) -> Iterator[str]:
    """Along each axis and over all of them, what the slowest rank sends in a second."""
    team = team_of(mesh)
    grid = team.communicator.mesh
    axes = tuple(axis for axis, extent in enumerate(grid.shape) if extent > 1)
    groups = [(axis,) for axis in axes] + ([axes] if len(axes) > 1 else [])
    for group in groups:
        over = " and ".join(grid.names[axis] for axis in group)
        for kind in (AllGather, AllToAll):
            measured = min(ranks.from_all(_measure(team, kind, group)))
            finding = f"{kind.__name__} over {over}: {format_bytes(measured)}/s measured"
            model = team.topology.bandwidth(group, on_rings=kind is AllGather)
            remark = "" if team.device.type == "cuda" else " of GPUs"
            yield f"{finding}, {format_bytes(model)}/s in the model{remark}"


def _measure(team: Team, kind: type[AllGather | AllToAll], group: tuple[int, ...]) -> float:
    mesh = team.communicator.mesh
    members = math.prod(mesh.shape[axis] for axis in group)
    part = _BYTES[team.device.type] // members // 256 * 256
    run = Evaluator(_program(mesh, kind, group, part), team.communicator, team.device)
    given = torch.zeros(members * part, dtype=torch.uint8, device=team.device)
    run([given])  # The first call connects.
    return (
        (members - 1) * part / measure.median_seconds(lambda: run([given]), team.device, _REPEATS)
    )


def _program(
    mesh: Mesh, kind: type[AllGather | AllToAll], group: tuple[int, ...], part: int
) -> Program:
    """Each member of the group sends `part` bytes to each."""
    extents = [mesh.shape[axis] for axis in group]
    size = math.prod(extents) * part
    peer = sum(mesh.peer(axis) * math.prod(extents[i + 1 :]) for i, axis in enumerate(group))
    given, made = (Buffer(name, torch.uint8, size) for name in ("given", "made"))
    source = View(given, (part,), (1,), 0 if kind is AllGather else peer * part)
    destination = View(made, (part,), (1,), peer * part)
    body = kind(group, source, destination, Event("done")), Wait(Event("done"))
    argument, result = (View(buffer, (size,), (1,)) for buffer in (given, made))
    return manage_memory(Program("link", mesh, (argument,), body, (result,)))
