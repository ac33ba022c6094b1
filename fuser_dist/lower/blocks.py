"""Evaluates a segment with ATen, a block of rows at a time.

A kernel keeps its intermediate values in registers. ATen stores each of them, so it is given blocks
that are small enough for the program's memory to be about what it would be on a GPU.
"""

from __future__ import annotations

import math
from functools import cached_property

import torch

from fuser_dist.ir.follow import Thread, follow
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.interpret import interpret
from fuser_dist.ir.ops import Elementwise, Rearrange
from fuser_dist.ir.ops.views import resized
from host_ir import Operands

_SMALL = 1 << 16
"""Bytes of intermediate values that are not worth dividing."""


class Blocks:
    """Call it on the graph's inputs and outputs."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def workspace(self) -> int:
        _, blocks = self._division
        return _peak(blocks[0][2]) * (1 + (len(blocks) > 1 and bool(self._division[0].summed)))

    def __call__(self, operands: Operands) -> None:
        graph, tensors = self._graph, operands.tensors()
        given = dict(zip(graph.inputs + graph.outputs, tensors, strict=True))
        thread, blocks = self._division
        # These are stored last, since they may overwrite an input that each block reads.
        undivided: dict[Value, torch.Tensor] = {}
        for start, length, block in blocks:
            parts = {
                x: t.narrow(thread.dims[x], start, length) if x in thread.dims else t
                for x, t in given.items()
            }
            results = interpret(block, [parts[x] for x in graph.inputs], tensors[-1].device)
            for value in graph.outputs:
                result = results.pop(0)
                if value in thread.summed:
                    undivided[value] = result + undivided.get(value, 0)
                elif value in thread.dims or len(blocks) == 1:
                    parts[value].copy_(result)
                else:
                    undivided[value] = result
            del result
        for value, whole in undivided.items():
            given[value].copy_(whole)

    @cached_property
    def _division(self) -> tuple[Thread, list[tuple[int, int, Graph]]]:
        """The dimension that is divided, and each block's start, length and graph."""
        graph = self._graph
        largest = max(graph.values, key=lambda value: math.prod(value.shape))
        allowed = max(max(x.type.nbytes for x in graph.inputs + graph.outputs) // 4, _SMALL)
        wanted = -(-_peak(graph) // allowed)
        dims = sorted(range(largest.ndim), key=lambda dim: -min(largest.shape[dim], wanted))
        for dim in dims if wanted > 1 else ():
            if thread := follow(graph.nodes, largest, dim):
                extent = largest.shape[dim]
                step = max(extent // wanted, 1)
                spans = [(start, min(step, extent - start)) for start in range(0, extent, step)]
                return thread, [(*span, _block(graph, thread, *span)) for span in spans]
        return Thread({}, frozenset()), [(0, 0, graph)]


def _block(graph: Graph, thread: Thread, start: int, length: int) -> Graph:
    shapes = {x: x.shape for x in graph.values}
    shapes |= {x: resized(x.shape, dim, length) for x, dim in thread.dims.items()}
    origins = {x: tuple(start * (thread.dims.get(x) == d) for d in range(x.ndim)) for x in shapes}
    # A block's share of a sum is not rounded, as a thread's is not.
    return graph.on_tiles(shapes, origins, widen=thread.summed)


def _peak(graph: Graph) -> int:
    """The most bytes that `interpret` holds. An op may copy its operands first."""
    sizes = {x: x.type.nbytes for x in graph.inputs}
    held: dict[Value, int] = {}
    peak = 0
    for node in graph.nodes:
        operands = [sizes[x] for x in node.operands]
        for value in node.results:
            is_view = isinstance(node.op, Rearrange)
            sizes[value] = operands[0] if is_view else value.type.nbytes
            held[value] = 0 if is_view and node.operands[0] not in held else sizes[value]
        copies = 0 if isinstance(node.op, Elementwise | Rearrange) else sum(operands)
        peak = max(peak, sum(held.values()) + copies)
        for operand in node.operands:
            if graph.users[operand][-1] is node and operand not in graph.outputs:
                held.pop(operand, None)
    return peak
