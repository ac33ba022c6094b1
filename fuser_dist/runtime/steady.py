"""Runs the steady part of a denoiser's graph once, and keeps its results for all the steps."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.problem import Machine, Problem
from fuser_dist.runtime import prediction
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

_MOST_USES = 4
"""Of one graph in a step, each with steady inputs of its own."""


@dataclass(frozen=True)
class _Kept:
    given: Sequence[torch.Tensor]
    results: Sequence[torch.Tensor]
    weights: Sequence[torch.Tensor]
    """The results that the step reads. As weights, they are compared between the ranks once."""
    versions: list[int] | None
    """None if an input was made in inference mode, and so counts no writes."""

    def is_of(self, given: Sequence[torch.Tensor]) -> bool:
        return all(map(operator.is_, self.given, given))

    def is_current(self) -> bool:
        tensors = chain(self.given, self.results)
        return self.versions is not None and self.versions == list(map(_versions, tensors))


@dataclass(frozen=True, eq=False)
class Steady:
    executable: Executable
    places: Sequence[int]
    """Of its inputs among the step's."""
    step: Problem
    tiled: Sequence[bool]
    """Of the results that the step reads, which are DTensors."""
    passed: Mapping[int, int]
    """See `Hoisted`."""
    nbytes: int
    """Of a rank's share of the results."""

    def run(self, step: Executable, inputs: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
        """A steady output is the same tensor in every step, so it is steady in later graphs too."""
        under_way = prediction.current.get() or Prediction()
        kept = self._kept([inputs[place] for place in self.places], under_way)
        outputs = list(step([*inputs, *kept.weights]))
        for place, index in self.passed.items():
            outputs.insert(place, kept.results[index])
        return outputs

    def _kept(self, given: Sequence[torch.Tensor], under_way: Prediction) -> _Kept:
        """It is found again if an input is another tensor, or any tensor has been written to."""
        uses: list[_Kept] = under_way.steady.setdefault(self, [])
        found = next((use for use in uses if use.is_of(given)), None)
        if found and found.is_current():
            return found
        is_steady = not found and all(map(under_way.is_expected, given))
        if len(uses) == _MOST_USES or not is_steady:
            uses.clear()
        with torch.inference_mode(False), torch.no_grad():
            results = self.executable(given)
        if is_steady:
            under_way.expect(results[index] for index in self.passed.values())
        read = results[: len(self.tiled)]
        weights = [x if isinstance(x, DTensor) else nn.Parameter(x, False) for x in read]
        counts_writes = not any(x.is_inference() for x in given)
        versions = list(map(_versions, chain(given, results))) if counts_writes else None
        uses.append(_Kept(given, results, weights, versions))
        return uses[-1]


def steady_part(
    problem: Problem, inputs: Sequence[Any], under_way: Prediction, team: Team, mesh: DeviceMesh
) -> Steady | None:
    """Without room for all that is made from the expected tensors and the weights, only the weights
    count, and without room for that, nothing is hoisted."""
    counted = [x for x in inputs if isinstance(x, torch.Tensor) and not x.is_inference()]
    weights = {id(x) for x in counted if isinstance(x, nn.Parameter)}
    machine, graph = machine_of(team), recognize_attention(simplify(problem.graph))
    splits = splits_for_cublas(machine.backend.target)
    earlier = sum(steady.nbytes * len(uses) for steady, uses in under_way.steady.items())
    for steady in ({id(x) for x in counted if under_way.is_expected(x)}, weights):
        places = {place for place, x in enumerate(inputs) if id(x) in steady}
        hoisted = hoist(rewrite_steady_products(graph, places, splits), places)
        if not hoisted.once.outputs:
            continue
        nbytes = _bytes_of(problem, hoisted, machine)
        if _has_room(problem, earlier + nbytes, machine):
            tiled = [isinstance(x, DTensor) for x in inputs]
            return _compiled(problem, hoisted, nbytes, tiled, team, mesh)
    return None


def _bytes_of(problem: Problem, hoisted: Hoisted, machine: Machine) -> int:
    pairs = zip(hoisted.once.outputs, _long_dims(problem, hoisted), strict=True)
    return sum(x.type.nbytes // (machine.mesh.size if len(long) > 1 else 1) for x, long in pairs)


def _has_room(problem: Problem, nbytes: int, machine: Machine) -> bool:
    """With half of a rank's room to spare."""
    if problem.memory_limit is not None:
        return 2 * nbytes <= problem.memory_limit
    return 2 * (nbytes + problem.held + problem.idle) <= machine.room


def _long_dims(problem: Problem, hoisted: Hoisted) -> list[tuple[int, ...]]:
    assert problem.tiling
    given = dict(zip(hoisted.step.inputs, problem.long_dims, strict=False))
    return long_dims_in(hoisted.once, [given[x] for x in hoisted.once.inputs], problem.tiling)


def _compiled(
    problem: Problem,
    hoisted: Hoisted,
    nbytes: int,
    tiled: Sequence[bool],
    team: Team,
    mesh: DeviceMesh,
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
    read = len(hoisted.step.inputs) - len(problem.graph.inputs)
    shardings = executable.blueprint.outputs[:read]
    step = replace(
        problem,
        graph=hoisted.step,
        shardings=problem.shardings + shardings,
        strides=problem.strides + (None,) * len(shardings),
        long_dims=(*problem.long_dims, *_long_dims(problem, hoisted)[:read]),
    )
    are_tiled = [bool(each.axes) for each in shardings]
    return Steady(executable, places, step, are_tiled, hoisted.passed, nbytes)
