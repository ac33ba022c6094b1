"""The memory that a model in many parts will need on any mesh, from one run on blanks.

The run is on a mesh of one rank. A graph that would read weights or tiles is only noted, and its
results are zeros. The tiled ones hold no memory. But integers that come from neither are computed,
since Python may take a shape from them.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fuser_dist.frontend.dynamo import Break
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.ir.graph import Value
from fuser_dist.ir.interpret import interpret
from fuser_dist.ir.ops import Rearrange
from fuser_dist.pipeline import Compilation, shard
from fuser_dist.problem import Machine, Problem, cluster
from fuser_dist.runtime import tile_memory
from fuser_dist.runtime.launch import Team
from fuser_dist.sharding.placements import to_placements

Shape = tuple[int, ...]
_MOST_COMPUTED = 1 << 28
"""The bytes of a value on the way to such integers."""


def blank(
    shape: Shape, dtype: torch.dtype, mesh: DeviceMesh, placements: Sequence[Placement]
) -> DTensor:
    zeros = torch.zeros((), dtype=dtype, device=mesh.device_type).expand(shape)
    strides = torch.empty(shape, device="meta").stride()
    tiled = DTensor.from_local(zeros, mesh, placements, shape=zeros.shape, stride=strides)
    tile_memory.note([tiled])
    return tiled


@dataclass(eq=False)
class Forecast:
    breaks: dict[Break, None] = field(default_factory=dict)
    _stage: str = "before the first stage"
    """It lasts until the next begins."""
    _held: dict[tuple[str, Standin], int] = field(default_factory=dict)
    """The most bytes of whole tiled tensors, arguments aside, that were alive at a graph's call."""
    _standins: dict[Hashable, Standin] = field(default_factory=dict)

    def begin(self, stage: str, *_: object) -> None:
        """It serves as a module's hook."""
        self._stage = stage

    def standin_for(self, key: Hashable, problem: Problem, team: Team, mesh: DeviceMesh) -> Standin:
        if key not in self._standins:
            self._standins[key] = Standin(self, problem, team, mesh)
        return self._standins[key]

    def note(self, standin: Standin, arguments: Sequence[torch.Tensor]) -> None:
        held, key = tile_memory.bytes_alive(but=arguments), (self._stage, standin)
        self._held[key] = max(held, self._held.get(key, 0))

    def peaks(self, shape: Shape, with_idle: bool = True) -> dict[str, int]:
        """Of each stage, on the busiest rank. Idle tiles are those that can move to the host."""
        peaks: dict[str, int] = {}
        for (stage, standin), held in self._held.items():
            idle = held // math.prod(shape) if with_idle else 0
            peaks[stage] = max(idle + standin.need(shape), peaks.get(stage, 0))
        return peaks

    def fits(self, shape: Shape, room: int) -> bool:
        """Planning takes time, so what is likeliest to be too large comes first."""
        standins = sorted(self._standins.values(), key=lambda each: -each.largest_need)
        called = {standin for _, standin in self._held}
        return all(each.need(shape) <= room for each in standins if each in called)


class Standin:
    """For an `Executable`."""

    peak_memory = 0

    def __init__(self, forecast: Forecast, problem: Problem, team: Team, mesh: DeviceMesh) -> None:
        self.team, self._forecast, self._problem, self._mesh = team, forecast, problem, mesh
        self._outputs = shard(problem, Machine(team.topology)).outputs
        self.weights = 0
        """The bytes of those among its arguments, which are counted apart."""
        self._needs: dict[Shape, int] = {}

    @property
    def is_tiled(self) -> bool:
        return any(sharding.axes for sharding in (*self._problem.shardings, *self._outputs))

    @property
    def largest_need(self) -> int:
        return max(self._needs.values(), default=0)

    def __call__(self, tensors: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        self._forecast.note(self, tensors)
        grid, outputs = self.team.communicator.mesh, self._problem.graph.outputs
        return [
            blank(x.shape, x.dtype, self._mesh, to_placements(sharding, grid))
            if sharding.axes
            else self._plain(x, tensors)
            for x, sharding in zip(outputs[: self._problem.returned], self._outputs, strict=False)
        ]

    def _plain(self, output: Value, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        graph, device = self._problem.graph, self.team.device
        if not is_inexact(output.dtype):
            cone, given = graph.cone([output]), dict(zip(graph.inputs, tensors, strict=True))
            read = [given[x] for x in cone.inputs]
            made = (x for y in cone.nodes if not isinstance(y.op, Rearrange) for x in y.results)
            is_small = all(x.type.nbytes <= _MOST_COMPUTED for x in made)
            if is_small and not any(isinstance(x, nn.Parameter | DTensor) for x in read):
                return interpret(cone, read, device)[0].clone()
        return torch.zeros(output.shape, dtype=output.dtype, device=device)

    def need(self, shape: Shape) -> int:
        """The bytes of its arguments and of its leanest plan."""
        if shape not in self._needs:
            machine = Machine(cluster(shape))
            problem = self._problem.moved(self.team.communicator.mesh, machine.mesh)
            sharded = shard(problem, machine)
            peak = Compilation(sharded, 0).peak_memory
            self._needs[shape] = problem.argument_bytes - self.weights + peak
        return self._needs[shape]
