"""The implementations that are timed side by side."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import nn

from fuser_dist.cli.benchmarks.workloads import Workload

OURS = "fuser_dist"
PEERS = ("eager", "torch.compile", "cuequivariance")


def absence(name: str, workload: Workload, module: nn.Module, device: torch.device) -> str | None:
    """Why an implementation cannot take part, or None."""
    if name != "cuequivariance":
        return None
    if workload.cuequivariance(module) is None:
        return "has no kernel for this"
    if importlib.util.find_spec("cuequivariance_torch") is None:
        return "not installed"
    return None if device.type == "cuda" else "needs a GPU"


def implementation(
    name: str, workload: Workload, module: nn.Module, options: argparse.Namespace
) -> Callable[..., torch.Tensor]:
    if name == OURS:
        return workload.compile(
            module, strategy=options.strategy, memory_limit=options.memory_limit
        )
    if name == "torch.compile":
        return torch_compiled(module)
    return (name == "cuequivariance" and workload.cuequivariance(module)) or module


def torch_compiled(module: nn.Module) -> Callable[..., torch.Tensor]:
    # Without a reset, the ninth shape would exceed the recompile limit and run eagerly.
    torch.compiler.reset()
    return torch.compile(module, dynamic=False)
