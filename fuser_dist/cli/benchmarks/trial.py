"""One workload's inputs and float64 results, against which implementations are measured."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import torch
from torch import nn

from fuser_dist.cli.benchmarks import measure, reference
from fuser_dist.cli.benchmarks.sources import grid
from fuser_dist.cli.benchmarks.workloads import Workload

Function = Callable[..., torch.Tensor]


@dataclass(frozen=True)
class Figures:
    """Memory counts what is held beyond the inputs, the weights and the cotangent."""

    seconds: float
    peak_memory: int | None = None
    saved_bytes: int | None = None
    error: float | None = None
    input_gradient_error: float | None = None
    weight_gradient_error: float | None = None
    same_bits: bool | None = None


def evaluate(
    function: Function,
    arguments: Sequence[torch.Tensor],
    module: nn.Module,
    cotangent: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """The output and, given a cotangent, the gradients of the inputs and then the weights."""
    with torch.set_grad_enabled(cotangent is not None):
        output = function(*arguments)
    if cotangent is None:
        return (output,)
    leaves = [leaf for leaf in (*arguments, *module.parameters()) if leaf.requires_grad]
    gradients = torch.autograd.grad(output, leaves, cotangent, allow_unused=True)
    return output.detach(), *(each for each in gradients if each is not None)


class Trial:
    def __init__(self, workload: Workload, device: torch.device, step: bool) -> None:
        self.workload, self.device = workload, device
        self.module = workload.random_module().to(device, workload.dtype).eval()
        self.arguments = self._leaves([source.read((), device) for source in workload.inputs()])
        self.sample = reference.sample(workload, self.module, device)
        self.cotangent = workload.cotangent().read((), device) if step else None

    def call(self, function: Function) -> tuple[torch.Tensor, ...]:
        return evaluate(function, self.arguments, self.module, self.cotangent)

    def measure(self, function: Function, budget: float, repeats: int, checks: bool) -> Figures:
        call = partial(self.call, function)
        first = call()
        same = all(all(map(torch.equal, first, call())) for _ in range(repeats - 1))
        del first
        return Figures(
            measure.settled_seconds(call, self.device, budget),
            measure.peak_bytes(call, self.device),
            self._saved_bytes(function),
            *(self._errors(function) if checks else (None, None, None)),
            same if repeats > 1 else None,
        )

    def _leaves(self, arguments: list[torch.Tensor]) -> list[torch.Tensor]:
        for argument in arguments[: self.workload.differentiable]:
            argument.requires_grad_()
        return arguments

    def _saved_bytes(self, function: Function) -> int | None:
        if self.cotangent is None:
            return None
        kept = measure.kept_bytes(lambda: function(*self.arguments), self.device)
        return kept and kept - self.cotangent.nbytes

    @cached_property
    def _expected(self) -> tuple[torch.Tensor, ...]:
        assert self.sample is not None
        sample, cotangent = self.sample, self.cotangent
        inputs = self._leaves(reference.read_inputs(sample, self.workload.inputs(), self.device))
        if cotangent is not None:
            cotangent = cotangent[grid(sample.output)].double()
        return evaluate(sample.module, inputs, sample.module, cotangent)

    def _errors(self, function: Function) -> tuple[float | None, float | None, float | None]:
        """With a cotangent of zero outside the sample, the sample's gradients are the true ones."""
        if self.sample is None:
            return None, None, None
        outputs, inputs = grid(self.sample.output), grid(self.sample.inputs)
        expected, cotangent = self._expected, None
        if self.cotangent is not None:
            cotangent = torch.zeros_like(self.cotangent)
            cotangent[outputs] = self.cotangent[outputs]
        actual = evaluate(function, self.arguments, self.module, cotangent)
        count = self.workload.differentiable
        indices = [outputs, *[inputs] * count, *[()] * len(actual)]
        errors = [
            reference.relative_error(ours[index], theirs)
            for ours, theirs, index in zip(actual, expected, indices, strict=False)
        ]
        return (
            errors[0],
            max(errors[1 : 1 + count], default=None),
            max(errors[1 + count :], default=None),
        )
