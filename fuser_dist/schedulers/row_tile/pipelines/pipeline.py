"""A consumer's side of the traffic in boxes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from fuser_dist.kernel.expressions import Buffer, Expression
from fuser_dist.kernel.threads import SyncThreads
from fuser_dist.kernel.tiles.box import Box
from fuser_dist.kernel.tiles.layout import WARPGROUP
from fuser_dist.schedulers.row_tile.frame import Corner, Frame
from fuser_dist.schedulers.row_tile.program import Input, Output


class Pipeline(ABC):
    """For each step a consumer calls, in this order:

    acquire_weight   for each multiplication that opens it, if weights stream
    acquire_inputs
    claim            and it then reads its inputs, and writes its results to boxes
    release_inputs
    publish          if another warp or a store is to read those
    acquire_weight   for each multiplication that closes it
    """

    def __init__(self, frame: Frame, consumer: Expression) -> None:
        self._frame, self._build, self._plan = frame, frame.build, frame.plan
        self.consumer = consumer
        self.inputs: dict[tuple[Input, int], list[Expression]] = {}
        """The slots in which each panel of an input has arrived."""
        self.in_use = {*frame.staged.values(), *frame.passing.values()}
        """The boxes that another warp may still be reading."""

    @abstractmethod
    def start(self) -> None:
        """Before the first turn. Weights that stay have then arrived."""

    @abstractmethod
    def acquire_weight(self) -> Box:
        """The next in the order of the plan's multiplications."""

    @abstractmethod
    def release_weight(self) -> None:
        """The oldest that is held. A consumer holds at most two."""

    @abstractmethod
    def acquire_inputs(self, step: int) -> None: ...

    @abstractmethod
    def release_inputs(self, step: int) -> None: ...

    @abstractmethod
    def claim(self, stored: Sequence[Output], operands: Sequence[Buffer]) -> None:
        """Waits until the boxes of these stores and operands may be written."""

    @abstractmethod
    def store_box(self, index: int) -> Box:
        """For one of the outputs that a step stores."""

    @abstractmethod
    def publish(self, stored: Sequence[Output], panel: int, corner: Corner) -> None:
        """Lets the tensor cores read all that was written, and starts the stores."""

    @abstractmethod
    def flush(self) -> None:
        """For the edges of a loop, across which nothing can be put off."""

    @abstractmethod
    def finish(self) -> None:
        """After the last turn. No copy then touches shared memory any more."""

    def _meet(self) -> None:
        """Each of the four warps comes with its products waited for."""
        self._build.do(SyncThreads(WARPGROUP, 1 + self.consumer))
        self.in_use.clear()
