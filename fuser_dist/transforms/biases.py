"""Adds a linear layer's bias before its product is rounded."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Graph, Node, TensorType, Value
from fuser_dist.ir.ops import Contract, Elementwise, Rearrange


def add_biases_unrounded(graph: Graph) -> Graph:
    """Eager's linear layer of a half type adds its bias to float32 sums, and rounds once.

    This comes after differentiation, so that the gradients stay in the half type.
    """
    replaced: dict[Node, Sequence[Node]] = {}
    for node in graph.nodes:
        if node.op != Elementwise("add") or node.result.dtype not in HALVES:
            continue
        sums, bias = node.operands
        product, spread = graph.producers.get(sums), graph.producers.get(bias)
        vector = spread.operands[0] if spread and isinstance(spread.op, Rearrange) else bias
        is_private = len(graph.users[sums]) == 1 and sums not in graph.outputs
        if not (product and isinstance(product.op, Contract) and is_private and vector.ndim <= 1):
            continue
        wide = TensorType(sums.shape, torch.float32)
        terms = tuple(Value(f"{node.result.name}_{name}", wide) for name in ("product", "bias"))
        total = Value(f"{node.result.name}_unrounded", wide)
        replaced[node] = [
            replace(product, results=terms[:1]),
            Node(Elementwise("cast"), (bias,), terms[1:], node.source),
            Node(node.op, terms, (total,), node.source),
            Node(Elementwise("cast"), (total,), node.results, node.source),
        ]
    nodes = tuple(new for node in graph.nodes for new in replaced.get(node, [node]))
    return Graph(graph.inputs, nodes, graph.outputs).pruned()
