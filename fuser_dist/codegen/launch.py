"""The one launch path: a schedule, bound to a GPU, run through CuPy on torch's current stream."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy
import torch

from fuser_dist.codegen.cuda import format_cuda
from fuser_dist.codegen.nvrtc import cubin_soon
from fuser_dist.kernel.schedule import Encoded, Scalar, Schedule, Semaphores, Tensor, Workspace
from fuser_dist.packages import cuda_package
from fuser_dist.units import format_dtype

# Torch's allocator hands a training loop the same few addresses again and again.
_REMEMBERED_ADDRESSES = 256


class _Stream(NamedTuple):
    """All that CuPy reads of a stream."""

    ptr: int


class Launch:
    """All that can be prepared is, so that a call only fills in addresses."""

    def __init__(self, schedule: Schedule, device: torch.device) -> None:
        kernel = schedule.kernel
        self._device = device
        self._shape = (schedule.grid, (kernel.threads,))
        self._shared_memory = kernel.shared_memory
        self._cooperative = schedule.cooperative
        self._function = _load(format_cuda(kernel), kernel.name, self._shared_memory, device)
        self._arguments: list[Any] = [None] * len(schedule.arguments)
        self._tensors: list[tuple[int, int]] = []
        self._encoded: list[tuple[int, int, Callable[[int], numpy.ndarray]]] = []
        self._scratch: list[tuple[int, Workspace | Semaphores]] = []
        self._semaphores: dict[tuple[int, int], torch.Tensor] = {}
        for slot, argument in enumerate(schedule.arguments):
            match argument:
                case Tensor(position):
                    self._tensors.append((slot, position))
                case Scalar():
                    self._arguments[slot] = as_numpy(argument)
                case Encoded(position):
                    encode = lru_cache(_REMEMBERED_ADDRESSES)(partial(_encode, argument, device))
                    self._encoded.append((slot, position, encode))
                case Workspace() | Semaphores():
                    self._scratch.append((slot, argument))

    def __call__(self, tensors: Sequence[torch.Tensor], addresses: Sequence[int]) -> None:
        if torch.cuda.current_device() != self._device.index:
            with torch.cuda.device(self._device):
                return self(tensors, addresses)
        # The public `current_stream` takes as long as the launch itself.
        stream = torch._C._cuda_getCurrentRawStream(self._device.index)
        arguments = self._arguments.copy()
        for slot, position in self._tensors:
            arguments[slot] = addresses[position]
        for slot, position, encode in self._encoded:
            arguments[slot] = encode(addresses[position])
        # Freed on return, which is safe: torch reuses memory only in its stream's order.
        scratch = {slot: self._allocate(slot, wanted, stream) for slot, wanted in self._scratch}
        for slot, memory in scratch.items():
            arguments[slot] = memory.data_ptr()
        self._function(
            *self._shape, arguments, self._shared_memory, _Stream(stream), self._cooperative
        )

    def _allocate(self, slot: int, wanted: Workspace | Semaphores, stream: int) -> torch.Tensor:
        if isinstance(wanted, Workspace):
            return torch.empty(wanted.nbytes, dtype=torch.uint8, device=self._device)
        # Launches on one stream never overlap, so they can share semaphores. A captured launch may
        # be replayed on any stream, and gets its own.
        kept = {} if torch.cuda.is_current_stream_capturing() else self._semaphores
        if (slot, stream) not in kept:
            kept[slot, stream] = torch.zeros(wanted.count, dtype=torch.int32, device=self._device)
        return kept[slot, stream]


def as_numpy(scalar: Scalar) -> Any:
    """CuPy passes a NumPy scalar as its bytes. One beyond its type's range wraps, as in torch."""
    with numpy.errstate(over="ignore"):
        return numpy.array(scalar.value).astype(format_dtype(scalar.dtype))[()]


def _encode(argument: Encoded, device: torch.device, address: int) -> numpy.ndarray:
    # The driver needs a current context, which autograd's thread may not have yet.
    cuda_package("cupy.cuda").runtime.setDevice(device.index)
    content = argument.encode(address)
    return numpy.frombuffer(content, [("bytes", numpy.uint8, len(content))]).copy()


@lru_cache(4096)
def _load(source: str, name: str, shared_memory: int, device: torch.device) -> Any:
    cuda = cuda_package("cupy.cuda")
    with cuda.Device(device.index):
        module = cuda.Module()
        module.load(cubin_soon(source, torch.cuda.get_device_capability(device)).result())
        function = module.get_function(name)
        limit = cuda.driver.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        cuda.driver.funcSetAttribute(function.ptr, limit, shared_memory)
    return function
