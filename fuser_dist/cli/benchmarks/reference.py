"""Errors against unsharded PyTorch in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import nn

from fuser_dist.cli.benchmarks.sources import Source
from fuser_dist.cli.benchmarks.workloads.workload import Sample, Workload

TOLERANCES = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4, torch.float64: 1e-11}


def sample(workload: Workload, module: nn.Module, device: torch.device) -> Sample | None:
    """As much of the reference as takes a moment, and a few GB with its gradients."""
    return workload.sample(module, 2**26 if device.type == "cuda" else 2**23)


def read_inputs(
    sample: Sample, sources: Sequence[Source], device: torch.device
) -> list[torch.Tensor]:
    """The inputs of the sample: the values that were rounded for the run, widened."""
    tensors = (source.read(sample.inputs, device) for source in sources)
    return [tensor.double() if tensor.is_floating_point() else tensor for tensor in tensors]


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over that of `expected`; infinite if either has a NaN."""
    difference = float((actual.detach().double() - expected.detach()).norm())
    if difference == 0:
        return 0.0
    error = float(difference / expected.detach().norm())
    return math.inf if math.isnan(error) else error
