"""Finds the fastest compilation that keeps the memory limit."""

from __future__ import annotations

import bisect
import math
from dataclasses import replace

from fuser_dist.errors import DoesNotFit
from fuser_dist.pipeline import Compilation, Sharded, shard
from fuser_dist.problem import MEMORY_PERCENT, Machine, Problem, cluster
from fuser_dist.sharding.cost import elements
from fuser_dist.sharding.placements import to_placements
from fuser_dist.units import format_bytes, format_mesh
from host_ir import usage

_HALVINGS = (1, 2, 3, 5, 63)
_LARGEST_ADVICE = 1024


def fit(problem: Problem, machine: Machine) -> Compilation:
    """Raises `DoesNotFit`, with the smallest mesh that would do."""
    sharded = shard(problem, machine)
    if compilation := attempt(sharded):
        return compilation
    needed = min(peak_memory(Compilation(sharded, scratch)) for scratch in (None, 0))
    limit = memory_limit(sharded)
    raise DoesNotFit(
        f"no plan fits: a rank needs {format_bytes(needed)} beyond its arguments, and may hold "
        f"{format_bytes(max(limit, 0))}. {_advice(problem, machine)}"
    )


def attempt(sharded: Sharded) -> Compilation | None:
    """The fastest plans, or else ever leaner ones."""
    limit = memory_limit(sharded)
    if peak_memory(fastest := Compilation(sharded, None)) <= limit:
        return fastest
    leaner = (Compilation(sharded, max(limit, 0) >> halvings) for halvings in _HALVINGS)
    return next((each for each in leaner if peak_memory(each) <= limit), None)


def fits(problem: Problem, machine: Machine) -> bool:
    sharded = shard(problem, machine)
    peaks = (peak_memory(Compilation(sharded, scratch)) for scratch in (0, None))
    return any(peak <= memory_limit(sharded) for peak in peaks)


def memory_limit(sharded: Sharded) -> int:
    """The default never looks at free memory, so that a plan is the same on every run."""
    problem = sharded.problem
    if problem.memory_limit is not None:
        return problem.memory_limit
    return sharded.machine.memory * MEMORY_PERCENT // 100 - argument_bytes(problem)


def peak_memory(compilation: Compilation) -> int:
    """Of the first rank, whose tiles are the largest, over forward and then backward."""
    peak = held = 0
    for lowered in compilation.passes:
        used = usage(lowered.draft, 0, compilation.sharded.machine.transport)
        peak = max(peak, held + used.peak_memory)
        held += used.memory[-1] if used.memory else 0
    return peak


def least_memory(problem: Problem, machine: Machine) -> int:
    """What the leanest plan takes of a rank, its arguments included."""
    return argument_bytes(problem) + peak_memory(Compilation(shard(problem, machine), 0))


def argument_bytes(problem: Problem) -> int:
    inputs = zip(problem.graph.inputs, problem.shardings, strict=True)
    return sum(elements(sharding) * value.dtype.itemsize for value, sharding in inputs)


def _advice(problem: Problem, machine: Machine) -> str:
    shapes = _larger_meshes(problem, machine)
    if not shapes:
        return "Tile the arguments over a mesh, or raise memory_limit."

    def suffices(shape: tuple[int, ...]) -> bool:
        larger = replace(machine, topology=cluster(shape))
        return fits(problem.moved(machine.mesh, larger.mesh), larger)

    index = bisect.bisect_left(shapes, True, key=suffices)
    if index == len(shapes):
        return f"No mesh of up to {_LARGEST_ADVICE:,} ranks would do: raise memory_limit."
    return f"The smallest mesh that would do is {format_mesh(shapes[index])}."


def _larger_meshes(problem: Problem, machine: Machine) -> list[tuple[int, ...]]:
    """Each has one more rank on the axis along which the largest argument's tiles are longest."""
    largest = max(problem.shardings, key=lambda each: math.prod(each.shape), default=None)
    placements = to_placements(largest, machine.mesh) if largest else ()
    extents = {
        axis: largest.shape[placement.dim]
        for axis, placement in enumerate(placements)
        if largest and hasattr(placement, "dim")
    }
    shape, shapes = list(machine.mesh.shape), []
    while extents:
        axis = max(reversed(extents), key=lambda axis: extents[axis] / shape[axis])
        shape[axis] += 1
        if shape[axis] > extents[axis] or math.prod(shape) > _LARGEST_ADVICE:
            break
        shapes.append(tuple(shape))
    return shapes
