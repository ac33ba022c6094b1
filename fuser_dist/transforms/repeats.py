"""Takes a value that is a broadcast back to its distinct elements."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Node, Shape, Value
from fuser_dist.ir.ops import Rearrange


def repeated_dims(producers: Mapping[Value, Node], values: Iterable[Value]) -> set[int]:
    """Those along which all these values, of one shape, are broadcasts."""
    found: list[set[int]] = []
    for value in values:
        view = producers.get(value)
        dims = view.op.dims if view and isinstance(view.op, Rearrange) else ()
        found.append({place for place, dim in enumerate(dims) if dim is None})
    return set.intersection(*found)


def without_repeats(build: Builder, x: Value, dims: Collection[int]) -> Value:
    """`dims` are among its `repeated_dims`."""
    if not dims:
        return x
    view = build.producers[x]
    assert isinstance(view.op, Rearrange)
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    sources, shape = [view.op.dims[dim] for dim in kept], tuple(x.shape[dim] for dim in kept)
    return build.rearrange(view.operands[0], sources, shape)


def with_repeats(build: Builder, x: Value, dims: Collection[int], shape: Shape) -> Value:
    """The inverse: `x` is broadcast along these dimensions of `shape`."""
    own = iter(range(x.ndim))
    return build.rearrange(
        x, [None if dim in dims else next(own) for dim in range(len(shape))], shape
    )
