"""Compiles a call for a machine that is not at hand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import Placement

from fuser_dist.frontend.surroundings import Surroundings
from fuser_dist.runtime.signature import common_device
from fuser_dist.runtime.tracing import Invocation, Options, Traced, pose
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

    The tensors may be on the meta device.
    """
    invocation = Invocation(function, Surroundings(function), tuple(arguments), {})
    device = common_device([x for x in invocation.tensors if not x.is_meta])
    capture = invocation.trace(device)
    tiled = {
        id(x): from_placements(tuple(x.shape), each, mesh)
        for x, each in zip(arguments, placements, strict=True)
        if each
    }
    traced = pose(capture, invocation.tensors, tiled, mesh, options)
    known = [*invocation.tensors, *capture.constants]
    return traced, [known[index] for index in traced.used]
