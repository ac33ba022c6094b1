"""Plan a workload for any mesh, with no GPU and no ranks. All its figures are predictions."""

from __future__ import annotations

import argparse
import json
from dataclasses import replace
from typing import Any

import torch

from fuser_dist.cli import options as shared
from fuser_dist.cli.benchmarks import planning
from fuser_dist.cli.benchmarks.workloads import PAIR_WORKLOADS, Workload
from fuser_dist.cli.files import drafts, outputs
from fuser_dist.errors import DoesNotFit, FuserError
from fuser_dist.explain import Explanation
from fuser_dist.explain.explanation import rivals
from fuser_dist.explain.page import format_page
from fuser_dist.explain.units import format_fields, format_mesh, format_seconds, format_tiles
from fuser_dist.problem import H100_MEMORY, RANKS_PER_HOST, Machine, cluster
from fuser_dist.runtime import fitting
from fuser_dist.sharding.cost import PICOSECONDS, elements


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    shared.add_mesh(parser, default="one rank")
    add("--workload", type=shared.word, choices=PAIR_WORKLOADS, default="triangle")
    add("--tokens", type=shared.positive, default=1024, metavar="N", help="default: 1024")
    add("--channels", type=shared.positive, default=128, metavar="C", help="default: 128")
    add("--batch", type=shared.positive, metavar="B", help="default: the mesh's first axis")
    add("--direction", type=shared.word, choices=shared.DIRECTIONS, default="outgoing")
    add("--dtype", type=shared.dtype, default=torch.bfloat16, help="default: bf16")
    add("--step", action="store_true", help="forward and backward")
    add(
        "--memory",
        type=shared.byte_count,
        default=H100_MEMORY,
        metavar="SIZE",
        help="of a GPU (default: 80GB)",
    )
    add(
        "--ranks-per-host",
        type=shared.positive,
        default=RANKS_PER_HOST,
        metavar="R",
        help="default: 8",
    )
    add("--html", type=shared.file, metavar="FILE", help="also write a page with pictures")
    shared.add_blocks(parser)
    shared.add_compiler_options(parser)
    shared.add_json(parser)


def main(options: argparse.Namespace) -> int:
    if options.html:
        outputs.check_page(options.html)
    shape, kind = options.mesh or (1, 1, 1), PAIR_WORKLOADS[options.workload]
    sizes = options.tokens, options.channels, options.dtype, options.batch or shape[0]
    workload = kind(*sizes, options.direction, shared.blocks(options, kind.stacked))
    replace(workload, blocks=1).check_sizes()  # Only one block is built.
    machine = Machine(cluster(shape, options.ranks_per_host), memory=options.memory)
    longest = planning.longest(workload, machine, options.step, options)
    problem, _ = planning.pose(workload, machine, options.step, options)
    try:
        explanation = Explanation(fitting.fit(problem, machine))
    except DoesNotFit as error:
        raise FuserError(f"{error} {format_mesh(shape)} fits about {longest:,} tokens.") from None
    report = _report(workload, explanation) | {"longest_tokens": longest}
    lines = _lines(workload, report)
    if options.html:
        page = format_page(explanation, f"{workload} on {format_mesh(shape)}", lines)
        with drafts.replacing(options.html) as draft:
            draft.write_text(page, encoding="utf-8")
    print(json.dumps(report) if options.json else f"{explanation}\n\n{format_fields(lines)}")
    return 0


def _report(workload: Workload, explanation: Explanation) -> dict[str, Any]:
    sharded, blocks = explanation.compilation.sharded, workload.blocks
    tile = elements(sharded.outputs[-1]) * workload.dtype.itemsize
    # Before a later block, a rank also holds the z between blocks, or all that they have saved.
    between = explanation.forward.first.memory[-1] * (blocks - 1) if explanation.backward else tile
    return {
        "mesh": list(sharded.machine.mesh.shape),
        "tokens": workload.tokens,
        "blocks": blocks,
        "plan": str(explanation),
        "candidates": [
            [
                {
                    "strategy": each.strategy,
                    "chosen": each is plan.choice,
                    "bytes_sent": each.bytes_sent,
                    "scratch": each.scratch,
                    "seconds": each.time / PICOSECONDS,
                }
                for each in rivals(plan)
            ]
            for _, plan in explanation.plans
        ],
        "tile_bytes": tile,
        "argument_bytes": sharded.problem.argument_bytes,
        "bytes_sent": blocks * explanation.bytes_sent,
        "peak_memory": explanation.peak_memory + between * (blocks > 1),
        "projected_seconds": blocks * sum(each.seconds for each in explanation.passes),
    }


def _lines(workload: Workload, report: dict[str, Any]) -> dict[str, str]:
    def size(key: str) -> str:
        return format_tiles(report[key], report["tile_bytes"])

    alone = ", for a block alone" * workload.stacked
    return {
        "planned": f"{workload} on {format_mesh(report['mesh'])} ranks",
        "time": f"{format_seconds(report['projected_seconds'])}, projected for H100s",
        "arguments": f"{size('argument_bytes')} a rank",
        "peak memory": f"{size('peak_memory')} a rank beyond those, predicted",
        "sent": f"{size('bytes_sent')} by the busiest rank, predicted",
        "longest": f"about {report['longest_tokens']:,} tokens fit this mesh{alone}",
    }
