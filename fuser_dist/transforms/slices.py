"""The rewrites of slices, and of the concatenations that are their gradients."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import torch

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import (
    Concat,
    Contract,
    Elementwise,
    Rearrange,
    Reshape,
    Slice,
)
from fuser_dist.ir.ops.views import resized
from fuser_dist.transforms.rewriter import DEPTH, Rewriter


class Slicer(Rewriter):
    def _sliced(self, x: Value, op: Slice, depth: int) -> Value:
        def part(y: Value, dim: int | None, shift: int = 0) -> Value:
            if dim is None:
                return y
            moved = Slice(dim, op.start - shift, op.stop - shift, op.step)
            return self._sliced(y, moved, depth - 1 if self._is_private(y) else 0)

        shape = resized(x.shape, op.dim, len(range(op.start, op.stop, op.step)))
        match self._made_by(x) if depth and shape != x.shape else None:
            case Rearrange(dims), (y,):
                return self.rearrange(part(y, dims[op.dim]), dims, shape)
            # A weight is cast once, and not once for each slice.
            case Elementwise(), operands if len(operands) > 1 or operands[0] in self.producers:
                return self._again(x, [part(y, op.dim) for y in operands])
            case Contract(left, right, result), operands:
                cut = [
                    own.index(result[op.dim]) if result[op.dim] in own else None
                    for own in (left, right)
                ]
                return self._again(x, list(map(part, operands, cut)), shape)
            case Concat(op.dim) as concat, operands:
                for y, (start, stop) in zip(operands, concat.spans(self.producers[x]), strict=True):
                    if start <= op.start and op.stop <= stop:
                        return part(y, op.dim, start)
        return self.slice(x, op.dim, op.start, op.stop, op.step)

    def _added_parts(self, a: Value, b: Value) -> Value | None:
        """The gradients of slices are parts among zeros, whose sum is the parts side by side."""
        first, second = self.producers.get(a), self.producers.get(b)
        if not (first and second and first.op == second.op):
            return None
        if isinstance(first.op, Reshape) and first.operands[0].type == second.operands[0].type:
            total = self._added_parts(*first.operands, *second.operands)
            return total and self.reshape(total, a.shape)
        if not isinstance(first.op, Concat):
            return None
        dim = first.op.dim
        ends = sorted(
            {end for node in (first, second) for span in first.op.spans(node) for end in span}
        )
        parts = [
            self._without(0, *(self._sliced(x, Slice(dim, *span), 2) for x in (a, b)))
            for span in itertools.pairwise(ends)
        ]
        return self.concat(list(filter(None, parts)), dim) if all(parts) else None

    def _is_divided(self, x: Value) -> bool:
        """Whether only slices of `x` are used, and no more of it than there is."""
        users = self.users[x]
        slices = [user.result for user in users if user and isinstance(user.op, Slice)]
        return len(slices) == len(users) and sum(y.type.nbytes for y in slices) <= x.type.nbytes

    def _is_better_whole(self, x: Value) -> bool:
        """Whether the slices of `x`, moved towards the inputs, would stop at a wider value such as
        a norm's, or make several calls of cuBLAS out of one."""
        pending = [(x, DEPTH)]
        while pending:
            y, depth = pending.pop()
            node = self.producers.get(y)
            if node is None or isinstance(node.op, Rearrange | Concat):
                continue
            if isinstance(node.op, Elementwise) and depth and (y is x or self._is_private(y)):
                pending += [(operand, depth - 1) for operand in node.operands]
            elif isinstance(node.op, Contract):
                if self._is_one_call(node, x) or self._divides_rows(node, x):
                    return True
            elif y.type.nbytes > x.type.nbytes:
                return True
        return False

    def _is_one_call(self, product: Node, x: Value) -> bool:
        """Whether all of `x` is used, in parts whose weights are too large for a kernel to take,
        or in parts of a float32 product itself, which are views. On a mesh the parts are always
        apart, so that each weight can be tiled on its own."""
        parts = [user.result.type.nbytes for user in self.users[x] if user]
        share = Contract.weight_size(product) * min(parts) // x.type.nbytes
        is_large = share > Contract.largest_fused_weight(product)
        is_large |= product.result is x and x.dtype == torch.float32
        return is_large and sum(parts) == x.type.nbytes and not self.is_sharded

    def _divides_rows(self, product: Node, x: Value) -> bool:
        """Whether the slices of `x` share all its rows out, as among a class token and the others.
        Each would get a product of its own with the same weight."""
        assert isinstance(product.op, Contract)
        users, op = list(filter(None, self.users[x])), product.op
        labels = {op.result[user.op.dim] for user in users if isinstance(user.op, Slice)}
        weight = op.left if len(op.left) < len(op.right) else op.right
        is_covered = sum(user.result.type.nbytes for user in users) == x.type.nbytes
        return is_covered and labels.isdisjoint(weight) and not self.is_sharded

    def _summed_parts(self, x: Value, dims: Sequence[int]) -> Value | None:
        """A sum across computed parts is taken of each, by the kernel that computes it."""
        node = self.producers.get(x)
        if node and node.op == Elementwise("cast"):
            node = self.producers.get(node.operands[0])
        if not node or not isinstance(node.op, Concat) or node.op.dim in dims or self.is_sharded:
            return None
        makers = (self.producers.get(part) for part in node.operands)
        if not all(maker and isinstance(maker.op, Elementwise) for maker in makers):
            return None
        sums = [self.reduce("sum", self.cast(part, x.dtype), dims) for part in node.operands]
        return self.concat(sums, node.op.dim - sum(dim < node.op.dim for dim in dims))
