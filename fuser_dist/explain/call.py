"""A call that is not one graph."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import indent

from fuser_dist.explain.explanation import Explanation, Summary
from fuser_dist.frontend.dynamo import Break
from fuser_dist.ir.graph import Node
from fuser_dist.sharding.contraction import Plan

_ENDINGS = {
    "complete": [],
    "recalled": ["This is how the last call went. Other values may lead to other graphs."],
    "partial": [
        "Going further would change something or need the other ranks. "
        "Call the function once, and explain shows all that it ran."
    ],
}


@dataclass(frozen=True)
class CallExplanation:
    """`str()` gives the report."""

    steps: Sequence[tuple[Explanation | Break, int]]
    """In order, each with the number of times that it runs."""
    basis: str
    """`complete`, `recalled` from the last call, or `partial`."""

    @property
    def graphs(self) -> list[Explanation]:
        return [step for step, _ in self.steps if isinstance(step, Explanation)]

    @property
    def breaks(self) -> list[Break]:
        return [step for step, _ in self.steps if isinstance(step, Break)]

    @property
    def passes(self) -> list[Summary]:
        return [each for graph in self.graphs for each in graph.passes]

    @property
    def plans(self) -> list[tuple[Node, Plan]]:
        return [each for graph in self.graphs for each in graph.plans]

    @property
    def peak_memory(self) -> int:
        """Of the graph that needs most, beyond its own arguments."""
        return max((graph.peak_memory for graph in self.graphs), default=0)

    @property
    def bytes_sent(self) -> int:
        """By the graphs."""
        return sum(step.bytes_sent * n for step, n in self.steps if isinstance(step, Explanation))

    def __str__(self) -> str:
        lines, number = [], 0
        for step, count in self.steps:
            if isinstance(step, Explanation):
                number += 1
                text = f"graph {number}\n{indent(str(step), '  ')}"
            else:
                text = str(step)
            lines.append(text.replace("\n", f" ({count} times)\n", 1) if count > 1 else text)
        return "\n".join(lines + _ENDINGS[self.basis]) or "The call computes no tensor."
