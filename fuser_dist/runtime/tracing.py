"""From a call of a function to the compiler's problem."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard

from fuser_dist.errors import Unsupported
from fuser_dist.frontend.capture import Capture, capture
from fuser_dist.frontend.surroundings import Surroundings
from fuser_dist.frontend.trace import pytree
from fuser_dist.problem import Problem
from fuser_dist.sharding.contraction import STRATEGIES
from fuser_dist.sharding.sharding import Sharding, mesh_axes
from host_ir import Mesh

TRANSPORTS = ("auto", "symmetric")


@dataclass(frozen=True)
class Options:
    strategy: str = "auto"
    memory_limit: int | None = None
    transport: str = "auto"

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


class Invocation:
    """A function with its arguments, and the distinct tensors that either refers to."""

    def __init__(
        self,
        function: Callable[..., Any],
        surroundings: Surroundings,
        arguments: tuple[Any, ...],
        keywords: dict[str, Any],
    ) -> None:
        self.function, self.surroundings = function, surroundings
        self.arguments, self.keywords = arguments, keywords
        self.given = Surroundings((arguments, keywords) if keywords else arguments)
        own = {id(x): index for index, x in enumerate(self.given.tensors)}
        self.repeats = tuple(own.get(id(x)) for x in surroundings.tensors)
        self.tensors = self.given.tensors + [x for x in surroundings.tensors if id(x) not in own]

    def trace(self, device: torch.device) -> Capture:
        def call(fakes: Sequence[torch.Tensor]) -> Any:
            swapped = dict(zip(map(id, self.tensors), fakes, strict=True))
            arguments, keywords = pytree.tree_map_only(
                torch.Tensor, lambda x: swapped.get(id(x), x), (self.arguments, self.keywords)
            )
            return self.function(*arguments, **keywords)

        names = self._names()
        named = [names[id(x)] for x in self.tensors]
        return capture(call, self.tensors, named, self.surroundings, device)

    def _names(self) -> dict[int, str]:
        function = self.function.forward if isinstance(self.function, nn.Module) else self.function
        parameters = (
            inspect.signature(function).parameters
            if inspect.isfunction(getattr(function, "__func__", function))
            else ()
        )
        given = Surroundings(dict(zip(parameters, self.arguments, strict=False)) | self.keywords)
        names = dict.fromkeys(map(id, self.tensors), "argument")
        for found in (self.surroundings, given):
            pairs = zip(found.tensors, found.names, strict=True)
            names |= {id(x): name.strip(".") or "argument" for x, name in pairs}
        return names


@dataclass(frozen=True)
class Traced:
    """The problem takes the tensors that are `used`, and then a key if the capture is random."""

    capture: Capture
    problem: Problem
    used: tuple[int, ...]
    """Among the invocation's tensors, followed by the capture's constants."""


def pose(
    traced: Capture,
    tensors: Sequence[torch.Tensor],
    tiled: Mapping[int, Sharding],
    mesh: Mesh,
    options: Options,
) -> Traced:
    """`tiled` holds the shardings of those that are not replicated, by their `id`."""
    graph, tensors = traced.graph, [*tensors, *traced.constants]
    read = graph.cone(graph.outputs + graph.assertions).inputs
    needed = {*read, *(graph.inputs[i] for i in traced.mutated)}
    used = tuple(index for index in range(len(tensors)) if graph.inputs[index] in needed)
    inputs, chosen = [graph.inputs[index] for index in used], [tensors[index] for index in used]
    for value, tensor in zip(inputs, chosen, strict=True):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise Unsupported(f"{value.name} is not a dense tensor")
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
    )
    return Traced(traced, problem, used)


def plain_placements(tensor: DTensor) -> tuple[Placement, ...]:
    """A DTensor is redistributed to these first, if it has others such as `Partial`."""
    return tuple(each if type(each) is Shard else Replicate() for each in tensor.placements)
