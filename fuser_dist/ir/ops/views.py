"""Ops that move elements and compute nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import aligned, labelled, opaque

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder


def resized(shape: Shape, dim: int, extent: int) -> Shape:
    return (*shape[:dim], extent, *shape[dim + 1 :])


def runs(one: Shape, other: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of two shapes' dimensions that hold the same elements in a reshape.
    Extents of 1 are in none."""
    mine, theirs = ([dim for dim, n in enumerate(shape) if n > 1] for shape in (one, other))
    while mine:
        left, right = [mine.pop(0)], [theirs.pop(0)]
        while excess := math.prod(one[d] for d in left) - math.prod(other[d] for d in right):
            if excess < 0:
                left.append(mine.pop(0))
            else:
                right.append(theirs.pop(0))
        yield left, right


@dataclass(frozen=True)
class Rearrange(Op):
    """Permute, expand, squeeze and unsqueeze.

    Result dimension i is operand dimension `dims[i]`, or a broadcast where that is None. Operand
    dimensions that are left out have extent 1.
    """

    dims: tuple[int | None, ...]

    def check(self, node: Node) -> None:
        (x,), result = node.operands, node.result
        require(len(self.dims) == result.ndim, "each result dimension has an entry")
        kept = [(dim, result.shape[i]) for i, dim in enumerate(self.dims) if dim is not None]
        dropped = [(dim, 1) for dim in self._dropped(x.ndim)]
        require(sorted(kept + dropped) == list(enumerate(x.shape)), "extents are kept, or are 1")
        require(x.dtype == result.dtype, "the dtype is kept")

    def factors(self, node: Node) -> FactorRule:
        ndim = node.operands[0].ndim
        result = [("new", i) if dim is None else dim for i, dim in enumerate(self.dims)]
        return labelled(node, [range(ndim)], [result], whole=self._dropped(ndim))

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        (x,) = operands
        strides = [0 if dim is None else x.stride(dim) for dim in self.dims]
        return [x.as_strided(types[0].shape, strides)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (x,), (g,) = node.operands, cotangents
        assert g is not None
        summed = [i for i, dim in enumerate(self.dims) if dim is None and g.shape[i] != 1]
        left = [dim for i, dim in enumerate(self.dims) if i not in summed]
        back = [left.index(dim) if dim in left else None for dim in range(x.ndim)]
        return [build.rearrange(build.reduce("sum", g, summed), back, x.shape)]

    def _dropped(self, ndim: int) -> list[int]:
        return [dim for dim in range(ndim) if dim not in self.dims]

    def __str__(self) -> str:
        return f"rearrange[{','.join('new' if dim is None else str(dim) for dim in self.dims)}]"


@dataclass(frozen=True)
class Reshape(Op):
    """The same elements in row-major order, in the result's shape."""

    def check(self, node: Node) -> None:
        (x,), result = node.operands, node.result
        require(x.dtype == result.dtype, "the dtype is kept")
        require(math.prod(x.shape) == math.prod(result.shape), "the element count is kept")

    def factors(self, node: Node) -> FactorRule:
        """Peels factors off both shapes, outermost first.

        [6, 4] to [2, 12] gives (a b)(c) -> (a)(b c). In [6, 4] to [4, 6] only an outer 2 is
        shared; the rest is whole, up to the point where both sides have covered as many elements.
        """
        shapes = node.operands[0].shape, node.result.shape
        if 0 in shapes[0]:
            return opaque(node)
        extents: list[int] = []
        whole: set[int] = set()
        sides: list[list[tuple[int, ...]]] = [[() for _ in shape] for shape in shapes]
        remaining = [list(enumerate(shape)) for shape in shapes]
        covered = [1, 1]

        def peel(extent: int, *takers: int) -> None:
            if len(takers) == 1:
                whole.add(len(extents))
            for side in takers:
                dim, left = remaining[side][0]
                sides[side][dim] += (len(extents),)
                remaining[side][:1] = [(dim, left // extent)] if left > extent else []
                covered[side] *= extent
            extents.append(extent)

        while any(remaining):
            heads = [side[0][1] if side else 0 for side in remaining]
            shared = math.gcd(*heads)
            if covered[0] == covered[1] and (shared > 1 or heads == [1, 1]):
                peel(shared, 0, 1)
            else:
                side = heads.index(1) if 1 in heads else int(covered[1] < covered[0])
                peel(heads[side], side)
        return FactorRule(tuple(extents), (tuple(sides[0]),), (tuple(sides[1]),), frozenset(whole))

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return [operands[0].reshape(types[0].shape)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        return [g and build.reshape(g, node.operands[0].shape) for g in cotangents]

    def __str__(self) -> str:
        return "reshape"


@dataclass(frozen=True)
class Slice(Op):
    """The elements at `range(start, stop, step)` along `dim`."""

    dim: int
    start: int
    stop: int
    step: int = 1

    def check(self, node: Node) -> None:
        (x,) = node.operands
        inside = 0 <= self.start <= self.stop <= x.shape[self.dim] and self.step > 0
        require(self.dim >= 0 and inside, "the range is within the operand")
        count = len(range(self.start, self.stop, self.step))
        expected = TensorType(resized(x.shape, self.dim, count), x.dtype)
        require(node.result.type == expected, f"the result is a {expected}")

    def factors(self, node: Node) -> FactorRule:
        return aligned(node, but=self.dim)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return [operands[0][(slice(None),) * self.dim + (slice(self.start, self.stop, self.step),)]]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (x,) = node.operands
        return [g and self.put(build, build.full(0, x.dtype, x.shape), g) for g in cotangents]

    def put(self, build: Builder, whole: Value, part: Value) -> Value:
        """`whole` with `part` in place of this slice."""
        dim, count = self.dim, part.shape[self.dim]
        if count == 0:
            return whole
        if self.step > 1 and count > 1 and whole.shape[dim] % self.step == 0:
            return self._put_column(build, whole, part)
        last = self.start + (count - 1) * self.step
        if self.step > 1 and count > 1:
            # As rows of `step` elements, all of the part but its last element is a first column.
            span = build.slice(whole, dim, self.start, last)
            rows = build.reshape(
                span, (*span.shape[:dim], count - 1, self.step, *span.shape[dim + 1 :])
            )
            column = build.unsqueeze(build.slice(part, dim, 0, count - 1), [dim + 1])
            rows = Slice(dim + 1, 0, 1).put(build, rows, column)
            tail = build.slice(part, dim, count - 1, count)
            part = build.concat([build.reshape(rows, span.shape), tail], dim)
        before = build.slice(whole, dim, 0, self.start)
        return build.concat(
            [before, part, build.slice(whole, dim, last + 1, whole.shape[dim])], dim
        )

    def _put_column(self, build: Builder, whole: Value, part: Value) -> Value:
        """Where all of `whole` is rows of `step` elements, the part lies in one column of them."""
        dim, (first, place) = self.dim, divmod(self.start, self.step)
        count = whole.shape[dim] // self.step
        rows = build.reshape(whole, (*whole.shape[:dim], count, self.step, *whole.shape[dim + 1 :]))
        column = build.slice(rows, dim + 1, place, place + 1)
        items = build.unsqueeze(part, [dim + 1])
        column = Slice(dim, first, first + part.shape[dim]).put(build, column, items)
        return build.reshape(Slice(dim + 1, place, place + 1).put(build, rows, column), whole.shape)

    def __str__(self) -> str:
        step = f":{self.step}" if self.step > 1 else ""
        return f"slice[{':,' * self.dim}{self.start}:{self.stop}{step}]"


@dataclass(frozen=True)
class Concat(Op):
    dim: int

    def check(self, node: Node) -> None:
        result = node.result
        extents = [x.shape[self.dim] for x in node.operands]
        require(self.dim >= 0 and sum(extents) == result.shape[self.dim], "the extents add up")
        parts = [TensorType(resized(result.shape, self.dim, n), result.dtype) for n in extents]
        require(parts == [x.type for x in node.operands], "other extents and dtypes agree")

    def factors(self, node: Node) -> FactorRule:
        return aligned(node, but=self.dim)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return [torch.cat(list(operands), self.dim)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (g,) = cotangents
        return [g and build.slice(g, self.dim, *span) for span in self.spans(node)]

    def spans(self, node: Node) -> list[tuple[int, int]]:
        """Where each operand starts and stops in the result."""
        ends = itertools.accumulate((x.shape[self.dim] for x in node.operands), initial=0)
        return list(itertools.pairwise(ends))

    def __str__(self) -> str:
        return f"concat[{self.dim}]"
