"""Writes the CUDA of every benchmark for an H100, a file for each pass. It needs no GPU.

A change that should leave the kernels alone is proved by `diff -r` of a folder from before it and
one from after it. Each pass's launches and bytes are printed.
"""

import argparse
import contextlib
import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from fuser_dist.cli.benchmarks.wide import PROGRAMS, counts
from fuser_dist.cli.benchmarks.wide.program import SIZES, Case
from fuser_dist.cli.benchmarks.workloads import WORKLOADS, Workload
from fuser_dist.cli.benchmarks.workloads.pairs import PairWorkload
from fuser_dist.explain import Explanation
from fuser_dist.explain.dump import format_stage
from fuser_dist.pipeline import Compilation
from fuser_dist.runtime import executables


class Compiled(BaseException):
    """Ends a call before anything runs. Dynamo would wrap an `Exception`."""


def compilation_of(workload: Workload, step: bool) -> Compilation:
    """Of the first graph that a call compiles, which is the repeated block of a stack."""
    module = workload.random_module().to(workload.dtype).eval()
    arguments = [source.read((), torch.device("cpu")) for source in workload.inputs()]
    for argument in arguments[: workload.differentiable]:
        argument.requires_grad_(step)
    compilations = []

    def record(compilation: Compilation, rank: int) -> None:
        compilations.append(compilation)
        raise Compiled

    with (
        mock.patch.object(executables, "dump", record),
        mock.patch.dict(os.environ, FUSER_DUMP="cuda"),
        torch.set_grad_enabled(step),
        contextlib.suppress(Compiled),
    ):
        workload.compile(module)(*arguments)
    return compilations[0]


def benchmarks() -> Iterator[tuple[str, Explanation]]:
    for name, kind in WORKLOADS.items():
        tokens = 256 if issubclass(kind, PairWorkload) else 512
        workload = kind(tokens, min(kind.usual_channels, 4096), kind.only_dtype or torch.bfloat16)
        for which in ("forward", "step"):
            yield f"{name} {which}", Explanation(compilation_of(workload, step=which == "step"))
    for program, size, step in itertools.product(PROGRAMS.values(), SIZES[1:], (False, True)):
        if program.has_step or not step:
            case = Case(program, size, step, torch.bfloat16)
            yield str(case), counts.explain(case)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, explanation in benchmarks():
        source, counted = format_stage(explanation.compilation, "cuda"), counts.count(explanation)
        (folder / f"{name.replace(' ', '_')}.cu").write_text(source)
        print(f"{name}: {counted.launches} launches, {counted.moved:,} bytes", flush=True)


if __name__ == "__main__":
    main()
