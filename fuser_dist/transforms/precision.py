"""Rewrites of a captured graph that put values in bf16."""

from __future__ import annotations

import math

import torch

from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange, Reshape
from fuser_dist.transforms.substitution import Counterparts

_CAST, _ADD = Elementwise("cast"), Elementwise("add")
_LEAST_EXTENT = 16
"""A product with a shorter side, as of coordinates, gains nothing from the tensor cores."""


def in_bfloat16(graph: Graph) -> Graph:
    """Matrix products of float32 take and give bf16. So does each sum along a residual stream,
    which starts where an input in bf16 is widened."""
    build = Builder()
    values = Counterparts(graph, build)
    stream = {x for x in graph.inputs if x.dtype == torch.bfloat16}
    for node in graph.nodes:
        operands, build.source = values.operands_of(node), node.source
        is_wide = node.results[0].dtype == torch.float32
        is_on_stream = not stream.isdisjoint(node.operands)
        if is_wide and _is_matrix_product(node) and operands[0].dtype == torch.float32:
            operands = [_narrowed(build, x) for x in operands]
            type = TensorType(node.result.shape, torch.bfloat16)
            values[node.result] = build.cast(build.emit(node.op, operands, type), torch.float32)
            continue
        values.repeat(node)
        if is_wide and is_on_stream and (node.op in (_CAST, _ADD) or _keeps_elements(node)):
            stream.add(node.result)
            if node.op == _ADD:
                rounded = build.cast(values[node.result], torch.bfloat16)
                values[node.result] = build.cast(rounded, torch.float32)
    return values.finish()


def _is_matrix_product(node: Node) -> bool:
    if not isinstance(op := node.op, Contract):
        return False
    extents = dict(zip(op.left + op.right, sum((x.shape for x in node.operands), ()), strict=True))
    sides = (
        math.prod(extent for label, extent in extents.items() if label not in without)
        for without in (op.left, op.right, op.result)
    )
    return min(sides) >= _LEAST_EXTENT


def _keeps_elements(node: Node) -> bool:
    is_view = isinstance(node.op, Rearrange | Reshape)
    return is_view and node.result.type.nbytes == node.operands[0].type.nbytes


def _narrowed(build: Builder, x: Value) -> Value:
    """Cast before its views, so that a weight is cast as it lies."""
    node = build.producers.get(x)
    if not node or not isinstance(node.op, Rearrange | Reshape):
        return build.cast(x, torch.bfloat16)
    type = TensorType(x.shape, torch.bfloat16)
    return build.emit(node.op, [_narrowed(build, node.operands[0])], type, x.name)
