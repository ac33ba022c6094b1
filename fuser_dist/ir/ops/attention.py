"""Attention as one op, so that its logits are never a value of the graph."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import torch

from fuser_dist.errors import require
from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import Op, Work
from fuser_dist.ir.ops import attention_chunks
from fuser_dist.ir.ops.attention_kernels import KEY, KEY_WIDTH, QUERY, VALUE_WIDTH, Labels
from fuser_dist.ir.ops.elementwise import Elementwise
from fuser_dist.ir.ops.rules import labelled
from fuser_dist.ir.ops.views import Rearrange

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

WHOLE = (KEY, KEY_WIDTH, VALUE_WIDTH)


@dataclass(frozen=True)
class Attention(Op):
    """`softmax(scale * query @ key.mT + biases[0] + biases[1] + ...) @ value`.

    The operands are the query, the key, the value and the biases. The first three are [..., rows,
    heads, sequence, width]. Each bias has only some of the logits' dimensions, which `biases`
    lists in order, counted from the end. A query whose logits are all -inf gives zeros.
    """

    scale: float
    biases: tuple[Labels, ...]

    expensive: ClassVar[bool] = True

    def labels(self, ndim: int) -> tuple[list[Labels], Labels]:
        """The labels of the operands' dimensions, and of the result's."""
        batch = tuple(range(-ndim, QUERY))
        query, key = (*batch, QUERY, KEY_WIDTH), (*batch, KEY, KEY_WIDTH)
        return [query, key, (*batch, KEY, VALUE_WIDTH), *self.biases], (*batch, QUERY, VALUE_WIDTH)

    def check(self, node: Node) -> None:
        operands, result = self.labels(node.result.ndim)
        labels, values = [*operands, result], node.operands + node.results
        require(node.result.ndim >= 4, "there are rows and heads")
        require([len(own) for own in labels] == [x.ndim for x in values], "one label a dim")
        extents = set(zip(sum(labels, ()), sum((x.shape for x in values), ()), strict=True))
        require(len(extents) == len(dict(extents)), "each label has one extent")
        dtypes = {x.dtype for x in node.operands[:3] + node.results}
        require(len(dtypes) == 1, "query, key, value and result have one dtype")

    def factors(self, node: Node) -> FactorRule:
        operands, result = self.labels(node.result.ndim)
        return labelled(node, operands, [result], WHOLE)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return self.evaluate_by_filling(operands, types, device)

    def evaluate_into(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> None:
        labels, _ = self.labels(operands[0].ndim)
        attention_chunks.forward(operands, labels, self.scale, results[0])

    def work(self, shapes: Sequence[Shape]) -> Work:
        (*queries, key_width), _, (*_, keys, value_width) = shapes[:3]
        logits = math.prod(queries) * keys
        return Work(logits * (key_width + value_width), logits)

    def workspace(self, node: Node, gpu: bool) -> int:
        return attention_chunks.workspace(node.operands[:3], node.operands[3:], gpu)

    def caveat(self, node: Node) -> str:
        return attention_chunks.caveat(node.operands)

    def with_heads(self, node: Node) -> Sequence[Value]:
        """The operands and results that are [..., heads, sequence, width]."""
        return (*node.operands[:3], node.result)

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        (g,) = cotangents
        assert g is not None
        wanted = {i: x for i, x in enumerate(node.operands) if build.needs_gradient(x)}
        # A bias's gradient is a sum over rows, which may go on across ranks: it stays wide.
        types = [
            x.type if i < 3 else TensorType(x.shape, widened(x.dtype)) for i, x in wanted.items()
        ]
        op = AttentionGradient(self, tuple(wanted))
        results = build.emit(op, [*node.operands, g], types, "d_attention")
        found = dict(zip(wanted, results, strict=True))
        return [
            build.cast(found[i], x.dtype) if i in found else None
            for i, x in enumerate(node.operands)
        ]

    def __str__(self) -> str:
        return f"attention[scale={self.scale:.4g}]"


@dataclass(frozen=True)
class AttentionGradient(Op):
    """Takes the operands of `forward` and its cotangent; gives the gradients of those `wanted`."""

    forward: Attention
    wanted: tuple[int, ...]

    expensive: ClassVar[bool] = True

    def check(self, node: Node) -> None:
        *operands, cotangent = node.operands
        self.forward.check(Node(self.forward, tuple(operands), (cotangent,)))
        shapes = [operands[i].shape for i in self.wanted]
        require(shapes == [x.shape for x in node.results], "gradients have their operands' shapes")

    def factors(self, node: Node) -> FactorRule:
        operands, result = self.forward.labels(node.operands[0].ndim)
        return labelled(node, [*operands, result], [operands[i] for i in self.wanted], WHOLE)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return self.evaluate_by_filling(operands, types, device)

    def evaluate_into(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> None:
        *primals, cotangent = operands
        labels, _ = self.forward.labels(cotangent.ndim)
        wanted = dict(zip(self.wanted, results, strict=True))
        attention_chunks.backward(primals, labels, self.forward.scale, cotangent, wanted)

    def work(self, shapes: Sequence[Shape]) -> Work:
        """Forward runs again, and then there are five products for its two."""
        multiplications, logits = self.forward.work(shapes)
        return Work(7 * multiplications // 2, 4 * logits)

    def workspace(self, node: Node, gpu: bool) -> int:
        return 2 * attention_chunks.workspace(node.operands[:3], node.operands[3:-1], gpu)

    def caveat(self, node: Node) -> str:
        return attention_chunks.caveat(node.operands[:-1])

    def with_heads(self, node: Node) -> Sequence[Value]:
        gradients = (x for i, x in zip(self.wanted, node.results, strict=True) if i < 3)
        return (*node.operands[:3], node.operands[-1], *gradients)

    def __str__(self) -> str:
        return f"{self.forward}.backward"


def scaled_dot_product_attention(
    build: Builder, query: Value, key: Value, value: Value, bias: Value | None, scale: float
) -> Value:
    """Emits attention on operands that broadcast as torch's do."""
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (query, key, value)))
    missing = range(len(batch), 2)
    operands = [
        build.unsqueeze(build.broadcast(x, (*batch, *x.shape[-2:])), missing)
        for x in (query, key, value)
    ]
    terms = []
    if bias is not None:
        logits = build.broadcast(bias, (*batch, query.shape[-2], key.shape[-2]))
        logits = build.unsqueeze(logits, missing)
        terms = bias_terms(build, logits, range(-logits.ndim, 0), math.prod(logits.shape))
    op = Attention(scale, tuple(labels for _, labels in terms))
    type = TensorType((*operands[0].shape[:-1], value.shape[-1]), query.dtype)
    return build.squeeze(build.emit(op, operands + [x for x, _ in terms], type), missing)


def bias_terms(
    build: Builder, bias: Value, labels: Sequence[int | None], logits: int
) -> list[tuple[Value, Labels]]:
    """Values that add up to `bias`, free of broadcasts, with their labels.

    A sum is taken apart when only that keeps it smaller than the `logits`. A dimension of extent 1
    may have no label.
    """
    node = build.producers.get(bias)
    match node and (node.op, node.operands):
        case Rearrange(dims), (x,):
            inner = [labels[dims.index(dim)] if dim in dims else None for dim in range(x.ndim)]
            return bias_terms(build, x, inner, logits)
        case Elementwise("cast"), (x,) if x.dtype.is_floating_point:
            terms = bias_terms(build, x, labels, logits)
            return [(build.cast(term, bias.dtype), own) for term, own in terms]
        case Elementwise("add"), addends if math.prod(bias.shape) == logits:
            terms = [term for x in addends for term in bias_terms(build, x, labels, logits)]
            if all(math.prod(term.shape) < logits for term, _ in terms):
                return terms
    ordered = tuple(sorted(label for label in labels if label is not None))
    return [(build.rearrange(bias, map(labels.index, ordered)), ordered)]
