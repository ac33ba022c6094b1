"""A case's time and error in each implementation."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import fuser_dist
from fuser_dist.cli.benchmarks import measure, peers
from fuser_dist.cli.benchmarks.reference import relative_error
from fuser_dist.cli.benchmarks.wide.program import Case, Definition, Program

IMPLEMENTATIONS = (peers.OURS, "eager", "torch.compile")
_REST = 0.1
"""Seconds before a timing. These are brief, so the GPU has less to recover from."""


class Runner:
    """Calls a case's module, or a stand-in for it, on the case's inputs."""

    def __init__(self, module: Program, inputs: Sequence[Tensor], step: bool) -> None:
        self._module, self._inputs, self._step = module, inputs, step
        self._leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
        self._cotangents: list[Tensor] = []

    def implementation(self, name: str) -> Callable[[], Sequence[Tensor]]:
        module = self._module
        function: Callable[..., Any] = module
        if name == "torch.compile":
            function = peers.torch_compiled(module)
        elif name == peers.OURS and isinstance(module, Definition):
            return partial(module.definition(self._inputs).execute, self._inputs)
        elif name == peers.OURS:
            function = fuser_dist.compile(module)
        return partial(self._call, function)

    def in_float64(self) -> Runner:
        inputs = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x
            for x in self._inputs
        ]
        return Runner(copy.deepcopy(self._module).double(), inputs, self._step)

    def _call(self, function: Callable[..., Any]) -> Sequence[Tensor]:
        """The outputs, and in a step the gradients."""
        with torch.set_grad_enabled(self._step):
            returned = function(*self._inputs)
        outputs = [returned] if isinstance(returned, Tensor) else list(returned)
        if not self._step:
            return outputs
        self._cotangents = self._cotangents or list(map(_cotangent, outputs, range(len(outputs))))
        return [*outputs, *torch.autograd.grad(outputs, self._leaves, self._cotangents)]


def time_case(
    case: Case, names: Sequence[str], device: torch.device, budget: float
) -> dict[str, dict[str, float]]:
    """For each implementation, its seconds and the largest relative error of any result."""
    runner = Runner(*case.build(device), case.step)
    expected = [x.detach() for x in runner.in_float64().implementation("eager")()]
    figures = {}
    for name in names:
        call = runner.implementation(name)
        pairs = zip(call(), expected, strict=True)
        error = max(relative_error(*pair) for pair in pairs)
        seconds = measure.settled_seconds(call, device, budget, _REST)
        figures[name] = {"seconds": seconds, "error": error}
        if device.type == "cuda":
            figures[name]["queued_seconds"] = measure.queued_seconds(call, device, seconds)
    return figures


def fill_caches(case: Case, names: Sequence[str], device: torch.device) -> None:
    """Runs a case once, so that the compilers leave their kernels on disk."""
    from torch._inductor import config

    torch.set_num_threads(1)
    runner = Runner(*case.build(device), case.step)
    # Inductor picks among its kernels by timing them, which must wait until the GPU is not shared.
    with config.patch(autotune_local_cache=False, compile_threads=1):
        for name in names:
            runner.implementation(name)()
    del runner
    torch.cuda.empty_cache()


def _cotangent(output: Tensor, seed: int) -> Tensor:
    """Of numbers that every floating type holds, so that the reference gets the same ones."""
    generator = torch.Generator(output.device).manual_seed(seed + 1)
    drawn = torch.randn(output.shape, generator=generator, device=output.device)
    return drawn.bfloat16().to(output.dtype)
