"""Each stage of a compilation as text, for `FUSER_DUMP`."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator

from fuser_dist import environment
from fuser_dist.codegen import GeneratedKernel
from fuser_dist.ir.graph import Value
from fuser_dist.ir.printer import format_graph
from fuser_dist.lower.kernels import SegmentKernel
from fuser_dist.pipeline import Compilation
from fuser_dist.segment.fused import format_segments
from host_ir import format_program
from host_ir.unroll import Call, unroll

_numbers = itertools.count(1)


def dump(compilation: Compilation, rank: int) -> None:
    stages, directory = environment.dumps(), environment.dump_directory()
    if not stages or (rank and not directory):
        return
    number = next(_numbers)
    text = "".join(
        f"==== {stage}, compilation {number} ====\n{format_stage(compilation, stage)}\n\n"
        for stage in environment.DUMPS
        if stage in stages
    )
    if directory is None:
        sys.stderr.write(text)
        return
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / f"rank{rank}.txt").open(
        "w" if number == 1 else "a", encoding="utf-8"
    ) as file:
        file.write(text)


def format_stage(compilation: Compilation, stage: str) -> str:
    passes = compilation.passes
    parts: dict[str, Callable[[], Iterator[str] | list[str]]] = {
        "fusion": lambda: [format_graph(compilation.sharded.layout.shardings.graph)],
        "sharding": lambda: [_format_shardings(compilation)],
        "segments": lambda: (format_segments(each.segments) for each in passes),
        "host_ir": lambda: (format_program(each.program) for each in passes),
        "kernel_ir": lambda: (str(kernel.schedule) for kernel in kernels(compilation)),
        "cuda": lambda: (kernel.source for kernel in kernels(compilation)),
    }
    return "\n\n".join(parts[stage]())


def kernels(compilation: Compilation) -> Iterator[GeneratedKernel]:
    """As they are generated for the largest tiles, also where ATen stands in for them."""
    steps = (step for each in compilation.passes for step in unroll(each.program, 0))
    for kernel in dict.fromkeys(step.kernel for step in steps if isinstance(step, Call)):
        if isinstance(kernel, SegmentKernel) and (scheduler := kernel.choice.scheduler):
            yield GeneratedKernel(kernel.largest, scheduler, kernel.choice.target)


def _format_shardings(compilation: Compilation) -> str:
    layout = compilation.sharded.layout
    shardings = layout.shardings

    def annotate(value: Value) -> str:
        sharding = shardings.of[value]
        reason = shardings.reasons.get(value, "replicated, like its operands")
        if layout.homes[value] != layout.effective(sharding):
            sharding, reason = layout.homes[value], "moved with its region"
        return f"{sharding}, local {list(sharding.largest_tile)}: {reason}"

    return format_graph(shardings.graph, annotate)
