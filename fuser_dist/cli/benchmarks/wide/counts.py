"""What a case launches and moves on an H100, from its host programs alone."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from fuser_dist.cli.benchmarks.wide.program import Case, Definition
from fuser_dist.explain import Explanation
from fuser_dist.explain.timeline import moved_bytes
from fuser_dist.lower.views import first
from fuser_dist.problem import Machine, cluster
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.projection import project
from fuser_dist.runtime.tracing import Options
from host_ir.program import Buffer
from host_ir.unroll import Call


@dataclass(frozen=True)
class Counts:
    launches: int
    moved: int
    """The bytes of each launch's tensors. One that a kernel passes over twice counts once."""
    least: int
    """The bytes of the arguments and the results, and in a step as many for their gradients."""


def explain(case: Case) -> Explanation:
    module, inputs = case.build(torch.device("meta"))
    if isinstance(module, Definition):
        # Memory that is never touched is never given to the process.
        unwritten = [torch.empty_like(x, device="cpu") for x in inputs]
        return module.definition(unwritten).explain(unwritten)
    machine = Machine(cluster((1,)))
    with torch.set_grad_enabled(case.step):
        traced, _ = project(module, inputs, [None] * len(inputs), machine.mesh, Options())
    return Explanation(fit(traced.plain_problem, machine))


def count(explanation: Explanation) -> Counts:
    steps = (step for each in explanation.passes for step in each.first.steps)
    calls = [step for step in steps if isinstance(step, Call)]
    joint = explanation.compilation.sharded.joint.graph
    least = sum(x.type.nbytes for x in joint.inputs + joint.outputs)
    return Counts(len(calls), sum(map(_moved, calls)), least)


def _moved(call: Call) -> int:
    """Views of one buffer may overlap."""
    read = Counter[Buffer]()
    for window in call.inputs:
        read[window.buffer] += moved_bytes([window])
    distinct = (min(n, first(buffer.size) * buffer.dtype.itemsize) for buffer, n in read.items())
    return sum(distinct) + moved_bytes(call.outputs)
