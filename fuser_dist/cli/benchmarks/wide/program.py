"""What a program of the wide benchmark states, and one case of it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from fuser_dist import FusionDefinition
from fuser_dist.cli.benchmarks.workloads.workload import randomize

SIZES = ("tiny", "small", "large", "odd")


class Size(NamedTuple):
    batch: int
    length: int
    """The tokens of a sequence, or the side of an image."""
    width: int


class Sizes(NamedTuple):
    """Tiny is for checking values, and small is bound by launches. Odd is about as large as large,
    with extents that fill no vector or tile wherever the model allows that."""

    tiny: Size
    small: Size
    large: Size
    odd: Size


class Program(nn.Module, ABC):
    """Each subclass is built from its size alone."""

    name: ClassVar[str]
    sizes: ClassVar[Sizes]
    differentiable: ClassVar[int] = 1
    """How many of the first inputs get a gradient."""
    has_step: ClassVar[bool] = True

    def __init__(self, size: Size) -> None:
        super().__init__()
        self.size = size

    def inputs(self) -> Sequence[Tensor]:
        return [torch.randn(self.size)]


class Definition(Program):
    """Ours is written as for nvFuser, which has no autograd. The peers run `forward`."""

    has_step = False

    @abstractmethod
    def define(self, fd: FusionDefinition, *inputs: Any) -> Sequence[Any]:
        """The outputs."""

    def definition(self, inputs: Sequence[Tensor]) -> FusionDefinition:
        with FusionDefinition() as fd:
            for output in self.define(fd, *map(fd.from_pytorch, inputs)):
                fd.add_output(output)
        return fd


@dataclass(frozen=True)
class Case:
    program: type[Program]
    size: str
    step: bool
    dtype: torch.dtype

    def build(self, device: torch.device) -> tuple[Program, list[Tensor]]:
        """The module and its inputs, with the same numbers each time."""
        torch.manual_seed(0)
        with device:
            module = self.program(getattr(self.program.sizes, self.size))
            randomize(module)
            inputs = [x.to(self.dtype) if x.is_floating_point() else x for x in module.inputs()]
        for x in inputs[: module.differentiable]:
            x.requires_grad_(self.step)
        return module.to(self.dtype).train(self.step).requires_grad_(self.step), inputs

    def __str__(self) -> str:
        return f"{self.program.name} {self.size} {'step' if self.step else 'forward'}"
