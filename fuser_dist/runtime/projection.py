"""Compiles a call for a machine that is not at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from fuser_dist.frontend.capture import capture
from fuser_dist.frontend.trace import Trace, pytree
from fuser_dist.runtime.signature import common_device, named_tensors
from fuser_dist.runtime.tracing import Options, Traced, pose
from fuser_dist.sharding.placements import from_placements
from host_ir import Mesh


def project(
    function: Callable[..., Any],
    arguments: Sequence[Any],
    placements: Sequence[Sequence[Placement] | None],
    mesh: Mesh,
    options: Options,
) -> tuple[Traced, list[torch.Tensor]]:
    """The problem of a call on whole tensors, were they placed so, and the tensors that it takes.

    The tensors may be on the meta device. The function is run on fake ones, without Dynamo, so it
    must be pure and read no tensor's values.
    """
    named = {id(x): (name, x) for name, x in named_tensors(function, arguments, {})}
    names, tensors = [name for name, _ in named.values()], [x for _, x in named.values()]

    def call(trace: Trace, fakes: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        trace.stand_in(tensors, fakes)
        returned = function(*pytree.tree_map_only(torch.Tensor, trace.constant, arguments))
        return [x for x in pytree.tree_leaves(returned) if isinstance(x, torch.Tensor)]

    device = common_device(x for x in tensors if not x.is_meta)
    captured = capture(call, tensors, names, device, on_mesh=mesh.size > 1)
    tiled = {
        id(x): from_placements(tuple(x.shape), each, mesh)
        for x, each in zip(arguments, placements, strict=True)
        if each
    }
    known = [*tensors, *captured.constants]
    traced = pose(captured, known, tiled, mesh, options)
    return traced, [known[index] for index in traced.used]
