"""The least time that a workload can take on this device, from rates that are measured now."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from fuser_dist.cli.benchmarks.measure import settled_seconds
from fuser_dist.cli.benchmarks.workloads.workload import Stage, Workload

BUDGET = 0.05


@dataclass(frozen=True)
class Rates:
    bytes_per_second: float
    """Read plus written, by a large copy."""
    operations_per_second: float
    """Of a large matrix product."""


@cache
def rates(device: torch.device, dtype: torch.dtype) -> Rates:
    side, length = (8192, 2**29) if device.type == "cuda" else (256, 2**22)
    source = torch.randn(length, device=device, dtype=dtype)
    copy = torch.empty_like(source)
    a, b = source[: 2 * side**2].view(2, side, side)
    return Rates(
        2 * source.nbytes / settled_seconds(lambda: copy.copy_(source), device, BUDGET),
        2 * side**3 / settled_seconds(lambda: a @ b.T, device, BUDGET),
    )


def floor_seconds(workload: Workload, stages: Sequence[Stage], device: torch.device) -> float:
    """Each stage costs the larger of its traffic and its arithmetic."""
    peak = rates(device, workload.dtype)
    projection = 2 * math.prod(workload.unit) * workload.channels
    seconds = sum(
        max(
            stage.tensors * workload.unit_bytes / peak.bytes_per_second,
            stage.projections * projection / peak.operations_per_second,
        )
        for stage in stages
    )
    if products := sum(stage.products for stage in stages):
        planes = workload.batch * workload.channels
        seconds += products * _product_seconds(planes, workload.tokens, workload.dtype, device)
    return seconds


@cache
def _product_seconds(planes: int, tokens: int, dtype: torch.dtype, device: torch.device) -> float:
    """What cuBLAS takes on planes that are padded to rows of whole 16 bytes."""
    side = tokens + -tokens % (16 // dtype.itemsize)
    a, b = (torch.randn(planes, side, side, device=device, dtype=dtype) for _ in range(2))
    return settled_seconds(lambda: torch.bmm(a, b.mT), device, BUDGET)
