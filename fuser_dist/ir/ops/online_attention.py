"""Attention as generated kernels compute it: forward keeps each query's statistics, and backward
gets every probability back from them, as `exp(logit - peak) / total`.

The two are kept apart, since near -1e9 a log-sum-exp has no digits left for the log of the sum.
A peak is one of its query's logits, and no other exceeds it by more than 9. A query whose logits
are all -inf has the lowest float as its peak and a total of 1, and gives zeros.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node, Shape, TensorType, Value
from fuser_dist.ir.op import FillingOp, Op, Origin, Work
from fuser_dist.ir.ops import attention_chunks
from fuser_dist.ir.ops.attention_scores import KEY, QUERY, SLAB, WHOLE, Labels, Part, Scores
from fuser_dist.ir.ops.rules import labelled

if TYPE_CHECKING:
    from fuser_dist.ir.builder import Builder

_WIDEST_SUMS = 256
"""The most columns of the keys' and values' gradients that one kernel's registers hold."""
_BLOCK_QUERIES, _BLOCK_ROWS = 64, 4
"""About what a block of the queries' gradient takes at a time."""


@dataclass(frozen=True)
class Online(FillingOp):
    """Its first operands are those that `scores` lists, and its results are the `parts`."""

    scores: Scores
    parts: tuple[Part, ...]

    expensive: ClassVar[bool] = True

    @abstractmethod
    def labels(self, ndim: int) -> tuple[list[Labels], list[Labels]]:
        """Of the operands and of the results, for queries of `ndim` dimensions."""

    def extents(self, node: Node) -> dict[int, int]:
        """By label."""
        operands, results = self.labels(node.operands[0].ndim)
        return _by_label(operands + results, node.operands + node.results)

    def result_types(self, operands: Sequence[Value], slabs: int = 1) -> list[TensorType]:
        """`slabs` are those of a bias's gradient."""
        given, made = self.labels(operands[0].ndim)
        extents = {SLAB: slabs} | _by_label(given, operands)
        return [
            TensorType(tuple(map(extents.__getitem__, own)), part.dtype(operands[0].dtype))
            for part, own in zip(self.parts, made, strict=True)
        ]

    def check(self, node: Node) -> None:
        operands, results = self.labels(node.operands[0].ndim)
        labels, values = operands + results, node.operands + node.results
        require([len(own) for own in labels] == [x.ndim for x in values], "one label a dim")
        extents = self.extents(node)
        shapes = [tuple(extents[label] for label in own) for own in labels]
        require(shapes == [x.shape for x in values], "each label has one extent")
        require(len({x.dtype for x in values[:3]}) == 1, "query, key and value have one dtype")

    def factors(self, node: Node) -> FactorRule:
        whole = (*WHOLE, SLAB) if Part.D_PLANE in self.parts else WHOLE
        return labelled(node, *self.labels(node.operands[0].ndim), whole)

    def evaluate_into(
        self, operands: Sequence[torch.Tensor], results: Sequence[torch.Tensor]
    ) -> None:
        given, made = self.labels(operands[0].ndim)
        parts = dict(zip(self.parts, zip(results, made, strict=True), strict=True))
        attention_chunks.evaluate(self.scores, operands, given, parts)

    def work(self, shapes: Sequence[Shape]) -> Work:
        (*queries, key_width), _, (*_, keys, value_width) = shapes[:3]
        logits = math.prod(queries) * keys
        further = {Part.D_QUERY: key_width, Part.D_KEY: key_width, Part.D_VALUE: value_width}
        terms = key_width + value_width + sum(further.get(part, 0) for part in self.parts)
        # As measured beside forward's: the logits' gradient is half as much again, and its sum for
        # a plane as much once more.
        halves = 2 + (Part.OUTPUT not in self.parts) + 2 * (Part.D_PLANE in self.parts)
        return Work(logits * terms, logits * halves // 2)

    def workspace(self, node: Node) -> int:
        return attention_chunks.workspace(node.operands[0])

    def caveat(self, node: Node) -> str:
        return attention_chunks.SLOW_PATH

    def on_tile(self, operands: Sequence[Origin], results: Sequence[Origin]) -> Op:
        assert self.scores.diagonal is not None
        diagonal = self.scores.diagonal + operands[0][QUERY]
        return replace(self, scores=replace(self.scores, diagonal=diagonal))

    @property
    def sees_positions(self) -> bool:
        return self.scores.diagonal is not None


@dataclass(frozen=True)
class OnlineAttention(Online):
    """Gives the output, and for training the peaks and the totals."""

    blocks: int = 0
    """If every run must give the same bits, how many blocks fill the GPU. Each then adds a bias's
    gradient into a slab that no other touches."""

    def labels(self, ndim: int) -> tuple[list[Labels], list[Labels]]:
        return self.scores.labels(ndim), [part.labels(ndim) for part in self.parts]

    def gradient(
        self, build: Builder, node: Node, cotangents: Sequence[Value | None]
    ) -> Sequence[Value | None]:
        g, (out, peak, total) = cotangents[0], node.results
        assert g is not None
        products = build.elementwise("mul", *(build.cast(x, peak.dtype) for x in (out, g)))
        mean = build.reduce("sum", products, [out.ndim - 1])
        operands = [*node.operands, g, peak, build.elementwise("log2", total), mean]
        extents = self.extents(node)
        found: dict[tuple[Part, Labels], Value] = {}
        for op in self._gradients(build, node):
            types = op.result_types(operands, self._slabs(op.plane, extents, out.ndim))
            results = build.emit(op, operands, types, f"d_{out.name}")
            for part, result in zip(op.parts, results, strict=True):
                found[part, op.plane if part is Part.D_PLANE else ()] = result

        def of_bias(bias: Value, labels: Labels) -> Value | None:
            if not build.needs_gradient(bias):
                return None
            if KEY not in labels:
                # A softmax ignores what is added to all of its logits.
                return build.full(0, bias.dtype, bias.shape)
            if QUERY in labels:
                sums, own = found[Part.D_PLANE, labels], (SLAB, *labels)
            else:
                sums, own = found[Part.D_KEY_BIAS, ()], Part.D_KEY_BIAS.labels(out.ndim)
            dims = [dim for dim, label in enumerate(own) if label not in labels]
            if all(sums.shape[dim] == 1 for dim in dims):
                return build.cast(build.squeeze(sums, dims), bias.dtype)
            return build.cast(build.reduce("sum", sums, dims), bias.dtype)

        heads = [found.get((part, ())) for part in _OF_HEADS]
        shares = [*heads, *map(of_bias, node.operands[3:], self.scores.biases)]
        return shares + [None] * (len(node.operands) - len(shares))

    def _gradients(self, build: Builder, node: Node) -> list[OnlineGradient]:
        """Usually two: one whose blocks own queries, and one whose blocks own keys."""
        heads = zip(_OF_HEADS, node.operands, strict=False)
        wanted = [part for part, x in heads if build.needs_gradient(x)]
        biases = zip(node.operands[3:], self.scores.biases, strict=False)
        trained = dict.fromkeys(own for x, own in biases if build.needs_gradient(x) and KEY in own)
        if any(QUERY not in own for own in trained):
            wanted.append(Part.D_KEY_BIAS)

        ops = []
        of_queries: list[Part] = [part for part in wanted if part is Part.D_QUERY]
        for plane in (own for own in trained if QUERY in own):
            ops.append(OnlineGradient(self.scores, (*of_queries, Part.D_PLANE), plane))
            of_queries = []
        of_keys: list[Part] = [part for part in wanted if part is not Part.D_QUERY]
        groups = [of_queries, of_keys]
        if Part.D_VALUE in of_keys and sum(x.shape[-1] for x in node.operands[1:3]) > _WIDEST_SUMS:
            of_keys.remove(Part.D_VALUE)
            groups.append([Part.D_VALUE])
        return ops + [OnlineGradient(self.scores, tuple(parts)) for parts in groups if parts]

    def _slabs(self, plane: Labels, extents: dict[int, int], ndim: int) -> int:
        batch = range(-ndim, QUERY)
        rows = math.prod(extents[label] for label in batch if label not in plane)
        planes = math.prod(extents[label] for label in batch if label in plane)
        owners = max(planes * -(-extents[QUERY] // _BLOCK_QUERIES), 1)
        return max(min(self.blocks // owners, rows // _BLOCK_ROWS), 1)

    def __str__(self) -> str:
        return f"attention[{self.scores}]"


@dataclass(frozen=True)
class OnlineGradient(Online):
    """After forward's operands come the cotangent, the peaks, the base-2 logs of the totals, and
    each query's `sum(output * cotangent)`, which is the mean of its probabilities' gradients."""

    plane: Labels = ()
    """Those of the bias that `Part.D_PLANE` is for."""

    def labels(self, ndim: int) -> tuple[list[Labels], list[Labels]]:
        saved = [Part.OUTPUT.labels(ndim), *[Part.PEAK.labels(ndim)] * 3]
        results = [
            (SLAB, *self.plane) if part is Part.D_PLANE else part.labels(ndim)
            for part in self.parts
        ]
        return self.scores.labels(ndim) + saved, results

    def adds_into(self, node: Node, result: Value) -> bool:
        """Whether a kernel needs to find zeros in this result."""
        return self.parts[node.results.index(result)] is Part.D_PLANE

    def __str__(self) -> str:
        return f"attention.backward[{', '.join(part.value for part in self.parts)}]"


def _by_label(labels: Sequence[Labels], values: Sequence[Value]) -> dict[int, int]:
    pairs = zip(labels, values, strict=True)
    return {label: n for own, x in pairs for label, n in zip(own, x.shape, strict=True)}


_OF_HEADS = (Part.D_QUERY, Part.D_KEY, Part.D_VALUE)
