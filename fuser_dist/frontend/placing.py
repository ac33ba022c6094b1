"""`shard` and `DTensor.redistribute`, as one op that Dynamo's graph and ours can hold.

The op names its mesh by a number, and each axis's placement by the dimension that it splits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Place
from fuser_dist.ir.term import Term

NONE = -1
"""The number of the call's own mesh, and the dimension of an axis that splits none."""

_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("place(Tensor x, int mesh, int[] dims) -> Tensor")
_LIBRARY.impl("place", lambda x, mesh, dims: torch.empty_like(x), "Meta")

_NAMING = ("fuser_dist::place", "fuser_dist::retile")
_meshes: list[DeviceMesh] = []


def place(
    x: torch.Tensor, mesh: DeviceMesh | None, placements: Sequence[Placement]
) -> torch.Tensor:
    """Only a trace can run it."""
    if mesh is not None and len(placements) != mesh.ndim:
        raise ValueError(f"a mesh of {mesh.ndim} axes needs as many placements")
    dims = [dim_of(each, x.ndim) for each in placements]
    return torch.ops.fuser_dist.place(x, NONE if mesh is None else number_of(mesh), dims)


def meshes_named(nodes: Iterable[fx.Node]) -> list[DeviceMesh]:
    """By these nodes of Dynamo's graph, or within the graphs that they hold."""
    found = []
    for node in nodes:
        if getattr(node.target, "_qualified_op_name", None) in _NAMING and node.args[1] != NONE:
            found.append(_meshes[node.args[1]])  # type: ignore[index]
        elif node.op == "get_attr":
            held = getattr(node.graph.owning_module, str(node.target), None)
            found += meshes_named(held.graph.nodes) if isinstance(held, fx.GraphModule) else []
    return found


def redistribution_as_placing(is_own: Callable[[Any, Any], bool]) -> AbstractContextManager[Any]:
    """Within a graph Dynamo sees no DTensors, whose method this would be. `is_own` takes the tracer
    and the operands, and says where it does."""
    variables: Any = torch._dynamo.variables
    call_method = variables.TensorVariable.call_method

    def call(self: Any, tracer: Any, name: str, arguments: Any, keywords: Any) -> Any:
        if name != "redistribute" or is_own(tracer, []):
            return call_method(self, tracer, name, arguments, keywords)
        function = variables.UserFunctionVariable(_redistribute)
        return function.call_function(tracer, [self, *arguments], keywords)

    return mock.patch.object(variables.TensorVariable, "call_method", call)


def _redistribute(
    x: torch.Tensor,
    device_mesh: DeviceMesh | None = None,
    placements: Sequence[Placement] = (),
    *,
    async_op: bool = False,
) -> torch.Tensor:
    return place(x, device_mesh, placements)


def dim_of(placement: Placement, ndim: int) -> int:
    if isinstance(placement, Replicate):
        return NONE
    if not isinstance(placement, Shard):
        raise ValueError(f"a value is placed by Shard and Replicate, not by {placement}")
    if not -ndim <= placement.dim < ndim:
        raise ValueError(f"a tensor of {ndim} dimensions cannot be placed as {placement}")
    return placement.dim % ndim


def number_of(mesh: DeviceMesh) -> int:
    mesh = getattr(mesh, "real_obj", mesh)  # Dynamo may have wrapped it.
    if mesh not in _meshes:
        _meshes.append(mesh)
    return _meshes.index(mesh)


# Dynamo calls it while tracing, and guards the mesh.
number_of._dynamo_marked_constant = True  # type: ignore[attr-defined]


@translates("fuser_dist::place", computes=False)
def _place(call: Call, x: Term, _: int, dims: Sequence[int]) -> Value:
    op = Place(tuple(None if dim == NONE else dim for dim in dims))
    return call.build.emit(op, [x.value], x.value.type, x.value.name)
