"""Pooling of images. Windows that cover an image once are a reduction, and small ones that slide
are sums or maxima of slices. Wider ones are maxima of lookups. ATen takes the rest."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.images import has_whole_planes, is_whole_image
from fuser_dist.frontend.translations.reductions import winner_among, with_argument
from fuser_dist.frontend.translations.resampling import clamped, pixels_at, window_numbers
from fuser_dist.frontend.translations.shapes import pad
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Value
from fuser_dist.ir.term import Term

_WIDEST_SLIDING = 3
_LARGEST_LOOKED_UP = 49
"""The pixels of a window."""


@dataclass(frozen=True)
class Side:
    """The windows along one side of an image."""

    extent: int
    count: int
    window: int
    stride: int
    padding: int

    @property
    def reach(self) -> int:
        """How many strides a window touches."""
        return -(-self.window // self.stride)

    @property
    def blocks(self) -> int:
        """How many all windows touch."""
        return self.count + self.reach - 1

    def starts(self, call: Call, shape: tuple[int, ...]) -> Term:
        """Each window's first position, which is negative in the padding."""
        return call.term(call.build.iota(shape)) * self.stride - self.padding


class Windows:
    def __init__(
        self, call: Call, window: Sequence[int], stride: Sequence[int], padding: Sequence[int]
    ) -> None:
        """Each option has a number for the rows and one for the columns, or one for both."""
        self._call, stride = call, stride or window
        (height, width), (down, across) = call.tensors[0].shape[-2:], call.shape[-2:]
        self.rows = Side(height, down, window[0], stride[0], padding[0])
        self.columns = Side(width, across, window[-1], stride[-1], padding[-1])
        self.sides = [self.rows, self.columns]
        self.starts = [
            self.rows.starts(call, (self.rows.count, 1)),
            self.columns.starts(call, (self.columns.count,)),
        ]

    @property
    def cover_once(self) -> bool:
        return all(
            (side.stride, side.padding, side.count * side.window) == (side.window, 0, side.extent)
            for side in self.sides
        )

    @property
    def are_small(self) -> bool:
        fit = all(side.stride <= side.window <= _WIDEST_SLIDING for side in self.sides)
        return fit and is_whole_image(self._call)

    def pixels(self, x: Term, fill: float) -> Iterator[Term]:
        """For each place within a window, in row-major order, that pixel of all windows."""
        padded, build = self._padded(x, fill), self._call.build
        for offsets in itertools.product(*(range(side.window) for side in self.sides)):
            value = padded
            for dim, side, offset in zip(
                (x.ndim - 2, x.ndim - 1), self.sides, offsets, strict=True
            ):
                stop = offset + (side.count - 1) * side.stride + 1
                value = build.slice(value, dim, offset, stop, side.stride)
            yield self._call.term(value)

    def sums(self, x: Term, place: Term | None = None) -> Term:
        """Of each window's pixels, or of the one at its `place`.

        The image is cut into blocks of a stride, so the gradient is a few shifted broadcasts. That
        of `pixels` would interleave each of them with zeros.
        """
        call, build = self._call, self._call.build
        rows, columns = self.sides
        first, within = x.ndim - 2, [x.ndim - 1, x.ndim + 1]
        split = (*x.shape[:first], rows.blocks, rows.stride, columns.blocks, columns.stride)
        blocks, terms = build.reshape(self._padded(x, 0), split), []
        for down, across in itertools.product(range(rows.reach), range(columns.reach)):
            part = build.slice(blocks, first, down, down + rows.count)
            part = build.slice(part, first + 2, across, across + columns.count)
            row = call.term(build.iota((rows.stride, 1, 1))) + down * rows.stride
            column = call.term(build.iota((columns.stride,))) + across * columns.stride
            kept = call.term(part)
            for side, offset in ((rows, row), (columns, column)):
                if side.window % side.stride:
                    kept = (offset < side.window).where(kept, 0)
            if place is not None:
                own = (row * columns.window + column).to(place.dtype)
                chosen = call.term(build.unsqueeze(place.value, within))
                kept = own.apply("eq", chosen).where(kept, 0)
            terms.append(call.term(build.reduce("sum", kept.value, within)))
        return sum(terms[1:], terms[0])

    def _padded(self, x: Term, fill: float) -> Value:
        """To whole blocks."""
        ends = ((s.padding, s.blocks * s.stride - s.padding - s.extent) for s in self.sides[::-1])
        return pad(self._call, x, [width for pair in ends for width in pair], fill)


@translates("avg_pool2d")
def average_pool(
    call: Call,
    x: Term,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    ceil_mode: bool,
    count_include_pad: bool,
    divisor: int | None,
) -> Term | None:
    windows = Windows(call, window, stride, padding or [0])
    if not x.dtype.is_floating_point or not (windows.cover_once or windows.are_small):
        return None
    x, area = x.to(widened(x.dtype)), windows.rows.window * windows.columns.window
    if windows.cover_once:
        return windows.sums(x) / (divisor or area)
    first, *others = windows.pixels(x, 0)
    total = sum(others, first).with_gradient_of(windows.sums(x))
    if divisor or (not ceil_mode and (count_include_pad or not any(padding))):
        return total / (divisor or area)
    counts = []
    for side, start in zip(windows.sides, windows.starts, strict=True):
        margin = side.padding if count_include_pad else 0
        stop = (start + side.window).apply("minimum", side.extent + margin)
        counts.append((stop - start.apply("maximum", -margin)).to(x.dtype).apply("reciprocal"))
    return total * counts[0] * counts[1]


@translates("_adaptive_avg_pool2d")
def adaptive_average_pool(call: Call, x: Term, size: Sequence[int]) -> Term | None:
    if 0 in (*x.shape, *size) or x.shape[-2] % size[0] or x.shape[-1] % size[1]:
        return None
    window = [whole // parts for whole, parts in zip(x.shape[-2:], size, strict=True)]
    return average_pool(call, x, window, (), (), False, False, None)


@translates("max_pool2d_with_indices")
def max_pool(
    call: Call,
    x: Term,
    window: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Term] | None:
    """As in ATen, the first of equal maxima is chosen, and the last NaN."""
    windows = Windows(call, window, stride, padding)
    if max(dilation) > 1:
        return None
    if not windows.are_small:
        return _max_of_lookups(call, x, windows)
    (top, left), width = windows.starts, windows.columns.window
    largest = call.tensor(-math.inf, x.dtype)
    place = ((-top).apply("maximum", 0) * width + (-left).apply("maximum", 0)).to(torch.int8)
    for own, pixel in enumerate(windows.pixels(x.detach(), -math.inf)):
        wins = (pixel > largest) | pixel.apply("ne", pixel)
        largest, place = wins.where(pixel, largest), wins.where(own, place)
    largest, place = largest.with_gradient_of(windows.sums(x, place)), place.to(torch.int64)
    row, column = place.digits([windows.rows.window, width])
    return [largest, (top + row) * x.shape[-1] + left + column]


def _max_of_lookups(call: Call, x: Term, windows: Windows) -> list[Term] | None:
    """A place in the padding reads the nearest pixel, which its window has anyway."""
    area, width = windows.rows.window * windows.columns.window, x.shape[-1]
    if not has_whole_planes(call) or area > _LARGEST_LOOKED_UP or x.shape[-2] * width >= 2**31:
        return None
    positions = {}
    for dim, side in zip((-2, -1), windows.sides, strict=True):
        start, within = window_numbers(call, dim, side.count, side.window)
        positions[dim] = clamped(start * side.stride - side.padding + within, side.extent)
    pixels, dims = pixels_at(x.detach(), positions), [x.ndim - 2, x.ndim - 1]
    places = (positions[-2] * width + positions[-1]).to(torch.int32)
    largest, index = (
        call.term(call.build.squeeze(each.value, dims))
        for each in (pixels.reduce("max", dims), winner_among(places, "max", pixels, dims, True))
    )
    planes = call.build.reshape(x.value, (*x.shape[:-2], x.shape[-2] * width))
    chosen = call.build.take(planes, [index.value], [*range(x.ndim - 2), None])
    return [largest.with_gradient_of(call.term(chosen)), index]


@translates("adaptive_max_pool2d")
def global_max_pool(call: Call, x: Term, size: Sequence[int]) -> list[Value] | None:
    """Of a whole image, which ATen gives to a single thread. It too chooses the last NaN."""
    if call.shape[-2:] != (1, 1):
        return None
    return with_argument("max", call, x, [-2, -1], True, last_nan=True)
