"""Run a layer on a mesh, and check it against unsharded PyTorch."""

from __future__ import annotations

import argparse
import json
import math
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.cli import options as shared
from fuser_dist.cli import ranks
from fuser_dist.cli.benchmarks import measure, reference, sizes, tiles
from fuser_dist.cli.benchmarks.sources import Source, Stored
from fuser_dist.cli.benchmarks.workloads import PAIR_WORKLOADS, Workload
from fuser_dist.cli.files import outputs, results
from fuser_dist.cli.files.pair_input import read_pairs
from fuser_dist.cli.files.weights import Layer, read_layer
from fuser_dist.errors import FuserError
from fuser_dist.explain.units import (
    format_fields,
    format_mesh,
    format_seconds,
    format_tiles,
)
from fuser_dist.ir.dtypes import format_dtype
from fuser_dist.runtime.launch import team_of

TIMED_CALLS = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_mesh(parser, default="the ranks that were launched, or one")
    add("--workload", type=shared.word, choices=PAIR_WORKLOADS, default="triangle")
    add("--tokens", type=shared.positive, metavar="N", help="default: 64")
    add("--channels", type=shared.positive, metavar="C", help="default: 128")
    add("--batch", type=shared.positive, metavar="B", help="default: the mesh's first axis")
    add(
        "--direction",
        type=shared.word,
        choices=shared.DIRECTIONS,
        help="default: the layer's, or outgoing",
    )
    add("--dtype", type=shared.dtype, help="default: the input's, or bf16 on a GPU, else fp32")
    add("--seed", type=shared.seed, default=0, help="of the random inputs and weights")
    add("--input", type=shared.file, metavar="FILE", help="z, [..., N, N, C], and perhaps its mask")
    add(
        "--weights",
        type=shared.file,
        metavar="FILE",
        help="from Boltz, OpenFold3, Protenix or train",
    )
    add("--layer", metavar="PATH", help="which update of --weights, such as layers.0.tri_mul_out")
    add(
        "--output", type=shared.file, metavar="FILE", help=".safetensors, .npy, .npz, or else torch"
    )
    shared.add_blocks(parser)
    shared.add_compiler_options(parser)
    shared.add_device(parser)
    shared.add_json(parser)


@dataclass(frozen=True)
class Job:
    workload: Workload
    module: nn.Module
    sources: Sequence[Source]
    shape: tuple[int, ...]
    """Of z as the user gave it. The sources have its leading dimensions merged into one."""
    layer: Layer | None


def main(options: argparse.Namespace) -> int:
    mesh, job = ranks.start(options, lambda shape: _prepare(options, shape))
    with torch.no_grad():
        output, report = _run(job, mesh, options)
        report |= _check(job, output)
    if ranks.is_first():
        print(json.dumps(report) if options.json else _format(job, report))
    if not report["ok"]:
        if ranks.is_first():
            print(f"fuser-dist: error: {_failure(report)}", file=sys.stderr)
        return 1
    if options.output:
        _write(options.output, output, job.shape)
    if job.layer and job.layer.is_assumed and ranks.is_first():
        print(
            f"fuser-dist: note: {options.weights} does not name its direction, and was run as "
            "outgoing; --direction sets it",
            file=sys.stderr,
        )
    return 0


def _prepare(options: argparse.Namespace, mesh_shape: shared.MeshShape) -> Job:
    if options.layer and not options.weights:
        raise FuserError("--layer chooses among --weights, which is missing")
    if options.weights and options.workload != "triangle":
        raise FuserError(f"--weights is for the triangle workload, not {options.workload}")
    if options.output and ranks.is_first():
        outputs.check_result(
            options.output, {"--input": options.input, "--weights": options.weights}
        )
    z, mask = read_pairs(options.input) if options.input else (None, None)
    layer = options.weights and read_layer(options.weights, options.layer, options.direction)

    claims: dict[str, dict[str, int]] = {"batch": {}, "tokens": {}, "channels": {}}
    if z is not None:
        for name, size in zip(claims, (z.shape[:-3].numel(), *z.shape[-2:]), strict=True):
            claims[name][f"z in {options.input}"] = size
    if layer:
        claims["channels"][str(options.weights)] = layer.module.g_out.in_features
    defaults = {"batch": mesh_shape[0], "tokens": 64, "channels": 128}
    agreed = {name: _agreed(name, claims[name], options) or defaults[name] for name in claims}

    workload = PAIR_WORKLOADS[options.workload](
        **agreed,
        dtype=options.dtype or (shared.default_dtype(options.device) if z is None else z.dtype),
        direction=layer.module.direction if layer else options.direction or "outgoing",
        blocks=shared.blocks(options, PAIR_WORKLOADS[options.workload].stacked),
        seed=options.seed,
    )
    if options.output:
        results.check_dtype(options.output, workload.dtype)
    workload.check_sizes()
    module = layer.module if layer else workload.random_module()
    sources = workload.inputs()
    if z is not None:
        mask = torch.ones(()).expand(z.shape[:-1]) if mask is None else mask
        given = z.reshape(workload.unit), mask.reshape(workload.unit[:3])
        sources = [Stored(tensor, workload.dtype) for tensor in given[: len(sources)]]
    shape = workload.unit if z is None else tuple(z.shape)
    return Job(workload, module, sources, shape, layer)


def _agreed(name: str, claims: dict[str, int], options: argparse.Namespace) -> int | None:
    """The size on which the files and the option agree, if any of them names one."""
    if asked := getattr(options, name):
        claims = claims | {f"--{name}": asked}
    if len(set(claims.values())) > 1:
        sides = ", ".join(f"{size} from {origin}" for origin, size in claims.items())
        raise FuserError(f"sizes disagree on {name}: {sides}")
    return next(iter(claims.values()), None)


def _run(job: Job, mesh: DeviceMesh, options: argparse.Namespace) -> tuple[DTensor, dict[str, Any]]:
    workload, device = job.workload, torch.device(mesh.device_type)
    with ranks.shared_errors():
        sizes.check_tiles(workload.unit, workload.dtype, mesh.shape, team_of(mesh).memory)
    module = job.module.to(device, workload.dtype).eval()
    compiled = workload.compile(
        module, strategy=options.strategy, memory_limit=options.memory_limit
    )
    arguments = [tiles.distribute(source, mesh) for source in job.sources]
    start = time.perf_counter()
    with ranks.shared_errors():
        explanation = compiled.explain(*arguments)
    compiled(*arguments)
    first = time.perf_counter() - start
    seconds = measure.median_seconds(lambda: compiled(*arguments), device, TIMED_CALLS)
    peak = measure.peak_bytes(lambda: compiled(*arguments), device)
    before = team_of(mesh).communicator.bytes_sent
    output = compiled(*arguments)
    sent = team_of(mesh).communicator.bytes_sent - before
    return output, {
        "workload": workload.name,
        "mesh": list(mesh.shape),
        "device": measure.device_name(device),
        "batch": workload.batch,
        "tokens": workload.tokens,
        "channels": workload.channels,
        "direction": workload.direction if workload.directed else None,
        "dtype": format_dtype(workload.dtype),
        "strategy": options.strategy,
        "layer": job.layer.name if job.layer else None,
        "plan": str(explanation),
        "first_call_seconds": first,
        "seconds": max(ranks.from_all(seconds)),
        "peak_memory": None if peak is None else max(ranks.from_all(peak)),
        "predicted_peak_memory": explanation.forward.peak_memory,
        "bytes_sent": max(ranks.from_all(sent)),
        "tile_bytes": arguments[0].to_local().nbytes,
    }


def _check(job: Job, output: DTensor) -> dict[str, Any]:
    """Every rank gets rank 0's verdict."""
    tile = output.to_local()
    finite = all(ranks.from_all(all(bool(row.isfinite().all()) for row in tile.flatten(0, 1))))
    tolerance = reference.TOLERANCES[output.dtype] * math.sqrt(job.workload.blocks)
    error, checked = None, 0
    if finite and (sample := reference.sample(job.workload, job.module, tile.device)):
        shape = (*map(len, sample.output), output.shape[-1])
        actual = tile.new_empty(shape) if ranks.is_first() else None
        tiles.collect(output, sample.output, actual)
        if actual is not None:
            expected = sample.module(*reference.read_inputs(sample, job.sources, tile.device))
            error = reference.relative_error(actual, expected)
        error, checked = ranks.from_all(error)[0], math.prod(shape[:3])
    ok = finite and (error is None or error <= tolerance)
    return {"error": error, "tolerance": tolerance, "pairs_checked": checked, "ok": ok}


def _write(path: Path, output: DTensor, shape: tuple[int, ...]) -> None:
    whole = None
    with ranks.shared_errors():
        if ranks.is_first():
            whole = results.tensor_beside(path, output.shape, output.dtype)
    tiles.collect(output, tuple(map(torch.arange, output.shape[:3])), whole)
    if whole is not None:
        results.write_z(path, whole.view(shape))


def _failure(report: dict[str, Any]) -> str:
    if report["error"] is None:
        return "the result is not finite: check the input and the weights, or widen --dtype"
    return f"the error {report['error']:.1e} is over the tolerance {report['tolerance']:.0e}"


def _format(job: Job, report: dict[str, Any]) -> str:
    def size(count: int) -> str:
        return format_tiles(count, report["tile_bytes"])

    pairs, checked = math.prod(job.workload.unit[:3]), report["pairs_checked"]
    extent = "every pair" if checked == pairs else f"{checked:,} of {pairs:,} pairs"
    layer = f", weights of {report['layer']}" if report["layer"] else ""
    first = format_seconds(report["first_call_seconds"])
    lines = {
        "ran": f"{job.workload}{layer}",
        "on": f"{format_mesh(report['mesh'])} ranks, {report['device']}",
        "time": f"{format_seconds(report['seconds'])} a call, measured (the first took {first})",
        "peak memory": f"{size(report['predicted_peak_memory'])} a rank, predicted"
        if report["peak_memory"] is None
        else f"{size(report['peak_memory'])} a rank, measured",
        "sent": f"{size(report['bytes_sent'])} by the busiest rank, counted",
        "error": "not checked"
        if report["error"] is None
        else f"{report['error']:.1e} against float64 on {extent} (limit {report['tolerance']:.0e})",
    }
    return f"{report['plan']}\n\n{format_fields(lines)}"
