"""Marks the functions whose last digits are rounded away, so that kernels may take quick ones.

    %y = exp(%x)          f32            %y = exp[quick](%x)
    %z = cast(%y)         bf16     ->    %z = cast(%y)

A kernel of a half type has time for about 25 instructions for each element, and CUDA's `erf` alone
takes as many. This comes before forward and backward are parted, so both find the same bits.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from fuser_dist.ir.dtypes import HALVES, QUARTERS, widened
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise
from fuser_dist.ir.ops.elementwise import COMPARISONS, TABLE

_STEPS = frozenset(
    {"floor", "ceil", "trunc", "round", "floor_divide", "trunc_divide", "remainder", "fmod"}
)
_PERIODIC = frozenset({"sin", "cos", "tan"})
"""They keep only the last digits of a large operand."""


def mark_quick_math(graph: Graph) -> Graph:
    wide: set[Value] = {x for x in graph.outputs if x.dtype not in HALVES}
    """The values whose digits all reach an output."""
    exact: set[Value] = set()
    """Those that reach a step, as a logarithm that is floored does."""
    marked = {}
    for node in reversed(graph.nodes):
        is_wide, is_exact = (not found.isdisjoint(node.results) for found in (wide, exact))
        if is_wide:
            wide.update(x for x in node.operands if x.dtype not in HALVES)
        if _is_step(node) or (is_exact and not _rounds_operands(node)):
            exact.update(node.operands)
        if _has_quick_form(node) and not is_wide and not is_exact:
            assert isinstance(node.op, Elementwise)
            marked[node] = replace(node, op=replace(node.op, is_quick=True))
    return graph.with_replaced(marked)


def _has_quick_form(node: Node) -> bool:
    if not isinstance(node.op, Elementwise) or TABLE[node.op.name].quick is None:
        return False
    return widened(node.result.dtype) == torch.float32


def _is_step(node: Node) -> bool:
    if not isinstance(node.op, Elementwise):
        return False
    if node.op.name in COMPARISONS:
        return node.operands[0].dtype not in HALVES
    dtype = node.result.dtype
    is_coarse_cast = node.op.name == "cast" and (dtype in QUARTERS or not dtype.is_floating_point)
    return is_coarse_cast or node.op.name in _STEPS | _PERIODIC


def _rounds_operands(node: Node) -> bool:
    """Within a kernel, a value of a half type is otherwise held in a float."""
    if not isinstance(node.op, Elementwise):
        return node.op.expensive and all(x.dtype != torch.float32 for x in node.operands)
    return node.op.name in COMPARISONS or (node.op.name == "cast" and node.result.dtype in HALVES)
