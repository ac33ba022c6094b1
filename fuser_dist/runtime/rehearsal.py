"""The call that `explain` makes, which changes nothing and talks to no other rank.

A function of one graph stops before that graph runs. Which graphs follow a break depends on
values, so the rehearsal goes on for as long as it only reads. Where it has to stop, the function's
last call tells the rest, if it began in the same way.
"""

from __future__ import annotations

from typing import Any

from fuser_dist.explain import CallExplanation, Explanation
from fuser_dist.frontend.dynamo import Break, Conversion
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.invocation import Invocation


class Stop(BaseException):
    """Not an `Exception`, so that it passes the user's handlers."""


class Rehearsal(Invocation):
    is_rehearsal = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.left_to_python = {}
        self.is_complete = False
        self._breaks: dict[Break, None] = {}
        self._frames = 0
        self._is_whole = self._is_last_frame = False

    def converted(self, conversion: Conversion) -> None:
        self._breaks.update(dict.fromkeys(conversion.breaks))
        self._frames += 1
        self._is_whole = self._frames == 1 and not conversion.breaks
        self._is_last_frame = self._is_whole or not conversion.only_reads
        if not conversion.has_graph:
            self.leaves_graph()

    def runs_in_python(self, why: Break) -> None:
        self.note(why)
        raise Stop

    def runs_graph(self, executable: Executable, is_last: bool) -> None:
        self.note(executable)
        if is_last:
            self.leaves_graph()
        if executable.problem.mutated or len(executable.team.ranks) > 1:
            raise Stop

    def runs_in_torch(self, why: Break, only_reads: bool) -> None:
        self.note(why)
        if not only_reads:
            raise Stop

    def leaves_graph(self) -> None:
        if self._is_last_frame:
            self.is_complete = self._is_whole
            raise Stop

    def explanation(self) -> Explanation | CallExplanation:
        trail, breaks, last = self.trail, self._breaks, self.history.trail
        graphs = [step for step in trail if isinstance(step, Executable)]
        last_graphs = [step for step in last if isinstance(step, Executable)]
        is_recalled = not self.is_complete and bool(last) and last_graphs[: len(graphs)] == graphs
        if is_recalled:
            trail, breaks = last, breaks | self.history.other_breaks
        trail = trail | {each: 1 for each in breaks if each not in trail}
        steps = [
            (Explanation(step.compilation) if isinstance(step, Executable) else step, count)
            for step, count in trail.items()
        ]
        if self.is_complete and len(steps) == 1 and isinstance(steps[0][0], Explanation):
            return steps[0][0]
        basis = "complete" if self.is_complete else "recalled" if is_recalled else "partial"
        return CallExplanation(steps, basis)
