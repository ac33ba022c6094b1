"""The implementations that are timed side by side."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
from collections.abc import Callable

import torch
from torch import nn

import fuser_dist
from fuser_dist.cli.workloads import Workload

OURS = "fuser_dist"
PEERS = ("eager", "torch.compile", "cuequivariance")


def absence(name: str, workload: Workload, device: torch.device) -> str | None:
    """Why an implementation cannot take part, or None."""
    if name != "cuequivariance":
        return None
    if workload.name != "triangle":
        return "has no kernel for this"
    if importlib.util.find_spec("cuequivariance_torch") is None:
        return "not installed"
    return None if device.type == "cuda" else "needs a GPU"


def implementation(
    name: str, module: nn.Module, options: argparse.Namespace
) -> Callable[..., torch.Tensor]:
    if name == OURS:
        return fuser_dist.compile(
            module, strategy=options.strategy, memory_limit=options.memory_limit
        )
    if name == "torch.compile":
        # Without a reset, the ninth shape would exceed the recompile limit and run eagerly.
        torch.compiler.reset()
        return torch.compile(module, dynamic=False, fullgraph=True)
    if name == "cuequivariance":
        update = importlib.import_module("cuequivariance_torch").triangle_multiplicative_update
        weights = {key.replace(".", "_"): weight for key, weight in module.named_parameters()}
        return lambda z, mask: update(z, direction=module.direction, mask=mask, **weights)
    return module
