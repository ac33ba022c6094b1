"""Evaluates a graph with ATen: the meaning of the IR."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser_dist.ir.graph import Graph


def interpret(
    graph: Graph, tensors: Sequence[torch.Tensor], device: torch.device
) -> list[torch.Tensor]:
    """The outputs, which may be views of the inputs. A tensor is dropped after its last use."""
    values = dict(zip(graph.inputs, tensors, strict=True))
    kept = set(graph.outputs)
    # The graph's casts are explicit, and the caller's autocast must not add others.
    with torch.autocast(device.type, enabled=False):
        for node in graph.nodes:
            types = [x.type for x in node.results]
            results = node.op.evaluate([values[x] for x in node.operands], types, device)
            values.update(zip(node.results, results, strict=True))
            for operand in set(node.operands) - kept:
                if graph.users[operand][-1] is node:
                    del values[operand]
    return [values[x] for x in graph.outputs]
