"""Writes a row-tile kernel: one persistent block a multiprocessor."""

from __future__ import annotations

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import equal
from fuser_dist.kernel.hopper import FenceProxy, SetRegisters
from fuser_dist.kernel.schedule import Schedule
from fuser_dist.kernel.threads import SyncBlock, WarpUniform
from fuser_dist.kernel.tiles.lanes import Lanes
from fuser_dist.kernel.tiles.layout import WARPGROUP
from fuser_dist.schedulers.row_tile.consumer import Consumer
from fuser_dist.schedulers.row_tile.fragments import fill_tables
from fuser_dist.schedulers.row_tile.frame import Frame
from fuser_dist.schedulers.row_tile.geometry import Geometry
from fuser_dist.schedulers.row_tile.pipelines.cp_async import CpAsyncPipeline
from fuser_dist.schedulers.row_tile.pipelines.producer import Producer
from fuser_dist.schedulers.row_tile.pipelines.tma import TmaPipeline
from fuser_dist.schedulers.row_tile.plan import Plan
from fuser_dist.schedulers.row_tile.program import Sum
from fuser_dist.schedulers.row_tile.sums import meet_consumers
from fuser_dist.schedulers.scheduler import Segment, Target


def emit(plan: Plan, geometry: Geometry, segment: Segment, target: Target) -> Schedule:
    name = f"row_tile_{segment.graph.outputs[0].name}"
    warpgroups = plan.consumers + 1 if plan.has_producer else plan.consumers
    build = KernelBuilder(name, WARPGROUP * warpgroups, resident_blocks=1)
    build.comment(plan)
    turns = -(-geometry.tiles // plan.consumers)
    blocks = min(target.multiprocessors // plan.parts, turns) * plan.parts
    write = _with_producer if plan.has_producer else _without_producer
    write(Frame(build, plan, geometry, segment, blocks))
    sums_rows = any(isinstance(result, Sum) for result in plan.program.results)
    return build.finish((blocks,), cooperative=sums_rows)


def _without_producer(frame: Frame) -> None:
    build = frame.build
    fill_tables(frame)  # The pipeline's start has the barrier that these need.
    lanes = Lanes(build, frame.plan.architecture.has_stmatrix)
    consumer = build.let("consumer", build.thread // WARPGROUP)
    Consumer(frame, lanes, CpAsyncPipeline(frame, consumer)).run()


def _with_producer(frame: Frame) -> None:
    """The last warpgroup only starts loads, and gives its registers to the others."""
    build, plan, producer = frame.build, frame.plan, Producer(frame)
    rings = producer.input_ring, producer.weight_ring
    with build.when(equal(build.thread, 0)):
        for ring in rings:
            ring.initialise()
        build.do(FenceProxy())
    fill_tables(frame)
    build.do(SyncBlock())

    consumer_registers, producer_registers = plan.register_shares
    role = build.let("role", WarpUniform(build.thread // WARPGROUP))
    with build.when(equal(role, plan.consumers)):
        build.do(SetRegisters(producer_registers, False))
        producer.run()
    with build.otherwise():
        build.do(SetRegisters(consumer_registers, True))
        lanes = Lanes(build, plan.architecture.has_stmatrix)
        Consumer(frame, lanes, TmaPipeline(frame, role, lanes, producer)).run()
        meet_consumers(frame)
        with build.when(equal(build.thread, 0)):
            for ring in rings:
                ring.invalidate()
