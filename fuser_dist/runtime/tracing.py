"""From a captured call to the compiler's problem."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fuser_dist.frontend.capture import Capture
from fuser_dist.problem import Problem
from fuser_dist.runtime.forecast import Forecast
from fuser_dist.runtime.long_tensors import long_dims_of
from fuser_dist.sharding.contraction import STRATEGIES
from fuser_dist.sharding.sharding import Sharding, mesh_axes
from fuser_dist.transforms.precision import in_bfloat16
from fuser_dist.transforms.tiling import Tiling
from host_ir import Mesh

TRANSPORTS = ("auto", "symmetric")


@dataclass(frozen=True)
class Options:
    strategy: str = "auto"
    memory_limit: int | None = None
    transport: str = "auto"
    has_local_shards: bool = False
    in_parts: bool = False
    """Whether this is a part of a model, which the options below are for. Its random numbers are
    eager's, drawn whole on every rank."""
    mesh: DeviceMesh | None = None
    """The call's, if it has no DTensor."""
    tiling: Tiling | None = None
    """With one, results that are not tiled are plain tensors."""
    in_bfloat16: bool = False
    """See `transforms.precision`."""
    held: int = 0
    idle: int = 0
    forecast: Forecast | None = None
    """With one, the graphs on weights or tiles are noted there, and do not run."""

    def __post_init__(self) -> None:
        for name, choices in (("strategy", STRATEGIES), ("transport", TRANSPORTS)):
            if getattr(self, name) not in choices:
                raise ValueError(
                    f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}"
                )
        if (limit := self.memory_limit) is not None:
            if not isinstance(limit, int | float) or not 0 < limit < 2**63:
                raise ValueError(f"memory_limit must be a positive number of bytes, not {limit!r}")
            object.__setattr__(self, "memory_limit", int(limit))


@dataclass(frozen=True)
class Traced:
    """The problem takes the tensors that are `used`, and then a key if the capture is random."""

    capture: Capture
    problem: Problem
    used: tuple[int, ...]
    """Among the inputs of the capture's graph."""

    @property
    def plain_problem(self) -> Problem:
        """For a call with no mesh, whose results lie as they do in eager."""
        return replace(self.problem, is_plain=True, orders=self.capture.orders)


def pose(
    traced: Capture,
    tensors: Sequence[torch.Tensor],
    tiled: Mapping[int, Sharding],
    mesh: Mesh,
    options: Options,
) -> Traced:
    """`tensors` are for all the graph's inputs but the key. `tiled` holds the shardings of those
    that are not replicated, by their `id`."""
    graph = in_bfloat16(traced.graph) if options.in_bfloat16 else traced.graph
    read = graph.cone(graph.outputs + graph.assertions).inputs
    needed = {*read, *(graph.inputs[i] for i in traced.mutated)}
    used = tuple(index for index in range(len(tensors)) if graph.inputs[index] in needed)
    inputs, chosen = [graph.inputs[index] for index in used], [tensors[index] for index in used]
    shardings = [tiled.get(id(x)) or Sharding.replicated(tuple(x.shape)) for x in chosen]
    # One program serves all ranks, so it cannot depend on how one of them lays out its tile.
    strides = [
        None if mesh.size > 1 or id(x) in tiled or x.is_contiguous() else x.stride() for x in chosen
    ]
    if traced.random:
        # Ranks that were seeded apart still draw one mask.
        inputs.append(graph.inputs[-1])
        shardings.append(Sharding(()).with_partial(mesh_axes(mesh), "max"))
        strides.append(None)
    problem = Problem(
        replace(graph, inputs=tuple(inputs)).pruned(),
        tuple(shardings),
        tuple(strides),
        tuple(i for i, x in enumerate(chosen) if x.requires_grad and torch.is_grad_enabled()),
        tuple(map(used.index, traced.mutated)),
        options.strategy,
        options.memory_limit,
        held=options.held,
        idle=options.idle,
        has_local_shards=options.has_local_shards,
    )
    if tiling := options.tiling:
        long_dims = tuple(long_dims_of(x, tiling.least) for x in chosen) + ((),) * traced.random
        problem = replace(problem, tiling=tiling, long_dims=long_dims)
    return Traced(traced, problem, used)


def plain_placements(tensor: DTensor) -> tuple[Placement, ...]:
    """A DTensor is redistributed to these first, if it has others such as `Partial`."""
    return tuple(each if type(each) is Shard else Replicate() for each in tensor.placements)
