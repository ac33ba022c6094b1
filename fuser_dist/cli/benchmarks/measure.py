"""Time and memory of a call."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from itertools import pairwise

import torch
from torch.autograd import DeviceType
from torch.profiler import ProfilerActivity

_REST = 0.3
"""Seconds before a timing. A GPU at its power limit would else slow down whatever comes next."""
_QUEUED_CALLS = 7
_CLOCKS_PER_SECOND = 2e9


def median_seconds(
    call: Callable[[], object], device: torch.device, repeats: int, lead: float = 0
) -> float:
    """Calls run back to back, as in a model, so the host counts wherever it holds the GPU up.

    The GPU first idles for about `lead` seconds, by which the host gets ahead.
    """
    if device.type != "cuda":
        times = [time.perf_counter()]
        for _ in range(repeats):
            call()
            times.append(time.perf_counter())
        return statistics.median(stop - start for start, stop in pairwise(times))
    events = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
    torch.cuda.synchronize()
    if lead:
        torch.cuda._sleep(int(lead * _CLOCKS_PER_SECOND))  # type: ignore[no-untyped-call]
    events[0].record()
    for event in events[1:]:
        call()
        event.record()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(stop) for start, stop in pairwise(events)) / 1000


def settled_seconds(
    call: Callable[[], object], device: torch.device, budget: float, rest: float = _REST
) -> float:
    """The median of as many calls as fit in `budget` seconds, after one that is not counted."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        time.sleep(rest)
    estimate = median_seconds(call, device, 1)
    return median_seconds(call, device, max(1, min(200, round(budget / estimate))))


def queued_seconds(call: Callable[[], object], device: torch.device, seconds: float) -> float:
    """Without the host, for a call that takes `seconds` with it: all are queued before one runs."""
    return median_seconds(call, device, _QUEUED_CALLS, lead=3 * _QUEUED_CALLS * seconds)


def peak_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """The most that a call adds to what is allocated. Only CUDA's allocator keeps count."""
    if device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    return torch.cuda.max_memory_allocated() - before


def seconds_and_peak(
    call: Callable[[], object], device: torch.device, budget: float
) -> tuple[float, int | None]:
    """Of a warm call. One that is longer than `budget` seconds runs once."""
    times: list[float] = []
    peak = peak_bytes(lambda: times.append(median_seconds(call, device, 1)), device)
    return times[0] if times and times[0] > budget else settled_seconds(call, device, budget), peak


def kept_bytes(call: Callable[[], object], device: torch.device) -> int | None:
    """What stays allocated for as long as the result of a call lives."""
    if device.type != "cuda":
        return None
    before = torch.cuda.memory_allocated()
    result = call()
    kept = torch.cuda.memory_allocated() - before
    del result
    return kept


def kernel_seconds(call: Callable[[], object], device: torch.device) -> list[tuple[str, float]]:
    """Each kernel (on the CPU, each ATen op) of one call, in order, by torch's profiler."""
    repeats, kind = 5, device.type.upper()
    activities = [getattr(ProfilerActivity, kind)]
    with torch.profiler.profile(activities=activities, acc_events=True) as profile:
        median_seconds(call, device, repeats)
    events = [e for e in profile.events() if e.device_type == getattr(DeviceType, kind)]
    events.sort(key=lambda event: event.time_range.start)
    count = len(events) // repeats
    runs = (events[i::count] for i in range(count))
    return [
        (run[0].name, statistics.median(e.time_range.elapsed_us() for e in run) / 1e6)
        for run in runs
    ]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
