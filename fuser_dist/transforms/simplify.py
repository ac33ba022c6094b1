"""Rewrites that keep a graph's values and make it easier to shard and fuse.

Most move a view or a lookup towards the inputs. A gated projection that is then cut in halves
becomes two projections by halves of the weights, and neither half is ever stored beside the other.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence

import torch

from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Graph, Node, Shape, TensorType, Value
from fuser_dist.ir.ops import (
    Accumulate,
    Aten,
    Contract,
    Elementwise,
    Full,
    Rearrange,
    Reduce,
    Reshape,
    Slice,
    Take,
)
from fuser_dist.ir.ops.rules import Labels
from fuser_dist.transforms.complex_products import real_product
from fuser_dist.transforms.lookups import LookupMover
from fuser_dist.transforms.one_hot import summed_one_hot
from fuser_dist.transforms.repeats import repeated_dims, without_repeats
from fuser_dist.transforms.rewriter import DEPTH, is_exact, permutes
from fuser_dist.transforms.slices import Slicer
from fuser_dist.transforms.substitution import Counterparts

_LONG_SUM = 64
"""From this many terms a sum of products is better as a matrix product."""
_TINY_RESULT = 16
"""It is not if that matrix has no more elements: cuBLAS would give it a whole tile."""


def simplify(graph: Graph, is_sharded: bool = False) -> Graph:
    """`is_sharded` adds the rewrites that pay only on a mesh, and drops those that do not."""
    build = _Simplifier(is_sharded)
    values = Counterparts(graph, build)
    outputs = set(graph.outputs)

    def inherit_users(originals: Sequence[Value]) -> None:
        for original in originals:
            users = build.users.setdefault(values[original], [])
            users.extend(graph.users[original])
            if original in outputs:
                users.append(None)

    inherit_users(graph.inputs)
    for node in graph.nodes:
        build.source = node.source
        if simpler := build.simpler(node, values.operands_of(node)):
            values[node.result] = simpler
        else:
            values.repeat(node)
        inherit_users(node.results)
    return values.finish()


class _Simplifier(Slicer, LookupMover):
    def simpler(self, node: Node, operands: Sequence[Value]) -> Value | None:
        match node.op:
            case Rearrange(dims):
                return self.rearrange(operands[0], dims, node.result.shape)
            case Reshape() | Slice() if scalar := self._filling(operands[0]):
                return self.broadcast(scalar, node.result.shape)
            case Reshape():
                return self._reshaped(operands[0], node.result.shape)
            case Elementwise("cast"):
                return self.cast(operands[0], node.result.dtype)
            case Elementwise("add"):
                return self._without(0, *operands) or self._added_parts(*operands)
            case Elementwise("mul"):
                return self._without(1, *operands)
            case Elementwise("div") if self._is_filled(operands[1], 1):
                return operands[0]
            case Contract(left, right, result):
                return self.contract(
                    operands[0], left, operands[1], right, result, node.result.dtype
                )
            case Reduce("sum", dims):
                (x,) = operands
                return (
                    self._summed_product(x, dims)
                    or self._summed_parts(x, dims)
                    or summed_one_hot(self, x, dims)
                )
            case Slice() if narrow := self._before_widening(operands[0]):
                part = self.emit(node.op, [narrow], TensorType(node.result.shape, narrow.dtype))
                return self.cast(part, node.result.dtype)
            case Slice() if self._is_divided(operands[0]) and not self._is_better_whole(
                operands[0]
            ):
                return self._sliced(operands[0], node.op, DEPTH)
            case Take(lookup) if lookup.covers(operands[0].shape):
                return self._looked_up_early(lookup, *operands)
            case Accumulate(_, lookup) if lookup.covers(node.result.shape):
                return self._accumulated_once(node.op, node.result.shape, *operands)
            case Aten() if len(operands) == 1:
                return real_product(self, node, operands[0])
        return None

    def rearrange(self, x: Value, dims: Iterable[int | None], shape: Shape | None = None) -> Value:
        dims = tuple(dims)
        shape = shape or tuple(1 if dim is None else x.shape[dim] for dim in dims)
        match self._made_by(x):
            case Rearrange(inner), (y,):
                return self.rearrange(
                    y, [dim if dim is None else inner[dim] for dim in dims], shape
                )
            case Contract(left, right, result), (a, b) if permutes(dims, x) and self._is_private(x):
                return self.contract(a, left, b, right, [result[dim or 0] for dim in dims], x.dtype)
        return super().rearrange(x, dims, shape)

    def contract(
        self,
        left: Value,
        left_labels: Labels,
        right: Value,
        right_labels: Labels,
        result_labels: Labels,
        dtype: torch.dtype | None = None,
    ) -> Value:
        """A permutation of an operand is only another order of its labels."""
        sides = []
        for x, labels in ((left, left_labels), (right, right_labels)):
            match self._made_by(x):
                case Rearrange(dims), (y,) if permutes(dims, y):
                    x, labels = y, [labels[dims.index(dim)] for dim in range(y.ndim)]
            sides.append((x, labels))
        return super().contract(*sides[0], *sides[1], result_labels, dtype)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        match self._made_by(x):
            case Elementwise("cast"), (y,) if is_exact(y.dtype, x.dtype):
                return self.cast(y, dtype)
            case Rearrange(dims), (y,) if x.dtype != dtype:
                return self.rearrange(self.cast(y, dtype), dims, x.shape)
            case Full(0 | 1 as number), ():
                return self.full(number, dtype)
        return super().cast(x, dtype)

    def _before_widening(self, x: Value) -> Value | None:
        """An input that is widened and then cut up need never be stored wide."""
        match self._made_by(x):
            case Elementwise("cast"), (y,) if y not in self.producers and is_exact(
                y.dtype, x.dtype
            ):
                return y
            case Reshape(), (y,) if narrow := self._before_widening(y):
                return self.reshape(narrow, x.shape)
        return None

    def _summed_product(self, x: Value, summed: Sequence[int]) -> Value | None:
        """A sum over an outer product, such as `(a[:, None] * b[:, :, None]).sum(0)`."""
        product = self._made_by(x)
        if product and product[0] == Elementwise("cast") and is_exact(product[1][0].dtype, x.dtype):
            product = self._made_by(product[1][0])
        if not product or product[0] != Elementwise("mul") or not x.dtype.is_floating_point:
            return None
        (a, left), (b, right) = map(self._unbroadcast, product[1])
        is_outer = set(left) - set(right) and set(right) - set(left)
        is_whole = {*left, *right} == set(range(x.ndim)) and set(summed) <= {*left} & {*right}
        is_long = math.prod(x.shape[dim] for dim in summed) >= _LONG_SUM
        if not (is_outer and is_whole and is_long and widened(a.dtype) == widened(x.dtype)):
            return None
        sides = {*left} ^ {*right}
        if math.prod(x.shape[dim] for dim in sides) <= _TINY_RESULT:
            return None
        kept = [dim for dim in range(x.ndim) if dim not in summed]
        return self.contract(a, left, b, right, kept, x.dtype)

    def _unbroadcast(self, x: Value) -> tuple[Value, list[int]]:
        """Without the dimensions along which it repeats, and which it has left."""
        repeated = {dim for dim in repeated_dims(self.producers, [x]) if x.shape[dim] != 1}
        kept = [dim for dim in range(x.ndim) if dim not in repeated]
        return without_repeats(self, x, repeated), kept

    def _reshaped(self, x: Value, shape: Shape, depth: int = DEPTH) -> Value:
        """Heads that are split for a gate and then merged need not be split at all."""
        match self._made_by(x):
            case Reshape(), (y,):
                return self.reshape(y, shape)
            case Elementwise(), operands if self._undoes(x, shape, depth):
                return self._again(x, [self._reshaped(y, shape, depth - 1) for y in operands])
            case Rearrange(dims), (y,) if permutes(dims, y) and (parts := _parts(x.shape, shape)):
                return self._split_first(y, dims, parts) or self.reshape(x, shape)
        return self.reshape(x, shape)

    def _split_first(
        self, x: Value, dims: Sequence[int | None], parts: Sequence[Shape]
    ) -> Value | None:
        """Heads that are merged with the batch, moved and split off again need never be merged.

        `parts` are those of each dimension of `x` once it is permuted.
        """
        match self._made_by(x):
            case Reshape(), (y,):
                own = [parts[dims.index(dim)] for dim in range(x.ndim)]
                ends = [0, *itertools.accumulate(map(len, own))]
                moved = [new for dim in dims for new in range(ends[dim or 0], ends[(dim or 0) + 1])]
                return self.rearrange(self.reshape(y, sum(own, ())), moved)
        return None

    def _undoes(self, x: Value, shape: Shape, depth: int) -> bool:
        match self._made_by(x) if depth and self._is_private(x) else None:
            case Reshape(), (y,):
                return y.shape == shape
            case Elementwise(), operands:
                return any(self._undoes(y, shape, depth - 1) for y in operands)
        return False


def _parts(whole: Shape, split: Shape) -> list[Shape] | None:
    """What each dimension becomes, if a reshape only splits some."""
    parts, left = [], list(split)
    for extent in whole:
        part: Shape = ()
        while left and (not part or math.prod(part) < extent):
            part += (left.pop(0),)
        if not part or math.prod(part) != extent:
            return None
        parts.append(part)
    return None if left else parts
