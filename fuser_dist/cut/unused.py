"""The backward graph for a call in which some outputs got no gradient."""

from __future__ import annotations

from collections.abc import Collection

from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Full, Rearrange
from fuser_dist.sharding.sharding import Sharding
from fuser_dist.sharding.tiles import TileBuilder


def without_cotangents(
    backward: Graph, present: Collection[Value], absent: Collection[Value]
) -> tuple[Graph, list[bool]]:
    """The graph without the `absent` inputs, and which of the outputs it still has.

    Backward is linear in the cotangents, so what depends only on absent ones is zero. To compute it
    from zeros would not do: an unused output may be infinite, and zero times that is NaN.
    """
    live, zero = set(present), set(absent)
    build = TileBuilder(backward.values)
    written: set[Value] = set()
    for node in backward.nodes:
        if not live.isdisjoint(node.operands):
            live.update(node.results)
            for value in node.operands:
                if value in zero and value not in written:
                    written.add(value)
                    scalar = build.emit(Full(0), [], "zero", value.dtype, Sharding(()))
                    build.add(Rearrange((None,) * value.ndim), [scalar], [value])
        elif not zero.isdisjoint(node.operands):
            zero.update(node.results)
            continue
        build.nodes.append(node)
    inputs = [value for value in backward.inputs if value not in absent]
    kept = [value not in zero for value in backward.outputs]
    return build.finish(inputs, [value for value in backward.outputs if value not in zero]), kept
