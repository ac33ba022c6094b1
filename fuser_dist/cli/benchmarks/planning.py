"""A workload as the compiler's problem, for a mesh that is not at hand."""

from __future__ import annotations

import argparse
import math
from dataclasses import replace

import torch

from fuser_dist.cli.benchmarks.workloads import PAIR_WORKLOADS, Workload
from fuser_dist.errors import FuserError
from fuser_dist.problem import Machine, Problem
from fuser_dist.runtime import fitting
from fuser_dist.runtime.projection import project
from fuser_dist.runtime.tracing import Options

_ATTEMPTS = 4


def pose(
    workload: Workload, machine: Machine, step: bool, options: argparse.Namespace
) -> tuple[Problem, list[torch.Tensor]]:
    """Of one block, with the whole tensors that it takes: the weights real, the others meta."""
    if workload.name not in PAIR_WORKLOADS:
        raise FuserError(f"{workload.name} is not a workload for a mesh")
    part = workload.part(replace(workload, blocks=1).random_module().to(workload.dtype).eval())
    z = next(x for x, tiled in zip(part.arguments, part.placements, strict=True) if tiled)
    assert z is not None
    z.requires_grad_(step)
    asked = Options(options.strategy, options.memory_limit)
    with torch.set_grad_enabled(step):
        traced, tensors = project(part.module, part.arguments, part.placements, machine.mesh, asked)
    return traced.problem, tensors


def longest(workload: Workload, machine: Machine, step: bool, options: argparse.Namespace) -> int:
    """About the most tokens that fit, in whole tiles. Memory grows with their square."""
    unit = 8 * math.lcm(*machine.mesh.shape[1:])
    tokens, best = max(workload.tokens, 1024), 0
    for _ in range(_ATTEMPTS):
        problem, _tensors = pose(replace(workload, tokens=tokens), machine, step, options)
        room = machine.room
        if options.memory_limit:
            room = options.memory_limit + problem.argument_bytes
        needed = fitting.least_memory(problem, machine)
        if needed <= room:
            best = max(best, tokens)
        estimate = int(tokens * math.sqrt(room / needed) * 0.997)
        tokens = estimate // unit * unit if estimate > 16 * unit else max(estimate, 1)
        if tokens <= best * 1.01:
            break
    return best
