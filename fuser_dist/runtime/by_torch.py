"""Runs an op that no graph can hold, such as one that reads values, on whole tensors."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.errors import GatherWarning, Unsupported
from fuser_dist.explain.units import format_bytes
from fuser_dist.frontend.dynamo import Break
from fuser_dist.frontend.trace import (
    HigherOrderOperator,
    is_transformed,
    outside_transforms,
    pytree,
)
from fuser_dist.frontend.wholes import ON_THE_OBJECT
from fuser_dist.ir.graph import Source, TensorType
from fuser_dist.runtime.invocation import Invocation
from fuser_dist.runtime.signature import common_mesh
from fuser_dist.runtime.tiled_views import share_write_

LARGE = 1 << 20
"""The bytes from which gathering a tiled tensor is worth a warning."""

CHANGES_MEMORY = {"resize_", "resize_as_", "set_"}
_UPDATES = {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow"}
_UPDATES |= {"iand", "ior", "ixor", "ilshift", "irshift"}


def run_by_torch(
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    why: Break,
    invocation: Invocation,
) -> Any:
    if name == "_lower_version_count_by_1" and arguments[0].is_inference():
        return arguments[0]  # Dynamo ends an assignment to `data` so, but this one has no count.
    result = _run_on_wholes(function, name, arguments, keywords, why, invocation)
    for target in _written(name, arguments, keywords) if name not in ON_THE_OBJECT else ():
        share_write(target, why.source, invocation)
    return result


def share_write(target: torch.Tensor, source: Source | None, invocation: Invocation) -> None:
    """With the tensors that share its memory in eager, but are copies here."""
    if not (sharing := invocation.tiled_views.sharing(target)):
        return
    (_, *others), aliases = zip(*sharing, strict=True)
    is_trained = torch.is_grad_enabled() and any(x.requires_grad for x in (target, *others))
    if is_trained or any(None in alias.views for alias in aliases):
        raise Unsupported(
            f"a tensor is updated in place at {source}, but it shares memory with another tiled "
            "tensor across a graph break, and that one would not follow. Clone the view, or update "
            "it before the break; explain shows where that is."
        )
    why = Break("torch copies a write", "a view of a tiled tensor has outlived its graph", source)
    _run_on_wholes(share_write_, "share_write_", (others, target, *aliases), {}, why, invocation)


def _run_on_wholes(
    function: Callable[..., Any],
    name: str,
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
    why: Break,
    invocation: Invocation,
) -> Any:
    leaves = pytree.tree_leaves((arguments, keywords))
    tiled = {id(x): x for x in leaves if isinstance(x, DTensor)}
    written = _written(name, arguments, keywords)
    if name in ON_THE_OBJECT and isinstance(arguments[0], DTensor):
        if name in CHANGES_MEMORY:
            raise Unsupported(f"{name} cannot change a tiled tensor's memory, at {why.source}")
        tiled = {}
    mesh = common_mesh(tiled.values())
    gathered = [x for x in tiled.values() if not all(p.is_replicate() for p in x.placements)]
    if gathered and mesh and mesh.size() > 1:
        why = _report(why, gathered)
    is_alone = mesh is None or mesh.size() == 1
    only_reads = is_alone and not written and name not in ON_THE_OBJECT
    invocation.runs_in_torch(why, only_reads)
    if mesh is None:
        return function(*arguments, **keywords)

    # A user's own gradient rule may write to any of its operands.
    may_write = leaves if isinstance(function, HigherOrderOperator) else written
    with outside_transforms():
        wholes = {key: x.to_local() if is_alone else x.full_tensor() for key, x in tiled.items()}
        wholes |= {id(x): wholes[id(x)].clone() for x in may_write if isinstance(x, DTensor)}
    versions = {key: x._version for key, x in wholes.items() if not x.is_inference()}
    arguments, keywords = pytree.tree_map_only(
        DTensor, lambda x: wholes[id(x)], (arguments, keywords)
    )
    result = function(*arguments, **keywords)
    changed = {key for key, version in versions.items() if wholes[key]._version != version}
    targets = [x for key, x in tiled.items() if key in changed.union(map(id, written))]
    with outside_transforms():
        for target in targets:
            if wholes[id(target)].shape != target.shape:
                raise Unsupported(f"{name} cannot change a tiled tensor's shape, at {why.source}")
            new = DTensor.from_local(wholes[id(target)], mesh)
            target.copy_(new.redistribute(placements=target.placements))
    originals = {id(x): x for x in written} | {id(wholes[id(x)]): x for x in targets}

    def returned(x: torch.Tensor) -> torch.Tensor:
        if id(x) in originals:
            return originals[id(x)]
        return x if invocation.options.tiling or is_transformed() else _replicated(x, mesh)

    return pytree.tree_map_only(torch.Tensor, returned, result)


def _written(name: str, arguments: Sequence[Any], keywords: Mapping[str, Any]) -> list[Any]:
    name = name.partition(".")[0]
    is_in_place = (name.endswith("_") and not name.endswith("__")) or name.strip("_") in _UPDATES
    targets = [arguments[:1] if is_in_place or keywords.get("inplace") else (), keywords.get("out")]
    return [x for x in pytree.tree_leaves(targets) if isinstance(x, torch.Tensor)]


def _report(why: Break, gathered: Sequence[DTensor]) -> Break:
    types = [TensorType(tuple(x.shape), x.dtype) for x in gathered]
    size = sum(each.nbytes for each in types)
    cost = f"every rank gathers {', '.join(map(str, types))}, {format_bytes(size)}"
    why = replace(why, reason=f"{why.reason}, so {cost}")
    if size >= LARGE:
        warnings.warn(str(why), GatherWarning, stacklevel=1)
    return why


def _replicated(tensor: torch.Tensor, mesh: DeviceMesh) -> torch.Tensor:
    is_on_mesh = tensor.device.type == mesh.device_type and tensor.layout is torch.strided
    return DTensor.from_local(tensor, mesh) if is_on_mesh else tensor
