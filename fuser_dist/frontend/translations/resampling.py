"""Ops that read each pixel from a few others: padding with an image's pixels, interpolation and
unfolding.

They are lookups at computed positions, and most of their gradients are atomic scatters, as ATen's
are.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial, reduce

import numpy
import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.images import has_whole_planes
from fuser_dist.frontend.translations.indexing import Places
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Shape, Value
from fuser_dist.ir.ops import CustomGradient
from fuser_dist.ir.term import Term


def _positions(call: Call, dim: int) -> Term:
    """Along a dimension of the result, which counts from the end. 32 bits take half as long."""
    positions = call.term(call.build.iota((call.shape[dim], *[1] * (-dim - 1))))
    return positions.to(torch.int32) if call.shape[dim] < 2**30 else positions


def pixels_at(x: Term, positions: Mapping[int, Term]) -> Term:
    return Places.at(x, {x.ndim + dim: positions[dim] for dim in sorted(positions)}).take()


def clamped(position: Term, extent: int) -> Term:
    return position.apply("maximum", 0).apply("minimum", extent - 1)


def window_numbers(call: Call, dim: int, count: int, window: int) -> tuple[Term, Term]:
    """Along a side, which counts from the end, each window's and each of its pixels'. They lie in
    [a window's rows, its columns, the windows' rows, their columns]."""
    windows, within = (count, *[1] * (-dim - 1)), (window, *[1] * (1 - dim))
    return call.term(call.build.iota(windows)), call.term(call.build.iota(within))


def _mirrored(position: Term, extent: int) -> Term:
    return extent - 1 - (extent - 1 - position.apply("abs")).apply("abs")


def _pad(is_mirror: bool, call: Call, x: Term, widths: Sequence[int]) -> Term | None:
    if not has_whole_planes(call) or min(widths) < 0:
        return None
    inside = _mirrored if is_mirror else clamped
    befores = tuple(zip(range(-1, -x.ndim, -1), widths[::2], strict=False))
    padded = pixels_at(x, {d: inside(_positions(call, d) - n, x.shape[d]) for d, n in befores})
    if not is_mirror or any(call.shape[dim] + 2 > 2 * x.shape[dim] for dim, _ in befores):
        return padded
    op = CustomGradient(_Unmirroring(befores))
    return call.term(call.build.emit(op, [padded.value, x.value], padded.value.type, "padded"))


@dataclass(frozen=True)
class _Unmirroring:
    """The gradient of a reflecting pad in which no pixel is mirrored at both ends of a side. Each
    gets its own cotangent and those of its mirror images."""

    befores: tuple[tuple[int, int], ...]
    """Each padded dimension, counted from the end, and the padding before it."""

    def __call__(
        self, build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
    ) -> Sequence[Value | None]:
        (g,), x = cotangents, operands[1]
        assert g is not None
        choices = itertools.product((False, True), repeat=len(self.befores))
        first, *others = (self._image(Term(build, g), x.shape, each) for each in choices)
        return [sum(others, first).to(x.dtype).value]

    def _image(self, g: Term, shape: Shape, are_mirrored: Sequence[bool]) -> Term:
        """Of each pixel along some of the sides, or zero if it has none."""
        build, places, conditions = g.build, dict[int, Term](), list[Term]()
        for (dim, before), is_mirrored in zip(self.befores, are_mirrored, strict=True):
            if not is_mirrored:
                g = Term(build, build.slice(g.value, g.ndim + dim, before, before + shape[dim]))
                continue
            pixel = Term(build, build.iota((shape[dim], *[1] * (-dim - 1))))
            place = (pixel <= before).where(before - pixel, before + 2 * (shape[dim] - 1) - pixel)
            conditions.append((place < g.shape[dim]) & place.apply("ne", before + pixel))
            places[dim] = clamped(place, g.shape[dim])
        if places:
            kept = [None if dim - g.ndim in places else dim for dim in range(g.ndim)]
            indices = [build.broadcast(places[dim].value, shape) for dim in sorted(places)]
            image = Term(build, build.take(g.value, indices, kept))
            g = reduce(operator.and_, conditions).where(image, 0)
        return g.to(widened(g.dtype))


translates("reflection_pad1d reflection_pad2d reflection_pad3d")(partial(_pad, True))
translates("replication_pad1d replication_pad2d replication_pad3d")(partial(_pad, False))


@translates("upsample_nearest2d.default")
def resize(call: Call, x: Term, size: Sequence[int], *scales: float | None) -> Term | Value | None:
    """Each pixel is a copy of the nearest. By whole factors, that is a broadcast."""
    sides = list(zip(x.shape[-2:], size, strict=True))
    if not all(_is_nearest_exact(*side, scale) for side, scale in zip(sides, scales, strict=True)):
        return None
    if all(new % old == 0 for old, new in sides):
        build, split = call.build, [n for old, new in sides for n in (old, new // old)]
        copies = build.unsqueeze(x.value, [x.ndim - 1, x.ndim + 1])
        return build.reshape(build.broadcast(copies, (*x.shape[:-2], *split)), call.shape)
    if not has_whole_planes(call) or max(map(math.prod, sides)) >= 2**31:
        return None
    sources = {
        dim: (_positions(call, dim) * old).apply("floor_divide", new)
        for dim, (old, new) in zip((-2, -1), sides, strict=True)
    }
    return pixels_at(x, sources)


def _source_step(old: int, new: int, scale: float | None) -> float:
    """How far a resized side's neighbouring pixels lie apart in the source."""
    return 1 / scale if scale and scale > 0 else old / new


def _is_nearest_exact(old: int, new: int, scale: float | None) -> bool:
    """Whether ATen, which computes in floats, finds the same source pixels as integers do."""
    step, positions = _source_step(old, new, scale), numpy.arange(new)
    in_float = positions.astype(numpy.float32) * numpy.float32(step)
    in_double = (positions * step).astype(numpy.float32)
    exact = positions * old // new
    return all(numpy.array_equal(each.astype(int), exact) for each in (in_float, in_double))


@translates("upsample_linear1d.default upsample_bilinear2d.default")
def interpolate(
    call: Call, x: Term, size: Sequence[int], align_corners: bool, *scales: float | None
) -> Term | None:
    """One side at a time, so that the gradient takes two atomics for a pixel and not four."""
    # A side that keeps its length is copied on some devices, whatever its scale.
    if not has_whole_planes(call) or any(map(operator.eq, x.shape[2:], size)):
        return None
    build, wide = call.build, widened(x.dtype)
    for dim, count, scale in reversed(list(zip(range(2, x.ndim), size, scales, strict=True))):
        extent, own = x.shape[dim], call.term(build.iota((count,))).to(wide)
        if align_corners:
            source = own * ((extent - 1) / max(count - 1, 1))
        else:
            step = _source_step(extent, count, scale)
            source = ((own + 0.5) * step - 0.5).apply("maximum", 0)
        # A new dimension of two runs over each pixel's neighbours on this side.
        first, is_second = source.apply("floor"), call.term(build.iota((2, 1)))
        share = (is_second > 0).where(source - first, 1 - (source - first))
        pairs = Places.at(x, {dim: clamped(first.to(torch.int64) + is_second, extent)}).take()
        shares = call.term(build.unsqueeze(share.value, range(2, x.ndim - dim + 1)))
        x = call.term(build.reduce("sum", (pairs.to(wide) * shares).value, [dim]))
    return x


@translates("im2col", computes=False)
def unfold(
    call: Call,
    x: Term,
    window: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value | None:
    """For each channel and each place within a window, that pixel of all the windows."""
    if not has_whole_planes(call):
        return None
    positions, are_inside = dict[int, Term](), list[Term]()
    for dim in (-2, -1):
        span = dilation[dim] * (window[dim] - 1) + 1
        count = (x.shape[dim] + 2 * padding[dim] - span) // stride[dim] + 1
        start, within = window_numbers(call, dim, count, window[dim])
        position = start * stride[dim] - padding[dim] + within * dilation[dim]
        positions[dim] = clamped(position, x.shape[dim])
        are_inside.append(positions[dim].apply("eq", position))
    pixels = pixels_at(x, positions)
    if any(padding):
        pixels = (are_inside[0] & are_inside[1]).where(pixels, call.tensor(0, x.dtype))
    return call.build.reshape(pixels.value, call.shape)
