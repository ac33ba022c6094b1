"""What runs where, and why."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from fuser_dist.explain import timeline
from fuser_dist.explain.units import format_bytes, format_mesh, format_seconds
from fuser_dist.frontend.dynamo import Break
from fuser_dist.ir.graph import Node
from fuser_dist.ir.ops import Contract, Rearrange
from fuser_dist.lower.kernels import SegmentKernel
from fuser_dist.lower.products import ProductKernel
from fuser_dist.pipeline import Compilation
from fuser_dist.problem import Machine
from fuser_dist.sharding.contraction import Candidate, Plan
from fuser_dist.sharding.cost import PICOSECONDS
from host_ir import Program, Usage, sample_ranks, usage
from host_ir.arena import find_runs
from host_ir.program import Kernel
from host_ir.unroll import Call, Transfer


@dataclass(frozen=True)
class KernelNote:
    name: str
    runs_as: str
    """A scheduler's name, `cuBLAS` or `ExprEval`."""
    ops: tuple[str, ...]
    reason: str
    """Why a better scheduler did not take it."""


@dataclass(frozen=True)
class Summary:
    """Forward or backward. Its figures are predictions for the busiest rank."""

    program: Program
    machine: Machine

    @cached_property
    def first(self) -> Usage:
        """The rank with the largest tiles."""
        return usage(self.program, 0, self.machine.transport)

    @cached_property
    def bytes_sent(self) -> int:
        ranks = sample_ranks(self.program.mesh)
        return max(usage(self.program, rank, self.machine.transport).bytes_sent for rank in ranks)

    @property
    def peak_memory(self) -> int:
        """Beyond what the rank held before."""
        return self.first.peak_memory

    @cached_property
    def timeline(self) -> list[timeline.Interval]:
        return list(timeline.project(self.first.steps, self.machine.topology))

    @property
    def seconds(self) -> float:
        """Projected for H100s."""
        return max((interval.stop for interval in self.timeline), default=0)

    @property
    def kernels(self) -> list[KernelNote]:
        calls = (step for step in self.first.steps if isinstance(step, Call))
        return list(map(_note, dict.fromkeys(call.kernel for call in calls)))

    @property
    def collectives(self) -> list[str]:
        return [step.name for step in self.first.steps if isinstance(step, Transfer)]

    def lines(self) -> Iterator[str]:
        yield (
            f"{self.program.name}: sends {format_bytes(self.bytes_sent)}, peaks at "
            f"{format_bytes(self.peak_memory)}, takes {format_seconds(self.seconds)} on H100s "
            "(projected)"
        )
        steps = (step for step in self.first.steps if isinstance(step, Call | Transfer))
        for text, count in Counter(map(self._describe, steps)).items():
            head, *rest = text.split("\n")
            yield f"  {head}{f' ({count} times)' * (count > 1)}"
            yield from (f"  {'':<16}{line}" for line in rest)
        if self.machine.backend.generated and (runs := find_runs(self.first)):
            launches = sum(run.launches for run in runs)
            yield f"  {'CUDA graphs':<16}{len(runs)}, which replay {launches} of these launches"

    def _describe(self, step: Call | Transfer) -> str:
        if isinstance(step, Transfer):
            over = ", ".join(self.program.mesh.names[axis] for axis in step.collective.group)
            return f"{step.name:<16}%{step.event.name} over {over}"
        note = _note(step.kernel)
        ops = ", ".join(f"{n} {op}" if n > 1 else op for op, n in Counter(note.ops).items())
        return f"{note.runs_as:<16}{note.name}: {ops}" + f"\n({note.reason})" * bool(note.reason)


@dataclass(frozen=True)
class Explanation:
    """`str()` gives the report."""

    compilation: Compilation

    @property
    def graphs(self) -> list[Explanation]:
        return [self]

    @property
    def breaks(self) -> list[Break]:
        return []

    @cached_property
    def passes(self) -> list[Summary]:
        machine = self.compilation.sharded.machine
        return [Summary(lowered.program, machine) for lowered in self.compilation.passes]

    @property
    def forward(self) -> Summary:
        return self.passes[0]

    @property
    def backward(self) -> Summary | None:
        return self.passes[1] if len(self.passes) > 1 else None

    @property
    def peak_memory(self) -> int:
        """Over forward and backward, beyond the arguments."""
        return self.compilation.peak_memory

    @property
    def bytes_sent(self) -> int:
        return sum(each.bytes_sent for each in self.passes)

    @property
    def plans(self) -> list[tuple[Node, Plan]]:
        """The ops that had a choice of how to communicate."""
        return list(self.compilation.planned.plans.items())

    def __str__(self) -> str:
        sharded = self.compilation.sharded
        machine, graph = sharded.machine, sharded.problem.graph
        lines = [
            f"mesh {format_mesh(machine.mesh.shape)} ({', '.join(machine.mesh.names)}), "
            f"memory limit {format_bytes(sharded.memory_limit)} a rank"
        ]
        if machine.backend.generated is None:
            lines.append("There is no GPU, so ATen evaluates each kernel below.")
        inputs = list(zip(graph.inputs, sharded.problem.shardings, strict=True))
        lines += [f"  input  {x!r}: {x.type} as {each}" for x, each in inputs if each.axes]
        outputs = zip(graph.outputs, sharded.outputs, strict=True)
        lines += [f"  output {x!r}: {x.type} as {each}" for x, each in outputs]
        for node, plan in self.plans:
            lines += _plan_lines(node, plan)
        for summary in self.passes:
            lines += summary.lines()
        return "\n".join(lines)


def rivals(plan: Plan) -> Sequence[Candidate]:
    """The choice, and then the fastest of each other strategy."""
    fastest = {plan.choice.strategy: plan.choice}
    for candidate in plan.candidates:
        fastest.setdefault(candidate.strategy, candidate)
    return list(fastest.values())


def _plan_lines(node: Node, plan: Plan) -> Iterator[str]:
    yield f"plan for {node.results[0]!r}{f' at {node.source}' if node.source else ''}"
    yield f"  {plan.choice}: {plan.reason}"
    for candidate in rivals(plan):
        yield (
            f"  {'*' if candidate is plan.choice else ' '} {candidate.strategy:<24}"
            f"sends {format_bytes(candidate.bytes_sent):<10}"
            f"holds {format_bytes(candidate.scratch):<10}"
            f"{format_seconds(candidate.time / PICOSECONDS)}"
        )


def _note(kernel: Kernel) -> KernelNote:
    if isinstance(kernel, ProductKernel):
        return KernelNote(kernel.name, "cuBLAS", ("product",), kernel.choice.reason)
    assert isinstance(kernel, SegmentKernel)
    nodes = [node for node in kernel.graph.nodes if not isinstance(node.op, Rearrange)]
    ops = tuple("product" if isinstance(n.op, Contract) else str(n.op).split("[")[0] for n in nodes)
    if kernel.choice.scheduler:
        return KernelNote(kernel.name, kernel.choice.scheduler.name, ops, "")
    return KernelNote(
        kernel.name, "ExprEval", tuple(str(n.op) for n in nodes), kernel.choice.reason
    )
