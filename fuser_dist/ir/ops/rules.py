"""Factor rules that several ops share."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence

from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Node
from host_ir.program import Operator

Labels = Sequence[Hashable]


def labelled(
    node: Node,
    operands: Sequence[Labels],
    results: Sequence[Labels],
    whole: Iterable[Hashable] = (),
    operator: Operator = "sum",
) -> FactorRule:
    """The rule in which each dimension is one factor, and dimensions with one label share it."""
    extents: dict[Hashable, int] = {}
    for value, labels in zip(node.operands + node.results, [*operands, *results], strict=True):
        extents.update(zip(labels, value.shape, strict=True))
    factors = {label: (factor,) for factor, label in enumerate(extents)}
    return FactorRule(
        tuple(extents.values()),
        tuple(tuple(factors[label] for label in labels) for labels in operands),
        tuple(tuple(factors[label] for label in labels) for labels in results),
        frozenset(factors[label][0] for label in whole),
        operator,
    )


def aligned(node: Node, but: int | None = None) -> FactorRule:
    """Operands and result share each dimension, `but` one that each has whole and to itself."""
    count = len(node.operands) + 1
    dims = range(node.result.ndim)
    labels = [[("own", i) if dim == but else dim for dim in dims] for i in range(count)]
    whole = [] if but is None else [own[but] for own in labels]
    return labelled(node, labels[:-1], labels[-1:], whole)


def opaque(node: Node) -> FactorRule:
    """Every dimension is whole and unrelated to the others."""
    values = node.operands + node.results
    labels = [[(i, dim) for dim in range(value.ndim)] for i, value in enumerate(values)]
    count = len(node.operands)
    return labelled(node, labels[:count], labels[count:], (x for own in labels for x in own))
