"""Reads a long row once, where a variance or a softmax would read it twice.

With n, m and s the count, the mean and the sum of squares of a rank's own part of a row,
`sum((x - c)^2)` is `s + n (m - c)^2`. With its maximum m and s = `sum(exp(x - m))`,
`sum(exp(x - c))` is `s exp(m - c)`. Both hold for any `c`, so `c` may come from other ranks.

An infinite element makes `s` NaN. So it does the plain sum if `c` is the row's own mean or maximum,
but about any other `c`, as in `logsumexp`, the plain sum is infinite.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from fuser_dist.ir.behind import elementwise_name
from fuser_dist.ir.graph import Graph, Node, Value
from fuser_dist.ir.ops import Elementwise, Rearrange, Reduce, Summarize
from fuser_dist.sharding.reshard import Reshard
from fuser_dist.sharding.sharding import Piece
from fuser_dist.sharding.tiles import TileBuilder, sharding_of

LONG_ROW = 16384
"""Up to this many elements stay in a block's registers, where two passes cost nothing."""


class _SecondPass(NamedTuple):
    statistic: Summarize
    x: Value
    center: Value
    dims: tuple[int | None, ...]
    """How the center is rearranged to the shape of the result."""
    is_own_center: bool
    """Whether the center is the row's own mean or maximum."""


def in_one_pass(graph: Graph) -> Graph:
    seconds = {node: found for node in graph.nodes if (found := _second_pass(graph, node))}
    if not seconds:
        return graph
    build = TileBuilder(graph.values)
    wanted = {(each.x, each.statistic) for each in seconds.values()}
    summaries: dict[tuple[Value, Summarize], Sequence[Value]] = {}

    def summary(node: Node, x: Value, statistic: Summarize) -> Sequence[Value]:
        if (x, statistic) not in summaries:
            names = (
                ("count", "mean", "squares")
                if statistic.statistic == "welford"
                else ("peak", "powers")
            )
            results = [build.tile(name, x.dtype, sharding_of(node.result)) for name in names]
            summaries[x, statistic] = build.add(statistic, [x], results).results
        return summaries[x, statistic]

    for node in graph.nodes:
        build.source = node.source
        if node in seconds:
            second = seconds[node]
            _merge(build, node.result, summary(node, second.x, second.statistic), second)
            continue
        match node.op:
            case Reduce("sum", dims) if (
                key := (node.operands[0], Summarize("welford", dims))
            ) in wanted:
                build.add(Elementwise("mul"), summary(node, *key)[:2], node.results)
            case Reduce("max", dims) if (
                key := (node.operands[0], Summarize("softmax", dims))
            ) in wanted:
                build.add(Elementwise("copy"), summary(node, *key)[:1], node.results)
            case _:
                build.nodes.append(node)
    return build.finish(graph.inputs, graph.outputs)


def _merge(build: TileBuilder, total: Value, summary: Sequence[Value], second: _SecondPass) -> None:
    def apply(name: str, *operands: Value, dtype: torch.dtype = total.dtype) -> Value:
        return build.emit(Elementwise(name), operands, name, dtype, sharding_of(total))

    *count, own_center, own_total = summary
    center = build.emit(
        Rearrange(second.dims), [second.center], second.center.name, total.dtype, sharding_of(total)
    )
    shift = apply("sub", own_center, center)
    if count:
        build.add(
            Elementwise("add"), [own_total, apply("mul", count[0], apply("square", shift))], [total]
        )
    elif second.is_own_center:
        build.add(Elementwise("mul"), [own_total, apply("exp", shift)], [total])
    else:
        # Where `s` is NaN the maximum is infinite or NaN, and its power is the whole sum.
        power, is_nan = apply("exp", shift), apply("ne", own_total, own_total, dtype=torch.bool)
        build.add(Elementwise("where"), [is_nan, power, apply("mul", own_total, power)], [total])


def _second_pass(graph: Graph, node: Node) -> _SecondPass | None:
    if not isinstance(node.op, Reduce) or node.op.operator != "sum":
        return None
    (summed,), dims = node.operands, node.op.dims
    if math.prod(summed.shape[dim] for dim in dims) <= LONG_ROW:
        return None
    outer = graph.producers.get(summed)
    if not outer or elementwise_name(outer) not in ("square", "exp"):
        return None
    difference = graph.producers.get(outer.operands[0])
    if not difference or difference.op != Elementwise("sub"):
        return None
    x, spread = difference.operands[0], graph.producers.get(difference.operands[1])
    if not spread or not isinstance(spread.op, Rearrange):
        return None
    along = [spread.op.dims[dim] for dim in dims]
    # Every rank needs the row's one center, which a tiled dimension would leave some without.
    tilings = sharding_of(spread.operands[0]).dimensions
    if x.dtype not in (torch.float32, torch.float64) or any(
        dim is not None and tilings[dim] != (Piece(1),) for dim in along
    ):
        return None
    kept = tuple(dim for i, dim in enumerate(spread.op.dims) if i not in dims)
    center, is_softmax = spread.operands[0], elementwise_name(outer) == "exp"
    is_own_center = _comes_from(graph, center, Reduce("max" if is_softmax else "sum", dims), x)
    if not is_softmax and not is_own_center:
        return None
    statistic = Summarize("softmax" if is_softmax else "welford", dims)
    return _SecondPass(statistic, x, center, kept, is_own_center)


def _comes_from(graph: Graph, center: Value, first_pass: Reduce, x: Value) -> bool:
    """Whether `center` is that reduction of `x`. A sum may have been scaled to a mean."""
    scalings = ("mul", "div") if first_pass.operator == "sum" else ()
    node = graph.producers.get(center)
    while node and (isinstance(node.op, Rearrange | Reshard) or elementwise_name(node) in scalings):
        node = graph.producers.get(node.operands[0])
    return node is not None and node.op == first_pass and node.operands[0] is x
