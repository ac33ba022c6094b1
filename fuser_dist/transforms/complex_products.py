"""Writes a product of complex numbers in real ones, as rotary embeddings use it.

    view_as_real(view_as_complex(pairs) * turns)

ATen evaluates all arithmetic on complex types, an op at a time. This way it only views `turns`.
"""

from __future__ import annotations

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Node, TensorType, Value
from fuser_dist.ir.ops import Aten, Rearrange
from fuser_dist.ir.ops.aten import Operand
from fuser_dist.ir.term import Term

_aten = torch.ops.aten
_AS_REAL = Aten(_aten.view_as_real.default, (Operand(0),))
_AS_COMPLEX = Aten(_aten.view_as_complex.default, (Operand(0),))
_PRODUCT = Aten(_aten.mul.Tensor, (Operand(0), Operand(1)))


def real_product(build: Builder, node: Node, x: Value) -> Value | None:
    """The result of `node` on the operand `x`, if it views a product as real."""
    product = build.producers.get(x)
    if node.op != _AS_REAL or product is None or product.op != _PRODUCT:
        return None
    if any(factor.dtype != x.dtype for factor in product.operands):
        return None
    (a, b), (c, d) = (_parts(build, factor) for factor in product.operands)
    return build.concat([(a * c - b * d).value, (a * d + b * c).value], x.ndim)


def _parts(build: Builder, x: Value) -> list[Term]:
    """The real and the imaginary one, each with a last dimension of extent 1."""
    pairs = _pairs(build, x)
    return [Term(build, build.slice(pairs, x.ndim, part, part + 1)) for part in (0, 1)]


def _pairs(build: Builder, x: Value) -> Value:
    node = build.producers.get(x)
    if node and node.op == _AS_COMPLEX:
        return node.operands[0]
    if node and isinstance(node.op, Rearrange):
        (inner,) = node.operands
        return build.rearrange(_pairs(build, inner), [*node.op.dims, inner.ndim], (*x.shape, 2))
    return build.emit(_AS_REAL, [x], TensorType((*x.shape, 2), x.dtype.to_real()), x.name)
