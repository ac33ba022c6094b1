"""A segment as something that the host program can call."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, reduce

import torch

from fuser_dist.codegen.cuda import format_cuda
from fuser_dist.codegen.launch import Launch
from fuser_dist.codegen.nvrtc import cubin_soon
from fuser_dist.kernel.schedule import Schedule
from fuser_dist.schedulers.scheduler import Placement, Scheduler, Segment, Target
from host_ir import Operands

Bound = Callable[[Operands], None]
"""A schedule that is ready to run."""


class GeneratedKernel:
    """Call it on the segment's inputs and outputs, with the placements' strides.

    Nothing is compiled until it is asked for. Addresses that are less aligned than the placements
    say get a kernel of their own. A weight that the kernel cannot read as it lies is copied first.
    """

    def __init__(self, segment: Segment, scheduler: Scheduler, target: Target) -> None:
        self.segment = segment
        self.scheduler = scheduler
        self.target = target
        self._values = segment.graph.inputs + segment.graph.outputs
        self._planned = tuple(segment.placements[value].alignment for value in self._values)
        self._bound: dict[tuple[int, ...], Bound] = {}

    @cached_property
    def schedule(self) -> Schedule:
        return self._schedule(self.segment)

    @cached_property
    def source(self) -> str:
        return format_cuda(self.schedule.kernel)

    @property
    def workspace(self) -> int:
        return self.schedule.workspace

    def __call__(self, operands: Operands) -> None:
        addresses, alignments = operands.addresses, self._planned
        if reduce(operator.or_, addresses) % 16:
            alignments = tuple(min(each & -each or 16, 16) for each in addresses)
        if alignments not in self._bound:
            self._bound[alignments] = self._bind_for(alignments, operands.bases[-1].device)
        self._bound[alignments](operands)

    def start_compiling(self) -> None:
        target = self.target
        capability = torch.cuda.get_device_capability() if target.is_imitated else target.capability
        cubin_soon(self.source, capability)

    def bind(self, schedule: Schedule, device: torch.device) -> Bound:
        return Launch(schedule, device)

    def _bind_for(self, alignments: tuple[int, ...], device: torch.device) -> Bound:
        given = {
            value: replace(self.segment.placements[value], alignment=alignment)
            for value, alignment in zip(self._values, alignments, strict=True)
        }
        segment = replace(self.segment, placements=given)
        if not self.scheduler.misplaced(segment):
            is_planned = alignments == self._planned
            return self.bind(self.schedule if is_planned else self._schedule(segment), device)
        slots = [self._values.index(value) for value in self.scheduler.misplaced(segment)]
        bound = self.bind(self._schedule(segment), device)

        def on_copies(operands: Operands) -> None:
            tensors = operands.tensors()
            for slot in slots:
                tensors[slot] = tensors[slot].clone(memory_format=torch.contiguous_format)
            bound(Operands.of(tensors))

        return on_copies

    def _schedule(self, segment: Segment) -> Schedule:
        copies = {x: Placement.contiguous(x.shape) for x in self.scheduler.misplaced(segment)}
        segment = replace(segment, placements={**segment.placements, **copies})
        return self.scheduler.schedule(segment, self.target)
