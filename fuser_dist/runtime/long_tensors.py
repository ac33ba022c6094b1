"""What a call knows of the long dimensions of its tensors: see `transforms.tiling`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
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


def has_long_extent(operands: Iterable[Any], least: int) -> bool:
    """Among the shapes of an op's tensors, and its numbers."""
    extents = (n for x in operands for n in (x.shape if isinstance(x, torch.Tensor) else [x]))
    return any(type(extent) is int and extent >= least for extent in extents)


def gives_quadratic(
    function: Callable[..., Any], arguments: Any, keywords: Any, least: int
) -> bool:
    """Whether an op on plain tensors makes a larger one, with two long dimensions or a wide one."""
    leaves, structure = pytree.tree_flatten((arguments, keywords))
    return _gives_quadratic(function, tuple(map(_described, leaves)), _Structure(structure), least)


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


class _Blank(tuple[torch.Size, torch.dtype]):
    """A tensor without its values."""


class _Slice(tuple[Any, Any, Any]):
    """Slices have no hash before Python 3.12."""


class _Structure:
    def __init__(self, structure: Any) -> None:
        self.structure, self._text = structure, repr(structure)

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Structure) and self._text == other._text


def _described(leaf: Any) -> Hashable:
    """Without what cannot bear on a shape, or cannot be told by its hash."""
    if isinstance(leaf, torch.Tensor):
        return _Blank((leaf.shape, leaf.dtype))
    if isinstance(leaf, slice):
        return _Slice(map(_described, (leaf.start, leaf.stop, leaf.step)))
    if isinstance(leaf, torch.device):
        return torch.device("meta")
    is_plain = isinstance(leaf, int | str | torch.dtype | None | type(...))
    return leaf if is_plain else 1.0 if isinstance(leaf, float) else object


@lru_cache(4096)
def _gives_quadratic(
    function: Callable[..., Any], leaves: tuple[Any, ...], structure: _Structure, least: int
) -> bool:
    def restored(leaf: Any) -> Any:
        if isinstance(leaf, _Blank):
            return torch.empty(leaf[0], dtype=leaf[1], device="meta")
        return slice(*map(restored, leaf)) if isinstance(leaf, _Slice) else leaf

    if object in leaves:
        return False
    arguments, keywords = pytree.tree_unflatten(map(restored, leaves), structure.structure)
    keywords |= {"device": "meta"} if "device" in keywords else {}
    try:
        with torch.device("meta"):
            results = pytree.tree_leaves(function(*arguments, **keywords))
    except Exception:
        return False  # It needs values, or is about to raise eager's error.
    largest = max((leaf[0].numel() for leaf in leaves if isinstance(leaf, _Blank)), default=0)
    made = (x for x in results if isinstance(x, torch.Tensor) and x.numel() > largest)
    longs = ((x.shape, [dim for dim, n in enumerate(x.shape) if n >= least]) for x in made)
    return any(len(dims) >= 2 or (dims and is_wide(shape, dims[0])) for shape, dims in longs)
