"""Builds graphs, one node at a time."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from typing import overload

import torch

from fuser_dist.ir.dtypes import is_inexact, partial_dtype
from fuser_dist.ir.graph import Graph, Node, Shape, Source, TensorType, Value
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops import (
    Concat,
    Contract,
    CustomGradient,
    Detach,
    Elementwise,
    Full,
    Iota,
    Rearrange,
    Reduce,
    Reshape,
    Slice,
)
from fuser_dist.ir.ops.elementwise import TABLE
from fuser_dist.ir.ops.indexing import Accumulate, Lookup, Put, Take
from fuser_dist.ir.ops.views import resized
from fuser_dist.ir.term import Scalar
from host_ir.program import Operator


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape:
    """The shape that all broadcast to. Extents that conflict are left for a check to find."""
    extents: dict[int, int] = {}
    for shape in shapes:
        for dim, extent in enumerate(reversed(shape)):
            if extents.get(dim, 1) == 1:
                extents[dim] = extent
    return tuple(reversed(extents.values()))


class Builder:
    """Names values uniquely, and returns the earlier results when a node would be repeated.

    The methods named after ops infer the result's type, and emit nothing for an identity.
    """

    def __init__(self) -> None:
        self.source: Source | None = None
        """The user's line for the nodes emitted from now on."""
        self.producers: dict[Value, Node] = {}
        self._inputs: list[Value] = []
        self._nodes: dict[Hashable, Node] = {}
        self._names: set[str] = set()
        self._suffixes: Counter[str] = Counter()

    def input(self, name: str, type: TensorType) -> Value:
        self._inputs.append(self._value(name, type))
        return self._inputs[-1]

    @overload
    def emit(
        self, op: Op, operands: Iterable[Value], types: TensorType, name: str | None = None
    ) -> Value: ...

    @overload
    def emit(
        self,
        op: Op,
        operands: Iterable[Value],
        types: Sequence[TensorType],
        name: str | None = None,
    ) -> tuple[Value, ...]: ...

    def emit(
        self,
        op: Op,
        operands: Iterable[Value],
        types: TensorType | Sequence[TensorType],
        name: str | None = None,
    ) -> Value | tuple[Value, ...]:
        if isinstance(types, TensorType):
            return self.emit(op, operands, [types], name)[0]
        key = op, tuple(operands), tuple(types)
        if key not in self._nodes:
            name = name or re.split(r"[\[(]", str(op))[0].lower()
            results = tuple(self._value(name, type) for type in types)
            self._nodes[key] = Node(op, key[1], results, self.source)
            self.producers.update(dict.fromkeys(results, self._nodes[key]))
        return self._nodes[key].results

    def repeat(self, node: Node, operands: Iterable[Value]) -> tuple[Value, ...]:
        """Emits `node` on other operands, with its name and source."""
        self.source = node.source
        return self.emit(node.op, operands, [x.type for x in node.results], node.results[0].name)

    def finish(self, outputs: Iterable[Value]) -> Graph:
        """The graph of all the inputs, and the nodes that `outputs` need."""
        return Graph(tuple(self._inputs), tuple(self._nodes.values()), tuple(outputs)).pruned()

    def needs_gradient(self, value: Value) -> bool:
        """Whether a gradient rule must give `value` a cotangent. Any other would be dead code."""
        return is_inexact(value.dtype)

    def full(self, value: Scalar, dtype: torch.dtype, shape: Shape = ()) -> Value:
        return self.broadcast(
            self.emit(Full(rounded(value, dtype)), [], TensorType((), dtype)), shape
        )

    def iota(self, shape: Shape, dim: int = 0) -> Value:
        """Each element's position along `dim`."""
        positions = self.emit(Iota(), [], TensorType((shape[dim],), torch.int64))
        return self.rearrange(
            positions, [0 if i == dim else None for i in range(len(shape))], shape
        )

    def positions(self, shape: Shape, dims: Sequence[int]) -> Value:
        """Each element's position in row-major order over `dims`."""
        position = self.iota(shape, dims[0]) if dims else self.full(0, torch.int64, shape)
        for dim in dims[1:]:
            start = self.elementwise("mul", position, shape[dim])
            position = self.elementwise("add", start, self.iota(shape, dim))
        return position

    def elementwise(self, name: str, *operands: Value | Scalar) -> Value:
        """Broadcasts the operands as torch does. A scalar takes the last tensor's dtype."""
        tensors = [x for x in operands if isinstance(x, Value)]
        shape, dtype = broadcast_shapes(x.shape for x in tensors), tensors[-1].dtype
        values = [x if isinstance(x, Value) else self.full(x, dtype) for x in operands]
        type = TensorType(shape, TABLE[name].dtype or dtype)
        return self.emit(Elementwise(name), [self.broadcast(x, shape) for x in values], type)

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.emit(Elementwise("cast"), [x], TensorType(x.shape, dtype))

    def detach(self, x: Value) -> Value:
        return self.emit(Detach(), [x], x.type, x.name) if self.needs_gradient(x) else x

    def with_gradient_of(self, x: Value, other: Value) -> Value:
        return self.emit(CustomGradient(_passed_on), [x, other], x.type, x.name)

    def rearrange(self, x: Value, dims: Iterable[int | None], shape: Shape | None = None) -> Value:
        """Without a `shape`, new dimensions have extent 1."""
        dims = tuple(dims)
        if dims == tuple(range(x.ndim)):
            return x
        if shape is None:
            shape = tuple(1 if dim is None else x.shape[dim] for dim in dims)
        return self.emit(Rearrange(dims), [x], TensorType(tuple(shape), x.dtype))

    def broadcast(self, x: Value, shape: Shape) -> Value:
        olds = enumerate(shape, x.ndim - len(shape))
        dims = [dim if dim >= 0 and x.shape[dim] == extent else None for dim, extent in olds]
        return self.rearrange(x, dims, shape)

    def squeeze(self, x: Value, dims: Sequence[int]) -> Value:
        return self.rearrange(x, [dim for dim in range(x.ndim) if dim not in dims])

    def unsqueeze(self, x: Value, dims: Sequence[int]) -> Value:
        """`dims` are the new dimensions' positions in the result."""
        olds = iter(range(x.ndim))
        return self.rearrange(
            x, [None if i in dims else next(olds) for i in range(x.ndim + len(dims))]
        )

    def reshape(self, x: Value, shape: Shape) -> Value:
        shape = tuple(shape)
        if [n for n in x.shape if n != 1] != [n for n in shape if n != 1]:
            return self.emit(Reshape(), [x], TensorType(shape, x.dtype))
        # Only extents of 1 come or go. Those that keep their place keep their identity.
        olds, dims = list(range(x.ndim)), list[int | None]()
        for extent in shape:
            while extent != 1 and x.shape[olds[0]] == 1:
                olds.pop(0)
            dims.append(olds.pop(0) if olds and x.shape[olds[0]] == extent else None)
        return self.rearrange(x, dims)

    def slice(self, x: Value, dim: int, start: int, stop: int, step: int = 1) -> Value:
        count = len(range(start, stop, step))
        if count == x.shape[dim]:
            return x
        op = Slice(dim, start, stop, step) if count > 1 else Slice(dim, start, start + count)
        return self.emit(op, [x], TensorType(resized(x.shape, dim, count), x.dtype))

    def concat(self, parts: Sequence[Value], dim: int) -> Value:
        parts = [x for x in parts if x.shape[dim]] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        shape = resized(parts[0].shape, dim, sum(x.shape[dim] for x in parts))
        return self.emit(Concat(dim), parts, TensorType(shape, parts[0].dtype))

    def roll(self, x: Value, dim: int, start: int) -> Value:
        """So that position `start` comes first."""
        spans = (start, x.shape[dim]), (0, start)
        return self.concat([self.slice(x, dim, *span) for span in spans], dim)

    def reduce(self, operator: Operator, x: Value, dims: Iterable[int]) -> Value:
        dims = tuple(sorted(dims))
        if not dims:
            return x
        shape = tuple(extent for dim, extent in enumerate(x.shape) if dim not in dims)
        wide = self.cast(x, partial_dtype(x.dtype)) if operator == "sum" else x
        reduced = self.emit(Reduce(operator, dims), [wide], TensorType(shape, wide.dtype))
        return self.cast(reduced, x.dtype)

    def contract(
        self,
        left: Value,
        left_labels: Sequence[Hashable],
        right: Value,
        right_labels: Sequence[Hashable],
        result_labels: Sequence[Hashable],
        dtype: torch.dtype | None = None,
    ) -> Value:
        extents = dict(zip([*left_labels, *right_labels], left.shape + right.shape, strict=True))
        numbers = {label: number for number, label in enumerate(extents)}
        labels = left_labels, right_labels, result_labels
        op = Contract(*(tuple(numbers[label] for label in own) for own in labels))
        shape = tuple(extents[label] for label in result_labels)
        return self.emit(op, [left, right], TensorType(shape, dtype or left.dtype))

    def take(self, table: Value, indices: Sequence[Value], dims: Sequence[int | None]) -> Value:
        op = Take(Lookup.whole(dims, table.shape))
        return self.emit(op, [table, *indices], TensorType(indices[0].shape, table.dtype))

    def put(
        self, table: Value, items: Value, indices: Sequence[Value], dims: Sequence[int | None]
    ) -> Value:
        return self.emit(Put(Lookup.whole(dims, table.shape)), [table, items, *indices], table.type)

    def accumulate(
        self,
        operator: Operator,
        items: Value,
        indices: Sequence[Value],
        dims: Sequence[int | None],
        shape: Shape,
    ) -> Value:
        op = Accumulate(operator, Lookup.whole(dims, shape))
        return self.emit(op, [items, *indices], TensorType(shape, items.dtype))

    def _value(self, name: str, type: TensorType) -> Value:
        name = re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")
        name = name if name[:1].isalpha() else f"v{name}"
        stem = re.sub(r"_\d+$", "", name)
        while name in self._names:
            self._suffixes[stem] += 1
            name = f"{stem}_{self._suffixes[stem]}"
        self._names.add(name)
        return Value(name, type)


def _passed_on(
    build: Builder, cotangents: Sequence[Value | None], operands: Sequence[Value]
) -> Sequence[Value | None]:
    return cotangents


def rounded(value: Scalar, dtype: torch.dtype) -> Scalar:
    """`value` as a tensor of `dtype` holds it."""
    if dtype == torch.bool:
        return bool(value)
    if dtype.is_complex:
        return complex(value)
    if not dtype.is_floating_point:
        info = torch.iinfo(dtype)
        return (int(value.real) - info.min) % (info.max - info.min + 1) + info.min
    limits, real = torch.finfo(dtype), float(value.real)
    if not math.isfinite(real) or real == 0:
        return real
    # The spacing of the dtype's numbers around `real`. Python rounds ties to even, as casts do.
    spacing = max(2.0 ** (math.frexp(real)[1] - 1), limits.smallest_normal) * limits.eps
    nearest = abs(round(real / spacing) * spacing)
    return math.copysign(nearest if nearest <= limits.max else math.inf, real)
