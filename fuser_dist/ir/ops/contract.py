"""The one product: linear layers, matmul and einsum are all contractions."""

from __future__ import annotations

import math
import string
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from fuser_dist.errors import require
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import Op, Work
from fuser_dist.ir.ops.rules import labelled

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

MANY_ROWS = 1 << 14
"""Enough to give each multiprocessor a few tiles."""
HAS_WIDE_RESULTS = "dtype_out" in torch.ops.aten.bmm.overloads()
"""From torch 2.8, and only on a GPU, cuBLAS gives a float32 product of half matrices."""


class Sides(NamedTuple):
    """Of each matrix product in a contraction."""

    rows: int
    columns: int
    terms: int


@dataclass(frozen=True)
class Contract(Op):
    """A two-operand einsum. Each label is in at least two of the three tuples, once in each.

    Half types are summed in float32. A float32 result has those sums as they are, unrounded.
    """

    left: tuple[int, ...]
    right: tuple[int, ...]
    result: tuple[int, ...]

    expensive: ClassVar[bool] = True

    def check(self, node: Node) -> None:
        labels, values = (self.left, self.right, self.result), node.operands + node.results
        require([len(set(own)) for own in labels] == [x.ndim for x in values], "one label a dim")
        require(1 not in Counter(sum(labels, ())).values(), "each label is used twice or more")
        left, right, result = (x.dtype for x in values)
        require(left == right, "the operands have one dtype")
        require(result in (left, widened(left)), "the result has that dtype, or its sums'")
        extents = set(zip(sum(labels, ()), sum((x.shape for x in values), ()), strict=True))
        require(len(extents) == len(dict(extents)), "each label has one extent")

    def factors(self, node: Node) -> FactorRule:
        return labelled(node, [self.left, self.right], [self.result])

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        dtype = types[0].dtype
        return [torch.einsum(self.equation, *(x.to(dtype) for x in operands)).to(dtype)]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (left, right), (g,) = node.operands, cotangents
        assert g is not None
        g = build.cast(g, left.dtype)
        return [
            build.contract(g, self.result, right, self.right, self.left),
            build.contract(g, self.result, left, self.left, self.right),
        ]

    def work(self, shapes: Sequence[Shape]) -> Work:
        extents = dict(zip(self.left + self.right, shapes[0] + shapes[1], strict=True))
        return Work(math.prod(extents.values()))

    def sides(self, left: Shape, right: Shape) -> Sides:
        extents = dict(zip(self.left + self.right, left + right, strict=True))

        def side(lacking: tuple[int, ...]) -> int:
            return math.prod(n for label, n in extents.items() if label not in lacking)

        return Sides(side(self.right), side(self.left), side(self.result))

    @staticmethod
    def weight_size(node: Node) -> int:
        """The elements of the operand with fewer dimensions, or else of the right one."""
        return math.prod(min(reversed(node.operands), key=lambda x: x.ndim).shape)

    @staticmethod
    def largest_fused_weight(node: Node) -> int:
        """The most elements of a weight whose product fuses with its neighbours. A larger one,
        streamed past a block's few rows, costs more in L2 traffic than fusion saves."""
        rows = math.prod(node.result.shape[:-1])
        return 384 * 384 if rows >= MANY_ROWS else 256 * 512

    @staticmethod
    def has_small_weight(node: Node) -> bool:
        return Contract.weight_size(node) <= Contract.largest_fused_weight(node)

    @property
    def equation(self) -> str:
        letters = dict(zip(dict.fromkeys(self.left + self.right), string.ascii_letters))  # noqa: B905
        left, right, result = (
            "".join(letters[label] for label in labels)
            for labels in (self.left, self.right, self.result)
        )
        return f"{left},{right}->{result}"

    def __str__(self) -> str:
        return f"contract[{self.equation}]"


@dataclass(frozen=True)
class AddProduct(Op):
    """The `product` of the first two operands plus the third, rounded once: cuBLAS's own form."""

    product: Contract
    applies_gelu: bool = False
    """In its tanh form, to the sum."""

    expensive: ClassVar[bool] = True

    def check(self, node: Node) -> None:
        self.product.check(Node(self.product, node.operands[:2], node.results))
        require(node.operands[2].type == node.result.type, "the addend has the result's type")

    def factors(self, node: Node) -> FactorRule:
        left, right, result = self.product.left, self.product.right, self.product.result
        summed = [label for label in left if label not in result]
        return labelled(node, [left, right, result], [result], whole=summed)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        left, right, addend = (x.to(widened(x.dtype)) for x in operands)
        total = torch.einsum(self.product.equation, left, right) + addend
        if self.applies_gelu:
            total = F.gelu(total, approximate="tanh")
        return [total.to(types[0].dtype)]

    def work(self, shapes: Sequence[Shape]) -> Work:
        return self.product.work(shapes[:2])

    def __str__(self) -> str:
        return f"add_product[{self.product.equation}{', gelu' if self.applies_gelu else ''}]"
