"""Writes the CUDA of every benchmark for an H100, a file for each pass. It needs no GPU.

A change that should leave the kernels alone is proved by `diff -r` of a folder from before it and
one from after it. Each pass's launches and bytes are printed.
"""

import argparse
import contextlib
import os
from pathlib import Path
from unittest import mock

import torch

from fuser_dist.cli.benchmarks.wide.counts import Counts, count
from fuser_dist.cli.benchmarks.workloads import WORKLOADS, Workload
from fuser_dist.cli.benchmarks.workloads.pairs import PairWorkload
from fuser_dist.explain import Explanation
from fuser_dist.explain.dump import format_stage
from fuser_dist.pipeline import Compilation
from fuser_dist.runtime import executables


class Compiled(BaseException):
    """Ends a call before anything runs. Dynamo would wrap an `Exception`."""


def cuda_of(workload: Workload, step: bool) -> tuple[str, Counts]:
    """Of the first graph that a call compiles, which is the repeated block of a stack."""
    module = workload.random_module().to(workload.dtype).eval()
    arguments = [source.read((), torch.device("cpu")) for source in workload.inputs()]
    for argument in arguments[: workload.differentiable]:
        argument.requires_grad_(step)
    sources = []

    def record(compilation: Compilation, rank: int) -> None:
        sources.append((format_stage(compilation, "cuda"), count(Explanation(compilation))))
        raise Compiled

    with (
        mock.patch.object(executables, "dump", record),
        mock.patch.dict(os.environ, FUSER_DUMP="cuda"),
        torch.set_grad_enabled(step),
        contextlib.suppress(Compiled),
    ):
        workload.compile(module)(*arguments)
    return sources[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for name, kind in WORKLOADS.items():
        tokens = 256 if issubclass(kind, PairWorkload) else 512
        workload = kind(tokens, min(kind.usual_channels, 4096), kind.only_dtype or torch.bfloat16)
        for which in ("forward", "step"):
            source, counts = cuda_of(workload, step=which == "step")
            (folder / f"{name}_{which}.cu").write_text(source)
            print(
                f"{name}, {which}: {counts.launches} launches, {counts.moved:,} bytes", flush=True
            )


if __name__ == "__main__":
    main()
