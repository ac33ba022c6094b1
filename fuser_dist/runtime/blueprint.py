"""All that it takes to run a compilation, as plain data for the disk cache."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import compress

from fuser_dist.pipeline import Compilation
from fuser_dist.runtime.copies import spread_by_atomics
from fuser_dist.runtime.long_tensors import warning_of_wholes
from fuser_dist.sharding.sharding import Sharding
from host_ir import Program


@dataclass(frozen=True)
class Backward:
    program: Program
    kept: tuple[int, ...]
    """Which of the joint graph's gradients it returns."""


@dataclass(frozen=True)
class Blueprint:
    """See `Compilation` and `Joint` for the fields that have their names."""

    scratch: int | None
    peak_memory: int
    outputs: tuple[Sharding, ...]
    differentiable: tuple[int, ...]
    gradients: tuple[int, ...]
    passed: tuple[tuple[int, int], ...]
    saved: tuple[int, ...]
    spread: tuple[tuple[int, ...], ...]
    """For the outputs and then the gradients: see `spread_by_atomics`."""
    warning: str | None
    forward: Program
    backward: Backward | None
    """For a cotangent of every output."""


def blueprint_of(compilation: Compilation) -> Blueprint:
    sharded, joint = compilation.sharded, compilation.sharded.joint
    machine, every_cotangent = sharded.machine, (True,) * len(joint.differentiable)
    may_spread = machine.mesh.size > 1 and machine.backend.uses_atomics
    return Blueprint(
        scratch=compilation.scratch,
        peak_memory=compilation.peak_memory,
        outputs=tuple(sharded.outputs),
        differentiable=joint.differentiable,
        gradients=joint.gradients,
        passed=joint.passed,
        saved=compilation.saved,
        spread=spread_by_atomics(compilation.planned.graph, machine.mesh) if may_spread else (),
        warning=warning_of_wholes(compilation),
        forward=compilation.forward.program,
        backward=backward_of(compilation, every_cotangent) if joint.has_backward else None,
    )


def backward_of(
    compilation: Compilation, present: tuple[bool, ...], are_contiguous: bool = False
) -> Backward:
    lowered, is_kept = compilation.backward(present, are_contiguous)
    return Backward(lowered.program, tuple(compress(range(len(is_kept)), is_kept)))
