"""Replays a run of launches as a CUDA graph.

No buffer is kept for a graph. A call allocates as it always would, and a graph is recorded for the
addresses that it gets, once they have come up twice. Torch's allocator gives a loop the same few
again and again. So a result never changes under its holder, and nothing is copied.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any

import torch

from host_ir.arena import Run, bytes_of
from host_ir.unroll import Allocation, Call, Step

Frame = dict[Any, Any]
"""One call's state: each live buffer's tensor, and how to wait for each event in flight."""

Action = Callable[[Frame], None]
Work = Callable[[], object]

MOST_LAUNCHES_KEPT = 8192
"""In all the graphs of one run. A stack of like blocks has some for each block's weights."""
_MOST_SIGHTINGS = 1024
OUR_THREADS = "fuser_dist"
"""How the names of threads start that never wait for the whole device."""


class Recorder:
    """Makes CUDA graphs for one device."""

    def __init__(self, device: torch.device) -> None:
        self._device = torch.empty(0, device=device).device
        self._lanes: dict[Hashable, tuple[torch.cuda.Stream, Any]] = {}
        self._lock = threading.Lock()

    def stream(self) -> Hashable | None:
        """That on which work is started, or None within a capture of the user's."""
        if torch._C._cuda_isCurrentStreamCapturing():
            return None
        return torch._C._cuda_getCurrentRawStream(self._device.index)

    def record(self, work: Work) -> Work | None:
        """What does the work again, without doing it now. None if this is no time for that."""
        if _has_company():
            return None
        with self._lock, torch.cuda.device(self._device), torch.inference_mode(False):
            # Graphs on one stream never overlap, so they can share their workspaces. Torch frees
            # such a pool with its last graph, so the first is kept.
            side, first = self._lanes.get(self.stream()) or (torch.cuda.Stream(), None)
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(side):
                graph.capture_begin(first and first.pool(), capture_error_mode="thread_local")
                try:
                    work()
                finally:
                    graph.capture_end()
            self._lanes[self.stream()] = side, first or graph
        return graph.replay  # type: ignore[no-any-return]


@cache
def recorder_for(device: torch.device) -> Recorder | None:
    return Recorder(device) if device.type == "cuda" else None


class Replay:
    """The action of a whole run."""

    def __init__(
        self,
        run: Run,
        steps: Sequence[Step],
        actions: Sequence[Action],
        device: torch.device,
        recorder: Recorder,
    ) -> None:
        self._run, self._device, self._recorder = run, device, recorder
        self._steps = list(zip(steps, actions, strict=True))[run.start : run.stop]
        self._allocations = [actions[position] for position in run.made]
        launches = sum(isinstance(step, Call) for step, _ in self._steps)
        self._most_graphs = max(MOST_LAUNCHES_KEPT // launches, 8)
        self._graphs: dict[Hashable, Work] = {}
        self._sightings: set[int] = set()

    def __call__(self, frame: Frame) -> None:
        run, made = self._run, Frame()
        arena = torch.empty(run.arena_bytes, dtype=torch.uint8, device=self._device)
        for allocate in self._allocations:
            allocate(made)
        tensors = arena, *map(frame.__getitem__, run.given), *made.values()
        stream = self._recorder.stream()
        key = stream, *map(torch.Tensor.data_ptr, tensors)
        work = self._graphs.pop(key, None)
        if work is None:
            work = partial(self._launch, frame, arena, made)
            if stream is not None and self._is_familiar(key) and (graph := self._record(work)):
                work = self._graphs[key] = graph
        else:
            self._graphs[key] = work
        work()
        for buffer in run.freed:
            del frame[buffer]
        frame.update(made)

    def _launch(self, before: Frame, arena: torch.Tensor, made: Frame) -> None:
        frame = {buffer: before[buffer] for buffer in self._run.given}
        for position, (step, action) in enumerate(self._steps, self._run.start):
            if isinstance(step, Call):
                action(frame)
            elif isinstance(step, Allocation):
                offset = self._run.offsets.get(position)
                buffer = step.buffer
                frame[buffer] = made[buffer] if offset is None else _at(arena, offset, step)

    def _is_familiar(self, key: Hashable) -> bool:
        if hash(key) in self._sightings:
            self._sightings.discard(hash(key))
            return True
        if len(self._sightings) >= _MOST_SIGHTINGS:
            self._sightings.clear()
        self._sightings.add(hash(key))
        return False

    def _record(self, work: Work) -> Work | None:
        """The graph that was used longest ago makes room."""
        if len(self._graphs) >= self._most_graphs:
            self._graphs.pop(next(iter(self._graphs)), None)
        return self._recorder.record(work)


def _at(arena: torch.Tensor, offset: int, allocation: Allocation) -> torch.Tensor:
    return arena[offset : offset + bytes_of(allocation)].view(allocation.buffer.dtype)


def _has_company() -> bool:
    """Whether another of the user's threads is alive. A capture would make it fail, if it drew
    random numbers or waited for the whole device. During backward the main thread only waits."""
    current = threading.current_thread()
    is_autograds = isinstance(current, threading._DummyThread)  # type: ignore[attr-defined]
    alone = (current, threading.main_thread()) if is_autograds else (current,)
    return any(
        not each.daemon and each not in alone and not each.name.startswith(OUR_THREADS)
        for each in threading.enumerate()
    )
