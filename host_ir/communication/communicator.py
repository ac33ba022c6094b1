"""Carries out transfers, given a way to exchange messages and NCCL's own collectives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Literal

import torch

from host_ir.communication.reduction import accumulator_dtype, reduce_rows
from host_ir.operands import borrowed
from host_ir.program import AllGather, AllReduce, Broadcast, Mesh, Reduce, ReduceScatter
from host_ir.unroll import Stores, Transfer

Transport = Literal["gloo", "nccl", "symmetric"]
Messages = Mapping[int, torch.Tensor]
"""Flat tensors that are not empty, by the other party's position in the group."""

# NCCL has no other type, or adds bools as bytes. Its max and min drop NaN, so only sums go to it.
_NCCL_SUMS = {torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int32, torch.int64}
_MOST_ROUNDS = 8
_SMALLEST_ROUND = 4096


class Communicator:
    """One rank of a mesh. A kind of communicator supplies `exchange` and `run_native`.

    On a GPU transfers run on one stream of their own. On a CPU they run at once.
    """

    def __init__(
        self,
        mesh: Mesh,
        rank: int,
        transport: Transport = "nccl",
        hosts: Sequence[int] = (),
    ) -> None:
        self.mesh = mesh
        self.rank = rank
        self.transport = transport
        self.hosts = tuple(hosts) or (0,) * mesh.size
        self.bytes_sent = 0
        self._heaps: Sequence[torch.Tensor] = ()

    def connect(self, transfers: Sequence[Transfer], device: torch.device) -> None:
        """Opens what a program's transfers will need. All the mesh's ranks call it together."""

    def exchange(
        self, transfer: Transfer, device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        """Sends to and receives from other members of the transfer's group, all at once."""
        raise NotImplementedError

    def run_native(self, transfer: Transfer, source: torch.Tensor, result: torch.Tensor) -> None:
        """Runs the library's collective on all the pieces of either side, as one tensor."""
        raise NotImplementedError

    def reserve(self, nbytes: int, device: torch.device) -> None:
        """Takes so much of the heap for one call of a program, on all the ranks together."""
        raise NotImplementedError

    def heap(self, rank: int) -> torch.Tensor:
        """The bytes of a rank's heap, as this one has mapped them."""
        return self._heaps[rank]

    def push(
        self, stores: Stores, work: Callable[[], None], device: torch.device
    ) -> Callable[[], None]:
        """Has `work` done between two rounds of signals, and returns how to wait for the second."""
        raise NotImplementedError

    def start(
        self, transfer: Transfer, source: torch.Tensor, destination: torch.Tensor
    ) -> Callable[[], None]:
        """Starts a transfer between two flat buffers, and returns how to wait for it."""
        shape = _staging_shape(transfer, self.transport)
        # Taken from the compute stream's pool, and given back after that stream has waited.
        staging = destination.new_empty(shape) if shape else None
        if not destination.is_cuda:
            self._run(transfer, source, destination, staging)
            return lambda: None
        # Torch would mark tensors that own their memory with `record_stream`, so that it could not
        # be used again until the GPU had caught up with the host.
        rows = None if staging is None else borrowed(staging.view(-1)).view_as(staging)
        work = partial(self._run, transfer, borrowed(source), borrowed(destination), rows)
        wait = beside_compute(work, source.device)
        return lambda _held=staging: wait()  # type: ignore[misc]

    def _run(
        self,
        transfer: Transfer,
        source: torch.Tensor,
        destination: torch.Tensor,
        staging: torch.Tensor | None,
    ) -> None:
        if is_native(transfer, self.transport):
            source = _span(source, transfer.source.slices)
            destination = _span(destination, transfer.destination.slices)
            if len(source) or len(destination):
                self.run_native(transfer, source, destination)
                self.bytes_sent += transfer.bytes_sent
            return
        for phase in transfer.phases:
            sends = {member: source[piece] for member, piece in phase.source.slices.items()}
            receives = {m: destination[piece] for m, piece in phase.destination.slices.items()}
            if phase.operator and len(phase.members) > 1:
                self._reduce(phase, source.device, sends, receives.get(phase.position), staging)
            else:
                self._move(phase, source.device, sends, receives)
            source = destination

    def _move(
        self,
        transfer: Transfer,
        device: torch.device,
        sends: dict[int, torch.Tensor],
        receives: dict[int, torch.Tensor],
    ) -> None:
        if transfer.position in sends:
            copy(sends.pop(transfer.position), receives.pop(transfer.position))
        if len(transfer.members) > 1:
            self.exchange(transfer, device, sends, receives)
            self.bytes_sent += sum(tensor.nbytes for tensor in sends.values())

    def _reduce(
        self,
        transfer: Transfer,
        device: torch.device,
        sends: Messages,
        result: torch.Tensor | None,
        staging: torch.Tensor | None,
    ) -> None:
        """In rounds, so that the staging is about as large as the result, not as the source."""
        width = _round_width(transfer)
        for start in range(0, max(map(len, sends.values()), default=0), width):
            part = slice(start, start + width)
            parts = {member: piece[part] for member, piece in sends.items() if start < len(piece)}
            if result is None or start >= len(result):
                self._move(transfer, device, parts, {})
                continue
            assert staging is not None and transfer.operator
            rows = staging[:, : len(result[part])]
            self._move(transfer, device, parts, dict(enumerate(rows)))
            reduce_rows(rows, transfer.operator, result[part])


class LoneCommunicator(Communicator):
    """The only rank of its mesh: every transfer is a copy."""

    def __init__(self, mesh: Mesh) -> None:
        if mesh.size != 1:
            raise ValueError(f"a lone rank cannot serve a mesh of {mesh.shape}")
        super().__init__(mesh, 0)


def beside_compute(work: Callable[[], None], device: torch.device) -> Callable[[], None]:
    """Starts work on the communication stream, and returns how the compute stream waits for it."""
    compute, stream = torch.cuda.current_stream(device), _stream(device)
    stream.wait_stream(compute)
    with torch.cuda.stream(stream):
        work()
    return partial(compute.wait_event, stream.record_event())


def staging_bytes(transfer: Transfer, transport: Transport) -> int:
    """The memory that a transfer needs beyond its source and destination."""
    shape = _staging_shape(transfer, transport)
    if not shape:
        return 0
    dtype = transfer.source.buffer.dtype
    wide = accumulator_dtype(dtype)
    return math.prod(shape) * dtype.itemsize + (wide != dtype) * 2 * shape[1] * wide.itemsize


def is_native(transfer: Transfer, transport: Transport) -> bool:
    """Gloo's own collectives copy whole tensors, lack types and drop NaN, so none is used."""
    if transport == "gloo" or len(transfer.members) == 1 or not transfer.regular:
        return False
    if transfer.operator and (
        transfer.operator != "sum" or transfer.source.buffer.dtype not in _NCCL_SUMS
    ):
        return False
    if isinstance(transfer.collective, Broadcast | Reduce):
        return transport == "nccl"
    return isinstance(transfer.collective, AllGather | ReduceScatter | AllReduce)


def _staging_shape(transfer: Transfer, transport: Transport) -> tuple[int, int] | None:
    """A row for each member's share of one round of a reduction."""
    if not transfer.operator or len(transfer.members) == 1 or is_native(transfer, transport):
        return None
    phase = transfer.phases[0]
    width = min(_round_width(phase), int(phase.destination.sizes[phase.position]))
    return (len(transfer.members), width) if width else None


def _round_width(transfer: Transfer) -> int:
    """The same on every member, since each of them sends the longest piece."""
    rounds = min(len(transfer.members), _MOST_ROUNDS)
    return max(-(-int(transfer.source.sizes.max()) // rounds), _SMALLEST_ROUND)


def _span(tensor: torch.Tensor, pieces: Mapping[int, slice]) -> torch.Tensor:
    ordered = list(pieces.values())
    return tensor[ordered[0].start : ordered[-1].stop] if ordered else tensor[:0]


def copy(source: torch.Tensor, destination: torch.Tensor) -> None:
    if source.data_ptr() != destination.data_ptr():
        destination.copy_(source)


@cache
def _stream(device: torch.device) -> torch.cuda.Stream:
    # A high priority lets communication begin while a long kernel still has blocks to run.
    return torch.cuda.Stream(device, priority=-1)
