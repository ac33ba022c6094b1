"""One rank's real program at full size, on one device, with its collectives faked."""

from __future__ import annotations

import argparse
import itertools
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch

from fuser_dist.cli.benchmarks import measure, planning
from fuser_dist.cli.benchmarks.workloads import Workload
from fuser_dist.explain import Explanation
from fuser_dist.explain.units import format_fields, format_mesh, format_seconds, format_tiles
from fuser_dist.problem import H100_MEMORY, cluster
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.executables import machine_of
from fuser_dist.runtime.launch import Team, lone_team
from host_ir import FakeCommunicator
from host_ir.program import Wait
from host_ir.unroll import Call, Transfer


def main(workloads: Sequence[Workload], options: argparse.Namespace) -> int:
    device, rows = torch.empty(0, device=options.device).device, []
    for workload, which in itertools.product(workloads, options.passes):
        rows.append(_measure(workload, which == "step", device, options))
        print(
            _format(workload, rows[-1]), file=sys.stderr if options.json else sys.stdout, flush=True
        )
    if options.json:
        machine = {"device": measure.device_name(device), "imitates": options.imitate}
        print(json.dumps(machine | {"results": rows}))
    return 0


def _measure(
    workload: Workload, step: bool, device: torch.device, options: argparse.Namespace
) -> dict[str, Any]:
    topology = cluster(options.mesh or (1, 1, 1))
    communicator = FakeCommunicator(topology.mesh, 0, "symmetric" if options.symmetric else "nccl")
    team = Team(communicator, device, min(lone_team(device).memory, H100_MEMORY))
    machine = replace(machine_of(team), topology=topology)
    problem, wholes = planning.pose(workload, machine, step, options)
    executable = Executable(problem, machine, team, None, [False] * len(wholes))
    explanation = Explanation(executable.compilation)
    tiles = [
        (
            torch.randn(each.largest_tile, dtype=x.dtype, device=device)
            if x.is_meta
            else x.detach().to(device)
        )
        for x, each in zip(wholes, problem.shardings, strict=True)
    ]
    z, *masks = (index for index, each in enumerate(problem.shardings) if each.axes)
    for index in masks:
        tiles[index] = (tiles[index] > -1).to(tiles[index].dtype)
    leaves = [tiles[index].requires_grad_() for index in problem.trained]
    cotangent = torch.randn_like(tiles[z]) if step else None

    def call(blocks: int = workload.blocks) -> None:
        given = tiles.copy()
        for _ in range(blocks):
            given[z] = executable(given)[-1]
        if step:
            torch.autograd.grad(given[z], leaves, cotangent, allow_unused=True)

    # Kernels are compiled in a first call, which one block is enough for.
    call(blocks=1)
    seconds, peak = measure.seconds_and_peak(call, device, options.milliseconds / 1000)
    intervals = [each for summary in explanation.passes for each in summary.timeline]

    def projected(kind: type) -> float:
        return workload.blocks * sum(
            x.stop - x.start for x in intervals if isinstance(x.step, kind)
        )

    return {
        "workload": workload.name,
        "pass": "step" if step else "forward",
        "mesh": list(topology.mesh.shape),
        "device": measure.device_name(device),
        "tokens": workload.tokens,
        "blocks": workload.blocks,
        "strategies": sorted({str(plan.choice.strategy) for _, plan in explanation.plans}),
        "seconds": seconds,
        "peak_memory": peak,
        "predicted_peak_memory": explanation.peak_memory,
        "argument_bytes": sum(x.nbytes for x in (*tiles, cotangent) if x is not None),
        "tile_bytes": tiles[z].nbytes,
        "bytes_sent": workload.blocks * explanation.bytes_sent,
        "projected_compute_seconds": projected(Call),
        "projected_traffic_seconds": projected(Transfer),
        "projected_waiting_seconds": projected(Wait),
    }


def _format(workload: Workload, row: dict[str, Any]) -> str:
    def size(key: str) -> str:
        return format_tiles(row[key], row["tile_bytes"])

    measured = "" if row["peak_memory"] is None else f"{size('peak_memory')}, measured; "
    timed = format_seconds(row["seconds"])
    each = " a block" * workload.stacked
    compute, traffic, waiting = (
        format_seconds(row[f"projected_{name}_seconds"])
        for name in ("compute", "traffic", "waiting")
    )
    lines = {
        "compute": f"{timed}, measured on {row['device']}; {compute}, projected",
        "arguments": size("argument_bytes"),
        "peak memory": f"{measured}{size('predicted_peak_memory')}{each}, predicted",
        "traffic": f"{size('bytes_sent')}, {traffic}, of which {waiting} is not hidden, projected",
    }
    plans = ", ".join(row["strategies"]) or "local"
    title = f"{workload}, {row['pass']}, one rank of {format_mesh(row['mesh'])} ({plans})"
    return f"{title}\n{format_fields(lines, '  ')}"
