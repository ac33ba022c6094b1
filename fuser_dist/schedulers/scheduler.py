"""What a scheduler is given, and what it must answer."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

from fuser_dist.ir.graph import Graph, Value

if TYPE_CHECKING:
    from fuser_dist.kernel.schedule import Schedule


@dataclass(frozen=True)
class Target:
    """The GPU to generate for. The defaults describe an H100."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    shared_memory: int = 227 * 1024
    """The most bytes that one block may use."""


@dataclass(frozen=True)
class Placement:
    """Where a segment's input or output lies in memory."""

    strides: tuple[int, ...]
    alignment: int = 16
    """The largest power of two, up to 16, that divides its address."""


@dataclass(frozen=True)
class Segment:
    """A graph on one rank's tiles, to be run as one kernel.

    Its outputs are distinct, and each is the result of one of its nodes. `placements` covers the
    inputs and outputs once memory orders are chosen, and is empty while segments are being formed.
    """

    graph: Graph
    placements: Mapping[Value, Placement] = field(default_factory=dict)


class Scheduler(ABC):
    """Turns a class of segments into kernels.

    A segment that is accepted without placements must be accepted, by this scheduler or another,
    with any placements that respect `innermost`, and on any smaller tile that is not empty.
    """

    name: ClassVar[str]

    @abstractmethod
    def refusal(self, segment: Segment, target: Target) -> str | None:
        """Why this scheduler cannot take the segment, or None. The segmenter asks often."""

    @abstractmethod
    def schedule(self, segment: Segment, target: Target) -> Schedule:
        """The kernel and its launch, for an accepted segment with placements."""

    def innermost(self, segment: Segment) -> Mapping[Value, tuple[int, ...]]:
        """The inputs and outputs whose placement matters, each with the dimensions of which one
        must have stride 1. Their addresses and other strides must be multiples of 16 bytes."""
        return {}
