"""Which elements of a buffer have been written since it was allocated."""

from __future__ import annotations

import math

import numpy as np

from host_ir.unroll import Window

_LARGEST_MAP = 1 << 16
"""Elements. A program has the same shape at any size, so its faults show in small buffers too."""


class Contents:
    """A small buffer has a flag for each element. Of a large one the written elements are only
    counted, which never faults a right program, but can miss a wrong one."""

    def __init__(self, size: int) -> None:
        self._flags = np.zeros(size, bool) if size <= _LARGEST_MAP else None
        self._written: set[Window] = set()

    @property
    def is_blank(self) -> bool:
        return not self._written

    def write(self, view: Window) -> None:
        if 0 not in view.shape:
            self._written.add(view)
            if self._flags is not None:
                _within(self._flags, view).fill(True)

    def holds(self, view: Window) -> bool:
        if 0 in view.shape or view in self._written:
            return True
        if self._flags is not None:
            return bool(_within(self._flags, view).all())
        near = (x for x in self._written if x.offset < view.stop and view.offset < x.stop)
        return sum(map(_elements, near)) >= _elements(view)


def _within(flags: np.ndarray, view: Window) -> np.ndarray:
    shape = [n if stride else 1 for n, stride in zip(view.shape, view.strides, strict=True)]
    return np.ndarray(shape, bool, flags, view.offset, view.strides)


def _elements(view: Window) -> int:
    """The distinct ones: a broadcast repeats some."""
    return math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)
