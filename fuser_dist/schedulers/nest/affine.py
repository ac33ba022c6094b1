"""The index into a value's dimension, as a function of the loops' axes.

With axes a and b of extents 32 and 10, a value of shape [320] is read at `10 a + b`, its reshape to
[32, 10] at `a` and `b`, and what it is the slice `5:` of at `10 a + b + 5`. No index divides: where
a reshape would need that, an axis is split in two.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from fuser_dist.schedulers.scheduler import Refused


class Index(NamedTuple):
    terms: tuple[tuple[int, int], ...] = ()
    """Axes in ascending order, each with its factor, which is positive."""
    offset: int = 0

    @staticmethod
    def sum(indices: Sequence[Index], factors: Sequence[int], offset: int = 0) -> Index:
        terms: dict[int, int] = {}
        for index, factor in zip(indices, factors, strict=True):
            offset += index.offset * factor
            for axis, own in index.terms if factor else ():
                terms[axis] = terms.get(axis, 0) + own * factor
        return Index(tuple(sorted(terms.items())), offset)

    @property
    def axes(self) -> list[int]:
        return [axis for axis, _ in self.terms]

    def is_within(self, extent: int, extents: Sequence[int]) -> bool:
        """Whether it stays in `range(extent)`, along axes of these `extents`."""
        last = self.offset + sum((extents[axis] - 1) * factor for axis, factor in self.terms)
        return self.offset >= 0 and last < extent


ZERO = Index()


class SplitNeeded(Exception):
    """An axis must become two, the inner of which has this extent."""

    def __init__(self, axis: int, inner: int) -> None:
        self.axis, self.inner = axis, inner


def row_major(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[dim + 1 :]) for dim in range(len(shape))]


def reshaped(
    indices: Sequence[Index], old: Sequence[int], new: Sequence[int], extents: Sequence[int]
) -> list[Index]:
    """The same element's indices in the shape `new`. Raises `SplitNeeded` or `Refused`."""
    rest, found = Index.sum(indices, row_major(old)), []
    for divisor in reversed(new[1:]):
        whole, offset = divmod(rest.offset, divisor)
        inner = Index(tuple(term for term in rest.terms if term[1] % divisor), offset)
        if not inner.is_within(divisor, extents):
            for axis, factor in inner.terms:
                piece = divisor // factor
                if divisor % factor == 0 and extents[axis] > piece and extents[axis] % piece == 0:
                    raise SplitNeeded(axis, piece)
            raise Refused(f"no loops run along both {list(old)} and {list(new)}")
        found.append(inner)
        outer = tuple((axis, n // divisor) for axis, n in rest.terms if n % divisor == 0)
        rest = Index(outer, whole)
    return [rest, *reversed(found)]
