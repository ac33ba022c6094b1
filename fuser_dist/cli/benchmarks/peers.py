"""The implementations that are timed side by side."""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable

import torch
from torch import nn

from fuser_dist.cli.benchmarks import bionemo
from fuser_dist.cli.benchmarks.trial import Trial
from fuser_dist.cli.benchmarks.workloads import Workload

OURS = "fuser_dist"
PEERS = ("eager", "torch.compile", "cuequivariance", "bionemo")
UNCHECKED = ("bionemo",)
"""The peers that have weights of their own, so that their results cannot be compared."""
_PACKAGES = {"cuequivariance": "cuequivariance_torch", "bionemo": bionemo.PACKAGE}


def absence(name: str, trial: Trial) -> str | None:
    """Why an implementation cannot take part, or None."""
    if name not in _PACKAGES:
        return None
    workload = trial.workload
    if name not in workload.handwritten_peers:
        return "has no kernel for this"
    if name == "bionemo" and (trial.cotangent is not None or workload.dtype != torch.bfloat16):
        return "only runs forward, in bf16"
    if importlib.util.find_spec(_PACKAGES[name]) is None:
        return "not installed"
    return None if trial.device.type == "cuda" else "needs a GPU"


def implementation(
    name: str, workload: Workload, module: nn.Module, options: argparse.Namespace
) -> Callable[..., torch.Tensor]:
    if name == OURS:
        return workload.compile(
            module, strategy=options.strategy, memory_limit=options.memory_limit
        )
    if name == "torch.compile":
        return torch_compiled(module)
    return workload.handwritten(name, module) if name in _PACKAGES else module


def torch_compiled(module: nn.Module) -> Callable[..., torch.Tensor]:
    # Without a reset, the ninth shape would exceed the recompile limit and run eagerly.
    torch.compiler.reset()
    return torch.compile(module, dynamic=False)
