"""What a scheduler is given, and what it must answer."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from fuser_dist.ir.graph import Graph, Shape, Value

if TYPE_CHECKING:
    from fuser_dist.kernel.schedule import Schedule


@dataclass(frozen=True)
class Target:
    """The GPU to generate for. The defaults describe an H100."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_memory: int = 227 * 1024
    """The most bytes that one block may use."""
    deterministic: bool = False
    """Whether every run must give the same bits, which rules out atomic sums of floats."""
    allows_tf32: bool = False
    """Whether products of floats may round their operands to 11 bits."""
    convolves_in_tf32: bool = True
    """The same for convolutions, which have a setting of their own."""
    is_imitated: bool = False
    """Whether some GPU stands in for this one, to test or time its kernels."""
    has_cudnn_attention: bool = False

    @property
    def prefers_cudnn(self) -> bool:
        """For the attention that it does better. Its gradients differ from run to run."""
        is_hopper = self.capability == (9, 0) and not self.is_imitated
        return self.has_cudnn_attention and is_hopper and not self.deterministic

    @property
    def ordered_blocks(self) -> int:
        """How many fill the GPU, where blocks must add their shares in a fixed order."""
        return 2 * self.multiprocessors if self.deterministic else 0


@dataclass(frozen=True)
class Placement:
    """Where a segment's input or output lies in memory."""

    strides: tuple[int, ...]
    alignment: int = 16
    """The largest power of two, up to 16, that divides its address."""

    @staticmethod
    def contiguous(shape: Shape) -> Placement:
        return Placement(tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape))))


@dataclass(frozen=True, eq=False)
class Segment:
    """A graph on one rank's tiles, to be run as one kernel.

    Its outputs are distinct, and each is the result of one of its nodes. `placements` covers the
    inputs and outputs once memory orders are chosen, and is empty while segments are being formed.
    The segments of like layers are equal, and so are scheduled once.
    """

    graph: Graph
    placements: Mapping[Value, Placement] = field(default_factory=dict)
    is_in_place: bool = False
    """Whether an output lies where an input does."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Segment) and self._form == other._form

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _form(self) -> Hashable:
        graph = self.graph
        placements = tuple(map(self.placements.get, graph.inputs + graph.outputs))
        return graph.form, placements, self.is_in_place

    @cached_property
    def _hash(self) -> int:
        return hash(self._form)


class Refused(Exception):
    """Why a scheduler cannot take a segment."""


class Scheduler(ABC):
    """Turns a class of segments into kernels.

    A segment that is accepted without placements must be accepted, by this scheduler or another,
    with any placements.
    """

    name: ClassVar[str]
    fuses: ClassVar[bool] = True
    """Whether it takes more than one node, and views of its inputs."""

    def refusal(self, segment: Segment, target: Target) -> str | None:
        try:
            self.check(segment, target)
        except Refused as refusal:
            return str(refusal)
        return None

    @abstractmethod
    def check(self, segment: Segment, target: Target) -> None:
        """Raises `Refused` unless this scheduler takes the segment. The segmenter asks often."""

    @abstractmethod
    def schedule(self, segment: Segment, target: Target) -> Schedule:
        """The kernel and its launch, for an accepted segment with placements."""

    def addressed(self, segment: Segment) -> Sequence[Value]:
        """The values that the kernel indexes in memory, such as weights, tables and a scatter's
        result. They must be stored."""
        return ()

    def misplaced(self, segment: Segment) -> Sequence[Value]:
        """The inputs that must be copied, contiguous and aligned, before `schedule` is asked."""
        return ()
