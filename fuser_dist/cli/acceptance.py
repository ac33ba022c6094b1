"""A training step of the update with every strategy and transport, against one rank's."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, distribute_tensor

import fuser_dist
from fuser_dist.cli import options, ranks
from fuser_dist.cli.benchmarks import reference
from fuser_dist.cli.benchmarks.tiles import TILES
from fuser_dist.cli.benchmarks.trial import evaluate
from fuser_dist.cli.benchmarks.workloads.pairs import Triangle
from fuser_dist.runtime.launch import Team, team_of
from fuser_dist.runtime.launch.team import symmetric_refusal
from fuser_dist.sharding.contraction import STRATEGIES

_SYMMETRIC = ("ring", "broadcast", "all_to_all")


def steps(mesh: DeviceMesh) -> Iterator[tuple[str, str, bool]]:
    """For each: its name, what was found, and whether that is right. The same on every rank."""
    step, team = _Step(mesh), team_of(mesh)
    for strategy in STRATEGIES:
        if strategy != "auto":
            yield strategy, *step.check(strategy, "auto")
    if reason := _why_not_symmetric(team):
        yield "symmetric", f"not tried: {reason}", True
        return
    for strategy in _SYMMETRIC:
        yield "symmetric", *step.check(strategy, "symmetric")


def _why_not_symmetric(team: Team) -> str | None:
    if not team.seats:
        return "there is one rank"
    if refusal := symmetric_refusal(team.seats):
        return f"it needs {refusal}"
    # Many a sound machine cannot map memory over PCIe.
    return "NVLink does not join all the GPUs" if len(set(team.topology.islands)) > 1 else None


class _Step:
    """Its shards are even, so that NCCL's own collectives carry them."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh, device = mesh, team_of(mesh).device
        batch, rows, columns = mesh.shape
        dtype = options.default_dtype(device.type)
        # 128 channels of bf16 take the fastest kernels.
        channels = 128 if device.type == "cuda" else 8
        workload = Triangle(16 * math.lcm(rows, columns), channels, dtype, batch)
        self.tolerance = reference.TOLERANCES[dtype]
        self.module = workload.random_module().to(device, dtype)
        sources = *workload.inputs(), workload.cotangent()
        self.tensors = [source.read((), device) for source in sources]
        wide = workload.random_module().to(device, dtype).double()
        z, mask, cotangent = (tensor.double() for tensor in self.tensors)
        self.expected = evaluate(wide, [z.requires_grad_(), mask], wide, cotangent)

    def check(self, strategy: str, transport: str) -> tuple[str, bool]:
        compiled = fuser_dist.compile(self.module, strategy=strategy, transport=transport)
        z, mask, cotangent = (self._tiled(tensor) for tensor in self.tensors)
        actual = evaluate(compiled, [z.requires_grad_(), mask], self.module, cotangent)
        error = max(ranks.from_all(self._error(actual)))
        passes = compiled.explain(z, mask).passes
        collectives = ", ".join(sorted({name for each in passes for name in each.collectives}))
        finding = f"error {error:.1e} (limit {self.tolerance:.0e})"
        return f"{finding} through {collectives or 'no collective'}", error <= self.tolerance

    def _error(self, actual: Sequence[torch.Tensor]) -> float:
        """The largest among this rank's output, its input's gradient and the weights'."""
        return max(
            reference.relative_error(ours.to_local(), self._tiled(theirs).to_local())
            if isinstance(ours, DTensor)
            else reference.relative_error(ours, theirs)
            for ours, theirs in zip(actual, self.expected, strict=True)
        )

    def _tiled(self, whole: torch.Tensor) -> DTensor:
        return distribute_tensor(whole.detach(), self.mesh, TILES, src_data_rank=None)
