"""Views, copies and casts."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Shape, Value
from fuser_dist.ir.ops import CustomGradient, Detach, Rearrange, Reshape, Slice
from fuser_dist.ir.ops.views import resized
from fuser_dist.ir.term import Scalar, Term

_SHARING_MEMORY = (Detach, Rearrange, Reshape, Slice)


@translates("alias contiguous lift_fresh lift_fresh_copy resolve_conj resolve_neg", computes=False)
@translates("expand expand_as broadcast_to", computes=False)
def same(call: Call, x: Term, *_: Any) -> Term:
    return x


@translates("clone", computes=False)
def clone(call: Call, x: Term) -> Term:
    """Backward must not read an argument in its copy's place, as the caller may then change it."""
    base = x.value
    while (node := call.build.producers.get(base)) and isinstance(node.op, _SHARING_MEMORY):
        base = node.operands[0]
    is_asked = call.likes[1].get("memory_format") not in (None, torch.preserve_format)
    is_reordering = is_asked and call.likes[0][0].stride() != call.results[0].stride()
    return x.apply("copy") if torch.is_grad_enabled() and not node and not is_reordering else x


@translates("to _to_copy type_as", computes=False)
def convert(call: Call, x: Term, *_: Any) -> Term | None:
    return x if x.dtype.is_complex == call.dtype.is_complex else None


@translates("copy", computes=False)
def copy(call: Call, target: Term, source: Term, *_: Any) -> Term | None:
    # Leading extents of 1 are dropped, as in an assignment.
    extra = range(max(source.ndim - target.ndim, 0))
    return convert(call, call.term(call.build.squeeze(source.value, extra)))


@translates("detach", computes=False)
def detach(call: Call, x: Term) -> Term:
    return x.detach()


@translates(
    "view.default _unsafe_view reshape view_as reshape_as flatten unflatten", computes=False
)
def reshape(call: Call, x: Term, *_: Any) -> Value:
    return call.build.reshape(x.value, call.shape)


@translates("unsqueeze", computes=False)
def unsqueeze(call: Call, x: Term, dim: int) -> Value:
    return call.build.unsqueeze(x.value, [dim % (x.ndim + 1)])


@translates("squeeze", computes=False)
def squeeze(call: Call, x: Term, dims: int | Sequence[int] | None = None) -> Value:
    named = range(x.ndim) if dims is None else [dims] if isinstance(dims, int) else dims
    ones = [dim % x.ndim for dim in named if x.ndim and x.shape[dim] == 1]
    return call.build.squeeze(x.value, ones)


@translates("permute", computes=False)
def permute(call: Call, x: Term, dims: Sequence[int]) -> Value:
    return call.build.rearrange(x.value, [dim % x.ndim for dim in dims])


@translates("transpose t", computes=False)
def transpose(call: Call, x: Term, first: int = 0, second: int = -1) -> Value:
    dims = list(range(x.ndim))
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return call.build.rearrange(x.value, dims)


@translates("slice", computes=False)
def slice_(call: Call, x: Term, dim: int, start: int | None, stop: int | None, step: int) -> Value:
    return call.build.slice(x.value, dim % x.ndim, *slice(start, stop, step).indices(x.shape[dim]))


@translates("select", computes=False)
def select(call: Call, x: Term, dim: int, index: int) -> Value:
    dim, index = dim % x.ndim, index % x.shape[dim]
    return call.build.squeeze(call.build.slice(x.value, dim, index, index + 1), [dim])


@translates("split split_with_sizes chunk unsafe_split unsafe_chunk", computes=False)
def split(call: Call, x: Term, _: Any, dim: int) -> list[Value]:
    ends = itertools.accumulate((part.shape[dim] for part in call.results), initial=0)
    return [call.build.slice(x.value, dim % x.ndim, *span) for span in itertools.pairwise(ends)]


@translates("unbind", computes=False)
def unbind(call: Call, x: Term, dim: int) -> list[Value]:
    return [select(call, x, dim, index) for index in range(x.shape[dim])]


@translates("cat concat concatenate", computes=False)
def concatenate(call: Call, parts: Sequence[Term], dim: int) -> Value:
    # Torch skips empty vectors, whatever the others' shape.
    values = [part.to(call.dtype).value for part in parts if part.ndim == len(call.shape)]
    return call.build.concat(values, dim % len(call.shape))


@translates("stack", computes=False)
def stack(call: Call, parts: Sequence[Term], dim: int) -> Value:
    return concatenate(call, [call.term(unsqueeze(call, part, dim)) for part in parts], dim)


@translates("repeat", computes=False)
def repeat(call: Call, x: Term, counts: Sequence[int]) -> Value:
    build = call.build
    value = build.unsqueeze(x.value, range(len(counts) - x.ndim))
    for dim, count in enumerate(counts):
        if count != 1:
            copies = build.unsqueeze(value, [dim])
            copies = build.broadcast(copies, resized(copies.shape, dim, count))
            value = build.reshape(copies, resized(value.shape, dim, call.shape[dim]))
    return value


@translates("constant_pad_nd")
def pad(call: Call, x: Term, widths: Sequence[int], fill: Scalar) -> Value:
    build, value = call.build, x.value
    for dim, before, after in zip(range(x.ndim)[::-1], widths[::2], widths[1::2], strict=False):
        value = build.slice(value, dim, max(-before, 0), value.shape[dim] + min(after, 0))
        first, last = (
            build.full(fill, x.dtype, resized(value.shape, dim, max(n, 0))) for n in (before, after)
        )
        value = build.concat([first, value, last], dim)
    return value


@translates("roll", computes=False)
def roll(call: Call, x: Term, shifts: Sequence[int], dims: Sequence[int]) -> Value | None:
    if not dims or 0 in x.shape:
        return None
    build, value = call.build, x.value
    for shift, dim in zip(shifts, (dim % x.ndim for dim in dims), strict=True):
        value = build.roll(value, dim, -shift % x.shape[dim])
    return value


def _triangle(call: Call, x: Term, diagonal: int, comparison: str) -> Term:
    rows, columns = x.shape[-2:]
    ends = call.term(call.build.iota((rows, 1))) + min(max(diagonal, -rows), columns)
    column = call.term(call.build.iota((columns,)))
    return column.apply(comparison, ends).where(x, call.tensor(0, x.dtype))


translates("tril")(lambda call, x, diagonal: _triangle(call, x, diagonal, "le"))
translates("triu")(lambda call, x, diagonal: _triangle(call, x, diagonal, "ge"))


@translates("diagonal", computes=False)
def diagonal(call: Call, x: Term, offset: int, first: int, second: int) -> Value:
    """A lookup, so that each rank reads only what its own tile has of it."""
    pair = [first % x.ndim, second % x.ndim]
    indices, dims = _on_diagonal(call, call.shape, offset, pair)
    return call.build.take(x.value, indices, dims)


def _on_diagonal(
    call: Call, shape: Shape, offset: int, pair: Sequence[int]
) -> tuple[list[Value], list[int | None]]:
    """A lookup's indices and dimensions, for diagonals of this shape in a pair of dimensions."""
    steps = call.term(call.build.iota(shape, len(shape) - 1))
    places = {pair[0]: steps + max(-offset, 0), pair[1]: steps + max(offset, 0)}
    batch = iter(range(len(shape) - 1))
    dims = [None if dim in pair else next(batch) for dim in range(len(shape) + 1)]
    return [places[dim].value for dim in sorted(pair)], dims


@translates("diag_embed", computes=False)
def diag_embed(call: Call, x: Term, offset: int, first: int, second: int) -> Value:
    pair = [first % len(call.shape), second % len(call.shape)]
    zeros = call.build.full(0, x.dtype, call.shape)
    return call.build.put(zeros, x.value, *_on_diagonal(call, x.shape, offset, pair))


@translates("as_strided.default", computes=False)
def as_strided(call: Call, memory: Term, shape: Shape, strides: Shape, offset: int) -> Value | None:
    """The importer gives it its operand's storage as a vector. An argument's may go on beyond."""
    last = offset + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    if 0 in shape or last >= memory.shape[0]:
        return None
    build, order = call.build, sorted(range(len(shape)), key=lambda dim: -strides[dim])
    if call.results[0].permute(order).is_contiguous():
        span = build.slice(memory.value, 0, offset, offset + math.prod(shape))
        block = build.reshape(span, tuple(shape[dim] for dim in order))
        return build.rearrange(block, map(order.index, range(len(shape))))
    places = call.term(build.full(offset, torch.int64, call.shape))
    for dim, stride in enumerate(strides):
        places += call.term(build.iota(call.shape, dim)) * stride
    return build.take(memory.value, [places.value], [None])


@translates("flip", computes=False)
def flip(call: Call, x: Term, dims: Sequence[int]) -> Value:
    if not x.ndim or not dims:
        return x.value
    flipping = _Flipping(tuple(sorted(dim % x.ndim for dim in dims)))
    flipped = flipping.of(call.build, x.value)
    return call.build.emit(CustomGradient(flipping), [flipped, x.value], flipped.type, flipped.name)


@dataclass(frozen=True)
class _Flipping:
    """It is its own gradient. That of its lookup would be an atomic scatter."""

    dims: tuple[int, ...]

    def of(self, build: Builder, x: Value) -> Value:
        mirrored = (x.shape[dim] - 1 - Term(build, build.iota(x.shape, dim)) for dim in self.dims)
        kept = [None if dim in self.dims else dim for dim in range(x.ndim)]
        return build.take(x, [each.value for each in mirrored], kept)

    def __call__(
        self, build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
    ) -> Sequence[Value | None]:
        return [cotangents[0] and self.of(build, cotangents[0])]
