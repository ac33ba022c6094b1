"""Graphs in which a plain tensor is its rank's own, as after `parallelize_module`.

A value that differs between ranks counts as replicated: every rank computes all of its own, and no
message ever carries it. That holds as long as no op takes it together with a DTensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.errors import Unsupported
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Place, Retile


def dtensors_among(graph: Graph, tiled: Sequence[bool]) -> set[Value]:
    """The values that are DTensors in eager. `tiled` says which inputs are."""
    dtensors = {x for x, is_tiled in zip(graph.inputs, tiled, strict=True) if is_tiled}
    # A number, or what is made from nothing, is the same on all ranks.
    own = {x for x in graph.inputs if x not in dtensors and x.ndim}
    for node in graph.nodes:
        takes_own = not own.isdisjoint(node.operands)
        takes_dtensor = not dtensors.isdisjoint(node.operands)
        if isinstance(node.op, Retile):
            is_mixed, makes_dtensor = takes_dtensor and not node.op.to_local, not node.op.to_local
        else:
            makes_dtensor = takes_dtensor or isinstance(node.op, Place)
            is_mixed = takes_own and makes_dtensor
        if is_mixed:
            raise Unsupported(
                "around a module that parallelize_module has prepared, a plain tensor is its "
                f"rank's own, and cannot be mixed with a DTensor, at {node.source}"
            )
        if makes_dtensor:
            dtensors.update(node.results)
        elif takes_own or takes_dtensor:
            own.update(node.results)
    return dtensors
