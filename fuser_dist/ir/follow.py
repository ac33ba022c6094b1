"""Follows one dimension through some nodes, to see whether they can work on chunks of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from fuser_dist.ir.graph import Node, Value
from fuser_dist.ir.ops import Elementwise, Rearrange


@dataclass(frozen=True)
class Thread:
    dims: Mapping[Value, int]
    """Where the dimension lies in each value that has it."""
    summed: frozenset[Value]
    """The values that are sums over it, of which each chunk gives a share."""


def follow(nodes: Iterable[Node], value: Value, dim: int) -> Thread | None:
    touching: dict[Value, list[Node]] = defaultdict(list)
    for node in (nodes := list(nodes)):
        for x in node.operands + node.results:
            touching[x].append(node)
    dims, summed = {value: dim}, set[Value]()
    factors: dict[Node, tuple[int, ...]] = {}
    pending = [value]
    while pending:
        value = pending.pop()
        for node in touching[value]:
            rule = node.op.factors(node)
            tensors = list(
                zip(node.operands + node.results, rule.operands + rule.results, strict=True)
            )
            found = {own[dims[value]] for x, own in tensors if x is value}
            if node in factors:
                if found != {factors[node]}:
                    return None
                continue
            factor = factors[node] = found.pop()
            if found or len(factor) != 1 or factor[0] in rule.whole:
                return None
            for x, own in tensors:
                if factor in own:
                    pending += [x] * (x not in dims)
                    if dims.setdefault(x, own.index(factor)) != own.index(factor):
                        return None
                elif any(factor[0] in each for each in own):
                    return None
                elif x in node.results:
                    if rule.operator != "sum":
                        return None
                    summed.add(x)
    for node in nodes:
        if not summed.isdisjoint(node.operands):
            is_cast = node.op == Elementwise("cast") and node.result.dtype.is_floating_point
            if not is_cast and not isinstance(node.op, Rearrange):
                return None
            summed.add(node.result)
    return Thread(dims, frozenset(summed)) if summed.isdisjoint(dims) else None
