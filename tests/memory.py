"""What a call allocates, at its peak."""

import gc
import itertools

import torch
from torch.profiler import ProfilerActivity, profile

from tests.ranks import DEVICE


def measured_peak(call):
    if DEVICE.type == "cuda":
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        call()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        call()
    events = (e for e in profiled.profiler.kineto_results.events() if e.name() == "[memory]")
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def garbage_of(call):
    """The objects that a call makes, and that only the cyclic collector can free."""
    gc.collect(0)
    gc.disable()
    try:
        call()
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect(0)
        return gc.garbage.copy()
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
        gc.enable()
