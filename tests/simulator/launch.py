"""A launch on the CPU. Global memory is a file that the runner maps at a known address."""

import functools
import subprocess
import tempfile

import torch

from fuser_dist.codegen import GeneratedKernel
from fuser_dist.codegen.launch import as_bytes
from fuser_dist.kernel.schedule import Encoded, Scalar, Semaphores, Tensor, Workspace
from tests.simulator.build import library, runner

BASE = 0x3000_0000_0000
FENCE = 4096
UNWRITTEN = 0xFF  # NaN in every float type
LARGEST_FILLED = 2**26  # Larger spans are mostly holes, in tests of 64-bit offsets.


class SimulationError(AssertionError):
    pass


class SimulatedKernel(GeneratedKernel):
    """A `GeneratedKernel` for CPU tensors."""

    def start_compiling(self):
        """g++ builds it in the first call."""

    def bind(self, device):
        schedule, inputs = self.schedule, len(self.segment.graph.inputs)
        return lambda given: simulate(schedule, given.tensors()[:inputs], given.tensors()[inputs:])


@functools.singledispatch
def encode(argument, address):
    """The bytes that the models expect for an `Encoded` argument."""
    raise NotImplementedError(f"no model of {type(argument).__name__}")


def simulate(schedule, inputs, outputs):
    """Fails on an access that is out of bounds or misaligned, on a store to anything but an
    output's own elements, on a deadlock, and on a semaphore that is left with a count."""
    layout = _Layout()
    tensors = [*inputs, *outputs]
    spans = [layout.take(_span(tensor), tensor.data_ptr() % 16) for tensor in tensors]
    contents, semaphores, slots = [], [], []
    for argument in schedule.arguments:
        match argument:
            case Tensor(position):
                content = _pointer(spans[position])
            case Scalar():
                content = as_bytes(argument)
            case Workspace(nbytes):
                content = _pointer(layout.take(nbytes))
            case Semaphores(count):
                semaphores.append(layout.take(4 * count))
                content = _pointer(semaphores[-1])
            case Encoded(position):
                content = encode(argument, BASE + spans[position].start)
        slots.append(layout.take(len(content)))
        contents.append(content)

    with tempfile.NamedTemporaryFile() as file:
        file.truncate(layout.size)
        memory = torch.from_file(file.name, shared=True, size=layout.size, dtype=torch.uint8)
        for span in layout.spans:
            if span.stop - span.start <= LARGEST_FILLED:
                memory[span] = 0 if span in semaphores else UNWRITTEN
        for slot, content in zip(slots, contents, strict=True):
            memory[slot] = torch.tensor(list(content), dtype=torch.uint8)
        views = [_view(memory[span], tensor) for span, tensor in zip(spans, tensors, strict=True)]
        for view, tensor in zip(views, tensors, strict=True):
            view.copy_(_stored(tensor))
        _run(schedule, layout, slots, file.name)
        for view, span, tensor in list(zip(views, spans, tensors, strict=True))[len(inputs) :]:
            _stored(tensor).copy_(view)
            view.fill_(UNWRITTEN)
            if span.stop - span.start <= LARGEST_FILLED and (memory[span] != UNWRITTEN).any():
                raise SimulationError("a store fell between an output's elements")
        if any((memory[span].view(torch.int32) << 1).any() for span in semaphores):
            raise SimulationError("a semaphore was not reset")


class _Layout:
    """Spans of global memory, with a poisoned fence on each side."""

    def __init__(self):
        self.spans, self.fences, self.size = [], [(0, FENCE)], FENCE

    def take(self, nbytes, misalignment=0):
        span = slice(self.size + misalignment, self.size + misalignment + nbytes)
        self.size = (span.stop // FENCE + 2) * FENCE
        self.fences.append((span.stop, self.size - span.stop))
        self.spans.append(span)
        return span


def _run(schedule, layout, slots, memory):
    kernel = schedule.kernel
    launch = [BASE, layout.size, len(layout.fences)]
    launch += [number for start, size in layout.fences for number in (BASE + start, size)]
    launch += [len(slots), *(BASE + slot.start for slot in slots), *(*schedule.grid, 1, 1)[:3]]
    launch += [kernel.threads, kernel.shared_memory, int(schedule.cooperative)]
    command = [runner(), library(kernel), memory]
    result = subprocess.run(command, input=" ".join(map(str, launch)).encode(), capture_output=True)
    if result.returncode:
        raise SimulationError(f"{result.stderr.decode(errors='replace')[:3000]}\n{schedule}")


def _pointer(span):
    return (BASE + span.start).to_bytes(8, "little")


def _span(tensor):
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def _stored(tensor):
    """The bytes of each element that the tensor stores, once, along a new last dimension."""
    shape = [n if stride else 1 for n, stride in zip(tensor.shape, tensor.stride(), strict=True)]
    return tensor.detach().as_strided((*shape, 1), (*tensor.stride(), 1)).view(torch.uint8)


def _view(memory, tensor):
    stored = _stored(tensor)
    return memory.as_strided(stored.shape, stored.stride())
