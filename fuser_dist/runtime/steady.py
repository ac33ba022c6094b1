"""Runs the steady part of a denoiser's graph once, and keeps its results for all the steps."""

from __future__ import annotations

import operator
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.problem import Machine, Problem
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.executables import executable_for, machine_of
from fuser_dist.runtime.launch import Team
from fuser_dist.runtime.prediction import Prediction
from fuser_dist.segment.floats import splits_for_cublas
from fuser_dist.transforms.attention import recognize_attention
from fuser_dist.transforms.hoisting import Hoisted, hoist
from fuser_dist.transforms.simplify import simplify
from fuser_dist.transforms.steady_products import rewrite_steady_products
from fuser_dist.transforms.tiling import long_dims_in

_versions = operator.attrgetter("_version")


@dataclass(frozen=True, eq=False)
class Steady:
    executable: Executable
    places: Sequence[int]
    """Of its inputs among the step's."""
    step: Problem
    tiled: Sequence[bool]
    """Which of its results are DTensors."""

    def results(self, inputs: Sequence[torch.Tensor], prediction: Prediction) -> list[torch.Tensor]:
        """They are found again whenever an input is another tensor, or has been written to."""
        given = [inputs[place] for place in self.places]
        state = [*map(id, given), *map(_versions, given)]
        if self not in prediction.steady or prediction.steady[self][0] != state:
            prediction.steady.pop(self, None)
            # As weights, they are compared between the ranks only once.
            results: list[torch.Tensor] = [
                x if isinstance(x, DTensor) else nn.Parameter(x, requires_grad=False)
                for x in self.executable(given)
            ]
            prediction.steady[self] = state, given, results
        return prediction.steady[self][2]


def steady_part(
    problem: Problem, inputs: Sequence[Any], ids: Container[int], team: Team, mesh: DeviceMesh
) -> Steady | None:
    """`ids` are those of the steady tensors beside the weights. Without room for all that is made
    from them, only the weights count, and without room for that, nothing is hoisted."""
    counted = [x for x in inputs if isinstance(x, torch.Tensor) and not x.is_inference()]
    weights = {id(x) for x in counted if isinstance(x, nn.Parameter)}
    machine, graph = machine_of(team), recognize_attention(simplify(problem.graph))
    splits = splits_for_cublas(machine.backend.target)
    for steady in (weights | {id(x) for x in counted if id(x) in ids}, weights):
        places = {place for place, x in enumerate(inputs) if id(x) in steady}
        hoisted = hoist(rewrite_steady_products(graph, places, splits), places)
        if hoisted.once.outputs and _has_room(problem, hoisted, machine):
            return _compiled(problem, hoisted, [isinstance(x, DTensor) for x in inputs], team, mesh)
    return None


def _has_room(problem: Problem, hoisted: Hoisted, machine: Machine) -> bool:
    """With half of a rank's room to spare."""
    pairs = zip(hoisted.once.outputs, _long_dims(problem, hoisted), strict=True)
    kept = sum(x.type.nbytes // (machine.mesh.size if len(long) > 1 else 1) for x, long in pairs)
    if problem.memory_limit is not None:
        return 2 * kept <= problem.memory_limit
    return 2 * (kept + problem.held + problem.idle) <= machine.room


def _long_dims(problem: Problem, hoisted: Hoisted) -> list[tuple[int, ...]]:
    assert problem.tiling
    given = dict(zip(hoisted.step.inputs, problem.long_dims, strict=False))
    return long_dims_in(hoisted.once, [given[x] for x in hoisted.once.inputs], problem.tiling)


def _compiled(
    problem: Problem, hoisted: Hoisted, tiled: Sequence[bool], team: Team, mesh: DeviceMesh
) -> Steady:
    places = list(map(hoisted.step.inputs.index, hoisted.once.inputs))

    def chosen(items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[place] for place in places)

    once = replace(
        problem,
        graph=hoisted.once,
        shardings=chosen(problem.shardings),
        strides=chosen(problem.strides),
        long_dims=chosen(problem.long_dims),
    )
    executable = executable_for(once, team, mesh, chosen(tiled))
    shardings = executable.blueprint.outputs
    step = replace(
        problem,
        graph=hoisted.step,
        shardings=problem.shardings + shardings,
        strides=problem.strides + (None,) * len(shardings),
        long_dims=(*problem.long_dims, *_long_dims(problem, hoisted)),
    )
    return Steady(executable, places, step, [bool(each.axes) for each in shardings])
