"""Whether a collective's pieces and strided windows share any element."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from host_ir.unroll import Pieces, Window


def runs_of(pieces: Pieces) -> tuple[np.ndarray, np.ndarray]:
    used = pieces.sizes > 0
    return pieces.offsets[used], (pieces.offsets + pieces.sizes)[used]


def spans_of(starts: np.ndarray, stops: np.ndarray) -> list[tuple[int, int]]:
    """The runs, with those that touch as one."""
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(zip(starts.tolist(), stops.tolist(), strict=True)):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        else:
            spans.append((start, stop))
    return spans


def meet(pieces: Pieces, others: Pieces) -> np.ndarray:
    """For each piece, whether it shares an element with any of `others`."""
    starts, stops = map(np.sort, runs_of(others))
    begun = np.searchsorted(starts, pieces.offsets + pieces.sizes, side="left")
    ended = np.searchsorted(stops, pieces.offsets, side="right")
    return (begun > ended) & (pieces.sizes > 0)


def touches(view: Window, pieces: Pieces) -> bool:
    if 0 in view.shape:
        return False
    starts, stops = runs_of(pieces)
    near = (starts < view.stop) & (stops > view.offset)
    steps = sorted(zip(view.strides, view.shape, strict=True), reverse=True)
    steps = [(stride, extent) for stride, extent in steps if stride]
    return any(
        _reaches(steps, start - view.offset, stop - view.offset)
        for start, stop in zip(starts[near].tolist(), stops[near].tolist(), strict=True)
    )


def intersect(one: Window, other: Window) -> bool:
    """With the other counted backwards from its end, their indices add up along each stride."""
    if 0 in one.shape + other.shape:
        return False
    reaches = Counter[int]()
    for stride, extent in zip(one.strides + other.strides, one.shape + other.shape, strict=True):
        reaches[stride] += extent - 1
    steps = [(stride, n + 1) for stride, n in sorted(reaches.items(), reverse=True) if stride]
    return _reaches(steps, other.stop - 1 - one.offset, other.stop - one.offset)


def _reaches(steps: Sequence[tuple[int, int]], start: int, stop: int) -> bool:
    """Whether a view at offset 0, given by falling strides and their extents, has an element in
    `range(start, stop)`."""
    if not steps:
        return start <= 0 < stop
    (stride, extent), *inner = steps
    reach = sum(step * (count - 1) for step, count in inner)
    rows = range(max(0, -((reach - start) // stride)), min(extent, -(-stop // stride)))
    return any(_reaches(inner, start - row * stride, stop - row * stride) for row in rows)
