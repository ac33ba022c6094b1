"""When each step of a rank would run, by the cost model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fuser_dist.ir.op import Work
from fuser_dist.lower.kernels import SegmentKernel
from fuser_dist.lower.products import ProductKernel
from fuser_dist.sharding import cost
from host_ir.communication.communicator import is_native
from host_ir.program import Event, Wait
from host_ir.unroll import Call, Step, Transfer, Window


@dataclass(frozen=True)
class Interval:
    """In seconds. A wait lasts as long as the compute stream idles."""

    step: Step
    start: float
    stop: float


def project(steps: Sequence[Step], topology: cost.Topology) -> Iterator[Interval]:
    compute = communication = 0
    ends: dict[Event, int] = {}
    for step in steps:
        start = stop = compute
        match step:
            case Call():
                stop = compute = start + _kernel_time(step)
            case Transfer():
                start = max(compute, communication)
                on_rings = is_native(step, "nccl")
                traffic = topology.traffic_time(step.bytes_sent, step.collective.group, on_rings)
                stop = communication = ends[step.event] = start + cost.LATENCY + traffic
            case Wait(event):
                stop = compute = max(compute, ends.pop(event))
        yield Interval(step, start / cost.PICOSECONDS, stop / cost.PICOSECONDS)


def moved_bytes(views: Sequence[Window]) -> int:
    return sum(
        view.buffer.dtype.itemsize
        * math.prod(n for n, stride in zip(view.shape, view.strides, strict=True) if stride)
        for view in views
    )


def _kernel_time(call: Call) -> int:
    arithmetic = 0
    if isinstance(call.kernel, ProductKernel):
        left, right = call.inputs[:2]
        work = Work(math.prod(left.shape) * right.shape[-1])
        arithmetic = cost.work_time(work, left.buffer.dtype)
    elif isinstance(call.kernel, SegmentKernel):
        arithmetic = sum(
            cost.work_time(node.op.work([x.shape for x in node.operands]), node.operands[0].dtype)
            for node in call.kernel.graph.nodes
            if node.op.expensive and node.operands
        )
    return max(cost.memory_time(moved_bytes(call.inputs + call.outputs)), arithmetic)
