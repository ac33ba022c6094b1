"""Time a workload beside eager PyTorch, torch.compile, handwritten kernels and the floor."""

from __future__ import annotations

import argparse
import dataclasses
import gc
import itertools
import json
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from fuser_dist import environment
from fuser_dist.cli import options as shared
from fuser_dist.cli.benchmarks import floor, measure, one_rank, peers, prediction
from fuser_dist.cli.benchmarks.trial import Trial
from fuser_dist.cli.benchmarks.wide import command as wide
from fuser_dist.cli.benchmarks.workloads import WORKLOADS, Workload
from fuser_dist.codegen.targets import current_target, imitating, imitation
from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import format_dtype
from fuser_dist.kernel.architectures import BY_NAME

PASSES = ("forward", "step")
Row = dict[str, Any]

_HEADER = (
    f"{'':<17}{'ms':>9}{'/ours':>7}{'/floor':>7}{'peak/U':>8}{'saved/U':>8}"
    f"{'error':>9}{'d input':>9}{'d weight':>9}  bits"
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--workload", nargs="+", type=shared.word, choices=WORKLOADS, default=["triangle"])
    add("--tokens", nargs="+", type=shared.positive, metavar="N", help="default: the workload's")
    add("--channels", nargs="+", type=shared.positive, metavar="C", help="default: the workload's")
    add("--direction", nargs="+", type=shared.word, choices=shared.DIRECTIONS, default=["outgoing"])
    add(
        "--passes",
        nargs="+",
        type=shared.word,
        choices=PASSES,
        default=PASSES,
        help="a step has every gradient",
    )
    add(
        "--peers",
        nargs="*",
        type=shared.word,
        choices=peers.PEERS,
        default=peers.PEERS,
        help="default: all",
    )
    add("--batch", type=shared.positive, default=1, metavar="B")
    add("--dtype", type=shared.dtype, help="default: bf16 on a GPU, else fp32")
    add("--milliseconds", type=shared.positive, default=200, help="spent on each timing")
    add("--repeats", type=shared.positive, default=2, help="calls that are compared bit for bit")
    add("--profile", action="store_true", help="also time each of our kernels")
    add("--one-rank", action="store_true", help="one rank of --mesh, with its collectives faked")
    add("--symmetric", action="store_true", help="that rank pushes, to heaps on its own device")
    add(
        "--imitate",
        type=shared.word,
        choices=BY_NAME,
        help="generate our kernels for this architecture, within its shared memory",
    )
    shared.add_mesh(parser, default="one rank")
    shared.add_blocks(parser)
    shared.add_compiler_options(parser)
    shared.add_device(parser)
    shared.add_json(parser)
    wide.add_arguments(parser)
    prediction.add_arguments(parser)


def main(options: argparse.Namespace) -> int:
    if (launcher := environment.launcher()) and launcher.size > 1:
        raise FuserError(f"bench times one device: start it without {launcher.name}")
    device = torch.device(options.device)
    architecture = BY_NAME.get(options.imitate)
    if architecture:
        imitation(current_target(device), architecture)  # Refuses before anything is timed.
        print(
            f"Our kernels imitate {architecture.name}. cuBLAS, the peers and the floor do not, "
            "and the times are this device's.",
            file=sys.stderr if options.json else sys.stdout,
        )
    with imitating(architecture):
        return _run(device, options)


def _run(device: torch.device, options: argparse.Namespace) -> int:
    if options.one_rank:
        return one_rank.main(list(_workloads(options)), options)
    if options.symmetric:
        raise FuserError("--symmetric is for --one-rank")
    if options.mesh not in (None, (1, 1, 1)):
        raise FuserError("bench times one device: add --one-rank, or use run for a whole mesh")
    if options.fold is not None:
        return prediction.main(options)
    if options.wide is not None:
        return wide.main(options)
    if options.count or options.save:
        raise FuserError("--count and --save are for --wide")
    workloads = list(_workloads(options))
    table = sys.stderr if options.json else sys.stdout
    print(f"Measured on {measure.device_name(device)}, torch {torch.__version__}", file=table)
    rows = []
    for workload, which in itertools.product(workloads, options.passes):
        print(f"\n{workload}, {which}\n{_HEADER}", file=table, flush=True)
        group: dict[str, Row] = {}
        for name, row in _measure(workload, which == "step", device, options):
            group[name] = row
            rows.append(_identify(workload) | {"pass": which, "implementation": name} | row)
            print(_format(name, group, workload), file=table, flush=True)
    if options.json:
        machine = {"device": measure.device_name(device), "torch": torch.__version__}
        print(json.dumps(machine | {"imitates": options.imitate, "results": rows}))
    return any("failure" in row for row in rows)


def _workloads(options: argparse.Namespace) -> Iterator[Workload]:
    dtype = options.dtype or shared.default_dtype(options.device)
    for kind in map(WORKLOADS.__getitem__, options.workload):
        for channels, tokens, direction in itertools.product(
            options.channels or [kind.usual_channels],
            options.tokens or [kind.usual_tokens],
            options.direction if kind.directed else options.direction[:1],
        ):
            blocks = shared.blocks(options, kind.stacked)
            sized = kind(
                tokens, channels, kind.only_dtype or dtype, options.batch, direction, blocks
            )
            sized.check_sizes()
            yield sized


def _measure(
    workload: Workload, step: bool, device: torch.device, options: argparse.Namespace
) -> Iterator[tuple[str, Row]]:
    """A row for the floor and each implementation. One that fails does not stop the others."""
    if stages := workload.forward + (workload.backward if step else ()):
        rates = dataclasses.asdict(floor.rates(device, workload.dtype))
        yield "floor", {"seconds": floor.floor_seconds(workload, stages, device), **rates}
    trial = Trial(workload, device, step)
    for name in (peers.OURS, *options.peers):
        if reason := peers.absence(name, trial):
            yield name, {"skipped": reason}
            continue
        try:
            function = peers.implementation(name, workload, trial.module, options)
            budget, checks = options.milliseconds / 1000, name not in peers.UNCHECKED
            figures = trial.measure(function, budget, options.repeats, checks)
            row = dataclasses.asdict(figures)
            if options.profile and name == peers.OURS:
                row["kernels"] = measure.kernel_seconds(partial(trial.call, function), device)
        except torch.OutOfMemoryError:
            row = {"failure" if name == peers.OURS else "skipped": "out of memory"}
        except Exception as error:
            traceback.print_exc()
            row = {"failure": f"failed with {type(error).__name__}"}
        if "seconds" not in row:
            gc.collect()  # The traceback's frames hold tensors, in a cycle.
        yield name, row


def _identify(workload: Workload) -> Row:
    return {
        "workload": workload.name,
        "batch": workload.batch,
        "tokens": workload.tokens,
        "channels": workload.channels,
        "direction": workload.direction if workload.directed else None,
        "dtype": format_dtype(workload.dtype),
        "unit_bytes": workload.unit_bytes,
    }


def _format(name: str, group: dict[str, Row], workload: Workload) -> str:
    row = group[name]
    if "seconds" not in row:
        return f"  {name:<15}{row.get('skipped') or row['failure']}"

    def cell(key: str, unit: float | None, width: int, form: str) -> str:
        value = row.get(key)
        return (f"{value / unit:{form}}" if value is not None and unit else "").rjust(width)

    cells = [
        cell("seconds", 1e-3, 9, ".3f"),
        cell("seconds", group.get(peers.OURS, {}).get("seconds"), 7, ".2f"),
        cell("seconds", group.get("floor", {}).get("seconds"), 7, ".2f"),
        cell("peak_memory", workload.unit_bytes, 8, ".2f"),
        cell("saved_bytes", workload.unit_bytes, 8, ".2f"),
        cell("error", 1, 9, ".1e"),
        cell("input_gradient_error", 1, 9, ".1e"),
        cell("weight_gradient_error", 1, 9, ".1e"),
        {True: "  same", False: "  vary", None: ""}[row.get("same_bits")],
    ]
    kernels = (f"{'':<17}{s * 1000:9.3f}  {k[:70]}" for k, s in row.get("kernels", ()))
    return "\n".join([f"  {name:<15}{''.join(cells)}".rstrip(), *kernels])
