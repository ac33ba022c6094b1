"""What the subcommands need to know of a program."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import nn
from torch.distributed.tensor import Placement

import fuser_dist
from fuser_dist.cli.benchmarks import sizes
from fuser_dist.cli.benchmarks.sources import Random, Region, Source, normal
from fuser_dist.cli.benchmarks.tiles import TILES
from fuser_dist.ir.dtypes import format_dtype


@dataclass(frozen=True)
class Stage:
    """Work that no implementation can avoid, in one pass over memory."""

    tensors: int = 0
    """How many tensors of the workload's unit size are read or written."""
    projections: int = 0
    """How many channels x channels matrices every row is multiplied by."""
    products: int = 0
    """How many triangle products are left to cuBLAS."""


@dataclass(frozen=True)
class Sample:
    """A float64 module that gives a region of the output from a region of each input."""

    module: nn.Module
    inputs: Region
    output: Region


@dataclass(frozen=True)
class Part:
    """A call on tensors that are not there. The first of them that is tiled is z."""

    module: nn.Module
    arguments: Sequence[torch.Tensor | None]
    placements: Sequence[Sequence[Placement] | None]


@dataclass(frozen=True)
class Workload(ABC):
    tokens: int
    channels: int
    dtype: torch.dtype
    batch: int = 1
    direction: str = "outgoing"
    blocks: int = 1
    seed: int = 0

    name: ClassVar[str]
    usual_tokens: ClassVar[int] = 1024
    usual_channels: ClassVar[int] = 128
    directed: ClassVar[bool] = False
    stacked: ClassVar[bool] = False
    """Whether it may have more than one block."""
    only_dtype: ClassVar[torch.dtype | None] = None
    differentiable: ClassVar[int] = 1
    """How many of the first inputs get a gradient."""
    handwritten_peers: ClassVar[tuple[str, ...]] = ()
    forward: ClassVar[tuple[Stage, ...]] = ()
    backward: ClassVar[tuple[Stage, ...]] = ()

    @abstractmethod
    def module(self) -> nn.Module: ...

    @abstractmethod
    def inputs(self) -> Sequence[Source]: ...

    @property
    @abstractmethod
    def unit(self) -> tuple[int, ...]:
        """The shape of the large tensor in which memory is counted."""

    @property
    def unit_bytes(self) -> int:
        return math.prod(self.unit) * self.dtype.itemsize

    def check_sizes(self) -> None:
        """Refuses what could not be built."""
        sizes.check_elements(self.unit)

    def compile(self, module: nn.Module, **options: Any) -> Any:
        """What our users would call in place of the module."""
        return fuser_dist.compile(module, **options)

    def part(self, module: nn.Module) -> Part:
        """What is compiled, and then called `blocks` times. Its last result replaces z."""
        inputs = [torch.empty(x.shape, dtype=self.dtype, device="meta") for x in self.inputs()]
        return Part(module, inputs, [TILES] * len(inputs))

    def handwritten(self, peer: str, module: nn.Module) -> Callable[..., torch.Tensor]:
        """The module on the kernels of one of the `handwritten_peers`."""
        raise KeyError(peer)

    def cotangent(self) -> Source:
        return self.normal(self.unit, 9)

    def sample(self, module: nn.Module, elements: int) -> Sample | None:
        """A reference that reads about `elements` of the input, if there is one."""
        return Sample(copy.deepcopy(module).double(), (), ())

    def random_module(self) -> nn.Module:
        module = self.module()
        randomize(module, torch.Generator().manual_seed(self.seed))
        return module

    def normal(self, shape: Sequence[int], stream: int) -> Random:
        return Random(tuple(shape), self.dtype, self.seed, stream, normal)

    def __str__(self) -> str:
        name = f"{self.name} ({self.direction})" if self.directed else self.name
        name = f"{self.blocks} x {name}" if self.stacked else name
        return f"{name}, {format_dtype(self.dtype)}{list(self.unit)}"


def randomize(module: nn.Module, generator: torch.Generator | None = None) -> None:
    """No weight is left at 0 or 1, where it would hide a fault."""
    for name, parameter in module.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim > 1:
            parameter.data = noise / math.sqrt(parameter.shape[-1])
        else:
            parameter.data = 0.2 * noise + name.endswith("weight")
