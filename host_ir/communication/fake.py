"""One rank of a large mesh, alone on its device, to measure its compute and its memory."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import torch

from host_ir.communication.communicator import Communicator, Messages, Transport, beside_compute
from host_ir.program import Mesh
from host_ir.unroll import Stores, Transfer

_NOISE_BYTES = 16 << 20


class FakeCommunicator(Communicator):
    """Sends nothing and receives noise, with the staging and the streams of NCCL ranks."""

    def __init__(self, mesh: Mesh, rank: int = 0, transport: Transport = "nccl") -> None:
        if not 0 <= rank < mesh.size:
            raise ValueError(f"a mesh of {mesh.shape} has no rank {rank}")
        super().__init__(mesh, rank, transport)

    def reserve(self, nbytes: int, device: torch.device) -> None:
        """Every peer's heap is on this device. Its own holds noise in bfloat16."""
        if not self._heaps or len(self._heaps[0]) < nbytes:
            heaps = torch.empty(
                self.mesh.size, -(-nbytes // 512) * 512, dtype=torch.uint8, device=device
            )
            _fill([heaps[self.rank].view(torch.bfloat16)])
            self._heaps = list(heaps)

    def push(
        self, stores: Stores, work: Callable[[], None], device: torch.device
    ) -> Callable[[], None]:
        self.bytes_sent += stores.bytes_sent
        if device.type == "cuda":
            return beside_compute(work, device)
        work()
        return lambda: None

    def exchange(
        self, transfer: Transfer, device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        if receives:
            _fill(list(receives.values()))

    def run_native(self, transfer: Transfer, source: torch.Tensor, result: torch.Tensor) -> None:
        _fill([result])


def _fill(tensors: list[torch.Tensor]) -> None:
    """Zeros would flatter a product, which draws less power on them. Integers may be indices,
    though, and only zero is sure to be in range."""
    dtype, device = tensors[0].dtype, tensors[0].device
    if not dtype.is_floating_point:
        torch._foreach_zero_(tensors)
        return
    noise = _noise(dtype, device)
    parts = [
        part for x in tensors for part in (x.split(len(noise)) if len(x) > len(noise) else [x])
    ]
    torch._foreach_copy_(parts, [noise[: len(part)] for part in parts])


@cache
def _noise(dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """Drawn once, since copying is quicker than drawing, and without using up torch's seed."""
    generator = torch.Generator(device).manual_seed(0)
    count = _NOISE_BYTES // max(dtype.itemsize, 2)
    return torch.randn(count, generator=generator, device=device).to(dtype)
