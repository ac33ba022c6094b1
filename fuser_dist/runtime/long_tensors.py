"""What a call knows of the long dimensions of its tensors: see `transforms.tiling`."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fuser_dist.explain.units import format_bytes
from fuser_dist.frontend.trace import pytree
from fuser_dist.pipeline import Compilation
from fuser_dist.sharding.tiles import is_view, sharding_of
from fuser_dist.transforms.tiling import is_wide

LARGEST_WEIGHT = 64 << 20
"""Bytes. A smaller value with two large extents may just be a cast of a weight."""

_SEQUENCES = frozenset({tuple, list, torch.Size})
_CONSTANTS = (int, str, torch.dtype, type(None), type(...))

Description = tuple[Any, ...]


def long_dims_of(argument: Any, least: int) -> tuple[int, ...]:
    """A weight has none. A plain tensor has one at most, or it would have been tiled."""
    if not isinstance(argument, torch.Tensor) or isinstance(argument, nn.Parameter):
        return ()
    long = [dim for dim, extent in enumerate(argument.shape) if extent >= least]
    if not isinstance(argument, DTensor):
        return tuple(long[:1])
    split = [each.dim for each in argument.placements[-2:] if hasattr(each, "dim")]
    others = [dim for dim in long if dim > min(split, default=-1)]
    return tuple(sorted(list(dict.fromkeys(split + others))[:2]))


def gives_quadratic(
    function: Callable[..., Any], arguments: Any, keywords: Any, least: int
) -> bool:
    """Whether an op on plain tensors makes a larger one, with two long dimensions or a wide one."""
    named = _described(tuple(keywords.items())) if keywords else (tuple,)
    return _gives_quadratic(function, _described(arguments), named, least)


def warning_of_wholes(compilation: Compilation) -> str | None:
    """Of the largest quadratic value that a rank holds whole, if no tile is as large.

    A small one, such as attention's bias, is gathered as a matter of course.
    """
    tiling, machine = compilation.sharded.problem.tiling, compilation.sharded.machine
    if not tiling or machine.mesh.size == 1:
        return None
    made = (node for node in compilation.forward.segments.nodes if not is_view(node))
    wholes = [
        (x.type.nbytes, str(x.type), node.source)
        for node in made
        for x in node.results
        if not sharding_of(x).axes and sum(extent >= tiling.least for extent in x.shape) >= 2
    ]
    size, type, source = max(wholes, key=lambda each: each[0], default=(0, "", None))
    tiles = (x for x in compilation.forward.segments.values if sharding_of(x).axes)
    if size < max([LARGEST_WEIGHT, *(x.type.nbytes for x in tiles)]):
        return None
    return f"every rank holds the whole of a {type}, {format_bytes(size)}, at {source}"


def _described(operand: Any) -> Description:
    """Its type, and what of it can bear on a shape.

    This runs for each op of a sampling loop, where torch's pytrees take longer than the op.
    """
    kind = type(operand)
    if kind in _SEQUENCES:
        return kind, *map(_described, operand)
    if isinstance(operand, torch.Tensor):
        return torch.Tensor, operand.shape, operand.dtype
    if isinstance(operand, _CONSTANTS):
        return kind, operand
    if isinstance(operand, float):
        return float, 1.0
    if kind is slice:
        return slice, *map(_described, (operand.start, operand.stop, operand.step))
    return (torch.device, torch.device("meta")) if kind is torch.device else (object, None)


def _restored(description: Description, leaves: list[Any]) -> Any:
    """With tensors on the meta device. It adds each leaf's description to `leaves`."""
    kind, *parts = description
    if kind in _SEQUENCES or kind is slice:
        items = [_restored(part, leaves) for part in parts]
        return slice(*items) if kind is slice else kind(items)
    leaves.append(description)
    if kind is torch.Tensor:
        return torch.empty(parts[0], dtype=parts[1], device="meta")
    return parts[0]


@lru_cache(4096)
def _gives_quadratic(
    function: Callable[..., Any], positional: Description, named: Description, least: int
) -> bool:
    leaves: list[Description] = []
    arguments, keywords = _restored(positional, leaves), dict(_restored(named, leaves))
    shapes = [leaf[1] for leaf in leaves if leaf[0] is torch.Tensor]
    extents = itertools.chain(*shapes, (leaf[1] for leaf in leaves if leaf[0] is int))
    if max(extents, default=0) < least or any(leaf[0] is object for leaf in leaves):
        return False
    keywords |= {"device": "meta"} if "device" in keywords else {}
    try:
        with torch.device("meta"):
            results = pytree.tree_leaves(function(*arguments, **keywords))
    except Exception:
        return False  # It needs values, or is about to raise eager's error.
    largest = max(map(math.prod, shapes), default=0)
    made = (x for x in results if isinstance(x, torch.Tensor) and x.numel() > largest)
    longs = ((x.shape, [dim for dim, n in enumerate(x.shape) if n >= least]) for x in made)
    return any(len(dims) >= 2 or (dims and is_wide(shape, dims[0])) for shape, dims in longs)
