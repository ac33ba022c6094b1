"""Checks that the ranks make the same calls, without holding up a warm one.

Ranks that have agreed so far foresee the same next program. One that is called with it goes ahead,
and compares its digest on another thread. Any other waits for the comparison. So no rank ever
starts a collective of another program than its peers do: at worst it waits for one that never
comes, and that thread ends the job.
"""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache

import torch

from fuser_dist.errors import RanksDisagree
from fuser_dist.runtime.launch import faults
from fuser_dist.runtime.launch.job import side_network
from fuser_dist.runtime.launch.maxima import maxima
from host_ir import OUR_THREADS

_WARM = 3
"""The calls in a row that must have been foreseen, before a rank goes ahead."""
_MOST_CHANGES = 4096
_CPU = torch.device("cpu")


class Habits:
    """Foresees that a program runs again, unless another followed it here before."""

    def __init__(self) -> None:
        self._earlier: tuple[int, ...] = ()
        """The last two programs before the current one."""
        self._current = self._repeats = 0
        self._changes: dict[tuple[int, ...], int] = {}

    def foresaw(self, program: int) -> bool:
        """It learns from each call."""
        here = *self._earlier, self._current, self._repeats
        foreseen = self._changes.pop(here, self._current)
        if program == self._current:
            self._repeats += 1
        else:
            if len(self._changes) == _MOST_CHANGES:
                del self._changes[next(iter(self._changes))]
            self._changes[here] = program
            self._earlier = *self._earlier[-1:], self._current
            self._current, self._repeats = program, 0
        return program == foreseen


class Agreement:
    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks, self._network = ranks, side_network("agreement")
        self._thread = ThreadPoolExecutor(1, OUR_THREADS)
        self._pending: deque[Future[None]] = deque()
        self._habits, self._foreseen_calls = Habits(), 0
        self._quarrels = itertools.count()

    def reach(self, program: int, details: int, describe: Callable[[], str], lag: int) -> None:
        """Raises on every rank, or ends the job, unless all give the same digests.

        `details` are those that no collective depends on, such as the values of floats. A warm
        call's verdict may come `lag` calls late.
        """
        self._foreseen_calls = self._foreseen_calls + 1 if self._habits.foresaw(program) else 0
        lag = lag if self._foreseen_calls > _WARM else 0
        if lag:
            self._pending.append(self._thread.submit(self._follow, program ^ details, describe))
        while len(self._pending) > lag:
            self._pending.popleft().result()
        if not lag:
            self._compare(program ^ details, describe, went_ahead=False)

    def _follow(self, digest: int, describe: Callable[[], str]) -> None:
        """The caller may be waiting for its GPU by now, and would never see an error."""
        try:
            self._compare(digest, describe, went_ahead=True)
        except Exception as error:
            faults.end_job(error)

    def _compare(self, digest: int, describe: Callable[[], str], went_ahead: bool) -> None:
        """The digests travel between hosts' CPUs, so no device is waited for."""
        own = torch.tensor([digest, -digest, went_ahead], device=_CPU)
        highest, lowest, any_went_ahead = maxima(self._network, self._ranks, own).tolist()
        if highest == -lowest:
            return
        name = f"quarrel/{hash(self._ranks)}/{next(self._quarrels)}"
        sides = self._network.share(name, describe(), self._ranks)
        error = RanksDisagree(_difference(self._ranks, sides))
        if any_went_ahead:
            faults.end_job(error)
        self._habits, self._foreseen_calls = Habits(), 0
        raise error


@cache
def agreement_among(ranks: tuple[int, ...]) -> Agreement:
    """One for all meshes of these ranks, which may disagree on the mesh too."""
    return Agreement(ranks)


def _difference(ranks: Sequence[int], descriptions: Sequence[str]) -> str:
    """The first lines in which the first rank and another differ."""
    other = next((i for i, text in enumerate(descriptions) if text != descriptions[0]), -1)
    sides = descriptions[0].splitlines(), descriptions[other].splitlines()
    pairs = [(a, b) for a, b in itertools.zip_longest(*sides, fillvalue="nothing more") if a != b]
    lines = [f"  rank {ranks[0]} has {a}\n  rank {ranks[other]} has {b}" for a, b in pairs[:3]]
    return "\n".join(["the ranks disagree:", *lines])
