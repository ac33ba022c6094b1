"""Compares the fingerprints of ranks that should hold the same values, on a thread of its own."""

from __future__ import annotations

import atexit
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from fuser_dist.errors import RanksDisagree
from fuser_dist.runtime.launch import faults
from fuser_dist.runtime.launch.fingerprint import distances
from fuser_dist.runtime.launch.job import side_network
from fuser_dist.runtime.launch.maxima import maxima
from host_ir import OUR_THREADS, Mesh

LAGS = {"cpu": 0, "cuda": 2}
"""By how many calls a verdict may be late. The host can run that far ahead of its GPU."""

_CPU = torch.device("cpu")
# One for all meshes, so that each rank makes its exchanges in the order of its calls.
_THREAD = ThreadPoolExecutor(1, OUR_THREADS)


@dataclass(frozen=True)
class Inspection:
    """Of the tensors of one call."""

    program: int
    names: Sequence[str]
    tolerances: Sequence[float]
    fingerprint: Callable[[], np.ndarray]
    owners: np.ndarray
    """The tensor of each of its rows."""
    rows: Mapping[int, np.ndarray]
    """For each mesh axis, which rows are of tensors that have copies along it."""


class Inspector:
    """Every rank takes each verdict in the same call, so all of them raise or none does."""

    def __init__(self, mesh: Mesh, ranks: tuple[int, ...], rank: int, device: torch.device) -> None:
        self.drifting: dict[int, set[int]] = {}
        """For each program that has run, the tensors whose copies have differed in last bits."""
        self._ranks, self._rank, self._device = ranks, rank, device
        self._grid = np.arange(mesh.size).reshape(mesh.shape)
        self._network = side_network("copies")
        self._network.group(ranks, _CPU)
        self._pending: deque[tuple[Inspection, Future[list[float]]]] = deque()
        atexit.register(self._take_last_verdicts)

    def submit(self, inspection: Inspection) -> None:
        """A program's first call waits for its own verdict."""
        lag = LAGS[self._device.type] if inspection.program in self.drifting else 0
        self._pending.append((inspection, _THREAD.submit(self._compare, inspection)))
        self.take_verdicts(leaving=lag)

    def holders(self, axes: Sequence[int]) -> tuple[int, ...]:
        """The job's ranks that differ from this one only along `axes`."""
        here = np.unravel_index(self._rank, self._grid.shape)
        line = tuple(slice(None) if axis in axes else at for axis, at in enumerate(here))
        return tuple(self._ranks[rank] for rank in self._grid[line].flat)

    def _compare(self, inspection: Inspection) -> list[float]:
        """Each tensor's largest distance between any two neighbours."""
        fingerprint, count = inspection.fingerprint(), len(inspection.names)
        largest = np.zeros(count)
        for axis, rows in inspection.rows.items():
            ours = fingerprint[rows]
            theirs = np.empty_like(ours)
            if len(ours):
                before, after = (np.roll(self._grid, n, axis).item(self._rank) for n in (1, -1))
                sends = {after: torch.from_numpy(ours).view(-1)}
                receives = {before: torch.from_numpy(theirs).view(-1)}
                self._network.exchange(self._ranks, _CPU, sends, receives)
            if not np.array_equal(ours, theirs):
                found = distances(ours, theirs, inspection.owners[rows], count)
                largest = np.maximum(largest, found)
        return maxima(self._network, self._ranks, torch.from_numpy(largest)).tolist()

    def take_verdicts(self, leaving: int = 0) -> None:
        while len(self._pending) > leaving:
            inspection, verdict = self._pending.popleft()
            found = verdict.result()
            if any(found):
                self._judge(inspection, found)
            drifting = self.drifting.setdefault(inspection.program, set())
            drifting.update(index for index, distance in enumerate(found) if distance)

    def _judge(self, inspection: Inspection, found: Sequence[float]) -> None:
        verdicts = zip(inspection.names, found, inspection.tolerances, strict=True)
        if names := [name for name, distance, allowed in verdicts if distance > allowed]:
            # The calls since then have most likely had the same fault.
            self._pending.clear()
            self.drifting.pop(inspection.program, None)
            listed = ", ".join(names[:4]) + (f" and {len(names) - 4} more" if names[4:] else "")
            raise RanksDisagree(
                f"the ranks hold different copies of {listed}. A plain or replicated tensor must "
                "be the same on all of them: seed them alike and load one checkpoint, or shard it "
                "as a DTensor."
            )

    def _take_last_verdicts(self) -> None:
        try:
            self.take_verdicts()
        except RanksDisagree as error:
            faults.end_job(error)
