"""Has cuBLAS apply the tanh GELU of GPT-2 and Gemma to a product that nothing else reads.

    %h = add_product(%x, %w, %bias)      ->    %y = add_product[gelu](%x, %w, %bias)
    %y = 0.5 * %h * (1 + tanh(...))

Models spell that formula in many ways, so it is known by its values: sums, products and tanh make
only smooth functions. cuBLAS has no exact GELU, and its ReLU is not documented to keep a NaN.
"""

from __future__ import annotations

from dataclasses import replace

import torch
import torch.nn.functional as F

from fuser_dist.ir.behind import unviewed
from fuser_dist.ir.dtypes import HALVES
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import AddProduct, Elementwise, Full, Reshape
from fuser_dist.ir.ops.elementwise import TABLE

_SMOOTH = ("cast", "add", "mul", "square", "pow", "tanh")
_ALIGNED = 8


def fold_activations(graph: Graph) -> Graph:
    folded: dict[Node, Node] = {}
    for node in graph.nodes:
        if not _has_epilogue(node):
            continue
        last = _last_view(graph, node)
        if result := _gelu_of(graph, last.result):
            assert isinstance(node.op, AddProduct)
            folded[node] = replace(node, op=replace(node.op, applies_gelu=True))
            folded[graph.producers[result]] = replace(folded.get(last, last), results=(result,))
    return graph.with_replaced(folded)


def _has_epilogue(node: Node) -> bool:
    """With unaligned widths, cuBLAS's kernel with GELU takes four times as long as that without."""
    if not isinstance(node.op, AddProduct) or node.result.dtype not in HALVES:
        return False
    return all(x.shape[-1] % _ALIGNED == 0 for x in node.operands[:2] + node.results)


def _last_view(graph: Graph, node: Node) -> Node:
    """Of the reshapes that alone read a node's result, as a layer on flattened rows has."""
    while len(users := graph.users[node.result]) == 1 and node.result not in graph.outputs:
        if not isinstance(users[0].op, Reshape):
            break
        node = users[0]
    return node


def _gelu_of(graph: Graph, x: Value) -> Value | None:
    """The value that is GELU of `x`, if all uses of `x` end in it."""
    probes = torch.linspace(-8, 8, 161, dtype=torch.float64, device="cpu")
    expected = F.gelu(probes, approximate="tanh")
    known, pending = {x: probes}, set(graph.users[x])
    while pending and known.keys().isdisjoint(graph.outputs):
        node = min(pending, key=graph.positions.__getitem__)
        pending.remove(node)
        if (values := _evaluated(graph, node, known)) is None:
            return None
        is_last = not pending and node.result.dtype == x.dtype
        if is_last and torch.allclose(values, expected, rtol=0, atol=1e-6):
            return node.result
        known[node.result] = values
        pending.update(graph.users[node.result])
    return None


def _evaluated(graph: Graph, node: Node, known: dict[Value, torch.Tensor]) -> torch.Tensor | None:
    """If it is a smooth op of known values and constants."""
    if not isinstance(node.op, Elementwise) or node.op.name not in _SMOOTH:
        return None
    if not node.result.dtype.is_floating_point:
        return None
    operands = []
    for operand in node.operands:
        maker = graph.producers.get(unviewed(graph.producers, operand))
        if operand in known:
            operands.append(known[operand])
        elif maker and isinstance(maker.op, Full):
            operands.append(torch.tensor(maker.op.value, dtype=torch.float64, device="cpu"))
        else:
            return None
    return TABLE[node.op.name].evaluate(*operands)
