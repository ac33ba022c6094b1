"""Which dimensions of a segment's values are one axis of its loops."""

from __future__ import annotations

from collections.abc import Collection

from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Concat, Elementwise, Full, Put, Rearrange, Reshape, Slice, Take

Dimension = tuple[Value, int]


class Axes:
    """Joins the dimensions that the ops' factor rules equate.

    A `loose` value joins nothing where it is used elementwise, and so may serve tensors that lie
    differently. Constants are always loose.
    """

    def __init__(self, graph: Graph, loose: Collection[Value] = ()) -> None:
        self._parents: dict[Dimension, Dimension] = {}
        self.constants: set[Value] = set()
        self.loose = set(loose)
        for node in graph.nodes:
            is_map = isinstance(node.op, Elementwise | Rearrange | Full | Reshape | Slice | Concat)
            if is_map and self.constants.issuperset(node.operands):
                self.constants.add(node.result)
                self.loose.add(node.result)
                continue
            if isinstance(node.op, Rearrange) and node.operands[0] in self.loose:
                self.loose.add(node.result)
                continue
            rule = node.op.factors(node)
            tensors = list(
                zip(node.operands + node.results, rule.operands + rule.results, strict=True)
            )
            if isinstance(node.op, Take | Put):
                del tensors[0]  # The table is looked up in, not looped over.
            first: dict[tuple[int, ...], Dimension] = {}
            for value, factors in tensors:
                if is_map and value in self.loose:
                    continue
                for dim, factor in enumerate(factors):
                    own = self.find((value, dim))
                    root = self.find(first.setdefault(factor, own))
                    if own != root:
                        self._parents[own] = root

    def find(self, dimension: Dimension) -> Dimension:
        while dimension in self._parents:
            dimension = self._parents[dimension]
        return dimension
