"""Where the tiles of two shardings meet: in boxes, one range along each side."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace
from functools import cached_property

from fuser_dist.sharding.sharding import Axis, Span, Tiling, extent_of, is_one_range, span_of, split
from host_ir.integers import maximum, minimum


@dataclass(frozen=True)
class Side:
    """A dimension, or a factor of it, along which a source tile and a target tile are ranges."""

    dim: int
    source: Tiling
    target: Tiling
    offset: int | None = None
    """What is added to a source's index, along a dimension that is sliced or concatenated."""

    @cached_property
    def _shared(self) -> int:
        """How many of the outer axes split both alike."""
        source, target = self.source[0], self.target[0]
        if source.extent != target.extent or self.offset is not None:
            return 0
        pairs = zip(source.axes, target.axes, strict=False)
        return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))

    @property
    def moved(self) -> tuple[Axis, ...]:
        """The axes along which source tiles do not stay where they are."""
        return self.source[0].axes[self._shared :]

    @property
    def cuts_source(self) -> bool:
        """Whether a box holds only a part of the source tile's range."""
        return self._shared < len(self.target[0].axes) or self.offset is not None

    @property
    def cuts_target(self) -> bool:
        return bool(self.moved) or self.offset is not None

    @property
    def source_span(self) -> Span:
        """In the target's indices."""
        span = span_of(self.source)
        return replace(span, start=span.start + (self.offset or 0))

    def overlap(self, source: Span, target: Span) -> Span:
        """Where two ranks' ranges meet, if the ranks differ only along moved axes."""
        if not self.cuts_target:
            return target
        if not self.cuts_source:
            return source
        start = maximum(source.start, target.start)
        stop = minimum(source.start + source.length, target.start + target.length)
        return Span(start, maximum(stop - start, 0), min(source.longest, target.longest))


def box_sides(dim: int, source: Tiling, target: Tiling) -> list[Side] | None:
    """The sides that two tilings of a dimension give, or None if their tiles meet in no box."""
    choices = [[(source, target)]]
    cuts = sorted({extent_of(t[i:]) for t in (source, target) for i in range(len(t) + 1)})
    if len(cuts) > 2 and not any(outer % inner for inner, outer in itertools.pairwise(cuts)):
        extents = [outer // inner for inner, outer in itertools.pairwise(cuts)][::-1]
        sources, targets = split(source, extents), split(target, extents)
        if sources and targets:
            choices.insert(0, list(zip(sources, targets, strict=True)))
    for pairs in choices:
        if all(is_one_range(tiling) for pair in pairs for tiling in pair):
            return [Side(dim, *pair) for pair in pairs]
    return None
