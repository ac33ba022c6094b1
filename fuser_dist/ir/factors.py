"""Factor rules: how the dimensions of an op's operands and results correspond.

A rule is an einsum-like map from dimensions to numbered factors. A matrix product is
`(i)(k), (k)(j) -> (i)(j)`; flattening two dimensions is `(i)(j) -> (i j)`. Sharding and scheduling
read these rules and need know no op by name.
"""

from __future__ import annotations

from dataclasses import dataclass

from host_ir.program import Operator

Dimension = tuple[int, ...]
"""The factors whose product a dimension is, outermost first."""


@dataclass(frozen=True)
class FactorRule:
    """A factor is free, reduced or whole.

    The op works on any slice of a free factor alone. Slices of a reduced factor give partial
    results, which `operator` combines. A whole factor cannot be split.
    """

    extents: tuple[int, ...]
    operands: tuple[tuple[Dimension, ...], ...]
    results: tuple[tuple[Dimension, ...], ...]
    whole: frozenset[int] = frozenset()
    operator: Operator = "sum"

    def reduced(self, result: int = 0) -> frozenset[int]:
        """The factors that are reduced in a result: those it lacks, unless they are whole."""
        kept = {factor for dimension in self.results[result] for factor in dimension}
        return frozenset(range(len(self.extents))) - kept - self.whole
