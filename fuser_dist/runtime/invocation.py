"""One call of a compiled function, as its graphs and the ops between them see it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.errors import FuserError
from fuser_dist.frontend.dynamo import Break, Conversion
from fuser_dist.frontend.trace import pytree
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.signature import common_mesh, named_tensors
from fuser_dist.runtime.tiled_views import TiledViews
from fuser_dist.runtime.tracing import Options

CONTAINERS = (tuple, list, dict)

Trail = dict[Executable | Break, int]
"""What ran, in the order in which it first did, and how often."""


@dataclass
class History:
    """What a compiled function keeps from call to call."""

    trail: Trail = field(default_factory=dict)
    """Of the last call."""
    other_breaks: dict[Break, None] = field(default_factory=dict)
    """Those with no graph before them, which only the call that traces them meets."""
    left_to_python: dict[Hashable, Break] = field(default_factory=dict)


class Invocation:
    is_rehearsal = False

    def __init__(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        keywords: Mapping[str, Any],
        options: Options,
        history: History,
    ) -> None:
        self.function, self.arguments, self.keywords = function, arguments, keywords
        self.options, self.history = options, history
        self.left_to_python = history.left_to_python
        self.trail: Trail = {}
        self.mesh: DeviceMesh | None = options.mesh
        self.refusal: FuserError | None = None
        """Raised again when the call ends, in case the user's code has caught it."""
        self.made: Sequence[int] = ()
        """The ids of the last graph's outputs, whose memory is new."""
        self.tiled_views = TiledViews()

    def find_mesh(self) -> None:
        if tiled := [x for x in self.leaves if isinstance(x, DTensor)]:
            self.mesh = common_mesh(tiled)

    def meets_local_shards(self) -> None:
        """From here on a plain tensor is its rank's own, as in eager."""
        self.options, self.mesh = replace(self.options, has_local_shards=True), None

    @property
    def leaves(self) -> list[Any]:
        given = [*self.arguments, *self.keywords.values()]
        for x in given:
            if isinstance(x, CONTAINERS):
                return list(pytree.tree_leaves(given))
        return given

    def named_tensors(self) -> list[tuple[str, torch.Tensor]]:
        return named_tensors(self.function, self.arguments, self.keywords)

    def note(self, step: Executable | Break) -> None:
        self.trail[step] = self.trail.get(step, 0) + 1
        if self.options.forecast and isinstance(step, Break):
            self.options.forecast.breaks[step] = None

    # The rest is told of what is about to run. `explain` overrides it, to stop in time.

    def converted(self, conversion: Conversion) -> None:
        if not conversion.has_graph:
            self.history.other_breaks.update(dict.fromkeys(conversion.breaks))

    def runs_in_python(self, why: Break) -> None:
        self.note(why)

    def runs_graph(self, executable: Executable, is_last: bool) -> None:
        """`is_last` says that its frame has nothing more for us."""
        self.note(executable)

    def runs_in_torch(self, why: Break, only_reads: bool) -> None:
        self.note(why)

    def leaves_graph(self) -> None:
        """The frame's writes to Python's objects come next, and then its break."""


current: ContextVar[Invocation | None] = ContextVar("invocation", default=None)
