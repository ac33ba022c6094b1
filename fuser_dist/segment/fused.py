"""After segmentation, every node that computes is one kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser_dist.errors import require
from fuser_dist.ir.factors import FactorRule
from fuser_dist.ir.graph import Graph, Node, TensorType
from fuser_dist.ir.interpret import interpret
from fuser_dist.ir.op import Op
from fuser_dist.ir.ops.rules import opaque
from fuser_dist.ir.printer import format_graph, format_node
from fuser_dist.schedulers import Choice


@dataclass(frozen=True, eq=False)
class Fused(Op):
    """A segment. The node's operands and results stand for the graph's inputs and outputs."""

    graph: Graph
    choice: Choice

    def node(self) -> Node:
        return Node(self, self.graph.inputs, self.graph.outputs, self.graph.nodes[-1].source)

    def check(self, node: Node) -> None:
        inner = [x.type for x in self.graph.inputs + self.graph.outputs]
        require(inner == [x.type for x in node.operands + node.results], "it fits its graph")

    def factors(self, node: Node) -> FactorRule:
        return opaque(node)

    def evaluate(
        self, operands: Sequence[torch.Tensor], types: Sequence[TensorType], device: torch.device
    ) -> Sequence[torch.Tensor]:
        return interpret(self.graph, operands, device)

    def __str__(self) -> str:
        return self.choice.scheduler.name if self.choice.scheduler else "ExprEval"


def format_segments(graph: Graph) -> str:
    lines = []
    for node in graph.nodes:
        lines.append(format_node(node))
        if isinstance(node.op, Fused):
            inner = format_graph(node.op.graph).splitlines()[len(node.operands) : -1]
            lines += [f"    {line}" for line in inner]
    return "\n".join([*lines, f"return {', '.join(map(repr, graph.outputs))}"])
