"""Compiles a problem once, whichever function or module poses it."""

from __future__ import annotations

import warnings
from collections import OrderedDict
from collections.abc import Hashable, Sequence

from torch.distributed.device_mesh import DeviceMesh

from fuser_dist import environment
from fuser_dist.codegen import GeneratedKernel, configured
from fuser_dist.errors import GatherWarning
from fuser_dist.explain.dump import dump
from fuser_dist.lower.kernels import Backend
from fuser_dist.problem import Machine, Problem
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.launch import Team

MOST_COMPILATIONS = 64

_shared: OrderedDict[Hashable, Executable] = OrderedDict()


def machine_of(team: Team) -> Machine:
    communicator = team.communicator
    target = configured(team.target)
    backend = Backend(target, GeneratedKernel if team.device.type == "cuda" else None)
    return Machine(team.topology, backend, communicator.transport, team.memory, team.shares_gpus)


def executable_for(
    problem: Problem, team: Team, mesh: DeviceMesh | None, tiled: Sequence[bool]
) -> Executable:
    """`tiled` says which inputs are DTensors."""
    key = key_of(problem), team, mesh, tuple(tiled), configured(team.target)
    if (executable := _shared.pop(key, None)) is None:
        executable = Executable(problem, machine_of(team), team, mesh, tiled)
        if environment.dumps():
            dump(executable.compilation, team.ranks[team.communicator.rank])
        if warning := executable.blueprint.warning:
            warnings.warn(warning, GatherWarning, stacklevel=1)
    _shared[key] = executable
    if len(_shared) > MOST_COMPILATIONS:
        _shared.popitem(last=False)
    return executable


def key_of(problem: Problem) -> Hashable:
    settings = (x for name, x in vars(problem).items() if name != "graph")
    return problem.graph.form, tuple(x.name for x in problem.graph.values), *settings
