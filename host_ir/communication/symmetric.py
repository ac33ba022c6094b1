"""Collectives through torch's symmetric memory, within one host. The others go through NCCL.

In a Push, kernels store straight into the other ranks' heaps.

In SendReceive, Broadcast and Reduce a rank sends one piece, to one member or to all. It puts the
piece in its mailbox, which the others have mapped, and they copy it out. Those copies run on the
GPU's copy engines and leave the multiprocessors to the products.

Torch's signals release, and its waits acquire, at the scope of the system. A wait that times out
traps.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from host_ir.communication.communicator import Messages, beside_compute
from host_ir.communication.network import Network, NetworkCommunicator
from host_ir.program import Broadcast, Reduce, SendReceive
from host_ir.unroll import Step, Stores, Transfer

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _SymmetricMemory

MAILBOX_BYTES = 32 << 20
_SMALLEST_HEAP = 2 << 20
_FILLED, _EMPTIED = 0, 1

_mappings = Counter[tuple[int, ...]]()
"""Those of this process, by their ranks."""


@dataclass(frozen=True, eq=False)
class _Mapped:
    own: torch.Tensor
    """It must be kept alive."""
    everyones: _SymmetricMemory


class SymmetricCommunicator(NetworkCommunicator):
    _mapped: _Mapped | None = None
    _captured: frozenset[_Mapped] = frozenset()
    """The heaps that a user's CUDA graph may replay on, which are never given up."""
    _stream: torch.cuda.Stream | None = None
    """That of the last program that used the heap."""

    def connect(self, transfers: Sequence[Transfer], device: torch.device) -> None:
        """Groups with nothing to send map their mailboxes too: see `count_mapping`."""
        super().connect(transfers, device)
        for transfer in filter(_uses_mailbox, transfers):
            _mailboxes(self.network, self.job_ranks(transfer), device)

    def reserve(self, nbytes: int, device: torch.device) -> None:
        """All programs share one heap, which holds nothing between their calls."""
        if not self._heaps or len(self._heaps[0]) < nbytes:
            self._grow(max(nbytes, _SMALLEST_HEAP), device)
        if torch.cuda.is_current_stream_capturing():
            assert self._mapped is not None
            self._captured |= {self._mapped}
            return
        earlier, self._stream = self._stream, torch.cuda.current_stream(device)
        if earlier is not None and earlier != self._stream:
            self._stream.wait_stream(earlier)

    def _grow(self, nbytes: int, device: torch.device) -> None:
        torch.cuda.synchronize(device)
        self._mapped, self._heaps = None, ()
        # This memory does not come from torch's allocator, which may be keeping all that is free.
        torch.cuda.empty_cache()
        self._mapped = _map(self.network, self.ranks, device, nbytes)
        get = self._mapped.everyones.get_buffer
        self._heaps = [get(rank, (nbytes,), torch.uint8) for rank in range(len(self.ranks))]

    def push(
        self, stores: Stores, work: Callable[[], None], device: torch.device
    ) -> Callable[[], None]:
        """All the mesh's ranks take part in the signals, which are then one kernel a round."""
        assert self._mapped is not None
        barrier, milliseconds = self._mapped.everyones.barrier, int(self.network.timeout * 1000)

        def between_signals() -> None:
            barrier(_EMPTIED, milliseconds)
            work()
            barrier(_FILLED, milliseconds)

        self.bytes_sent += stores.bytes_sent
        return beside_compute(between_signals, device)

    def exchange(
        self, transfer: Transfer, device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        if _uses_mailbox(transfer):
            mailboxes = _mailboxes(self.network, self.job_ranks(transfer), device)
            deliver(mailboxes.everyones, sends, receives, self.network.timeout)
        else:
            super().exchange(transfer, device, sends, receives)


def deliver(
    mailboxes: _SymmetricMemory, sends: Messages, receives: Messages, timeout: float
) -> None:
    """Passes the one tensor in `sends` through this rank's mailbox, a mailboxful at a time."""
    capacity = mailboxes.buffer_size
    milliseconds = int(timeout * 1000)
    outgoing = next(iter(sends.values())).view(torch.uint8).split(capacity) if sends else ()
    incoming = {peer: each.view(torch.uint8).split(capacity) for peer, each in receives.items()}
    for turn in range(max(map(len, [outgoing, *incoming.values()]))):
        readers = list(sends) if turn < len(outgoing) else []
        if readers:
            part = outgoing[turn]
            mailboxes.get_buffer(mailboxes.rank, part.shape, torch.uint8).copy_(part)
        for peer in readers:
            mailboxes.put_signal(peer, _FILLED, milliseconds)
        for peer, parts in incoming.items():
            if turn < len(parts):
                mailboxes.wait_signal(peer, _FILLED, milliseconds)
                parts[turn].copy_(mailboxes.get_buffer(peer, parts[turn].shape, torch.uint8))
                mailboxes.put_signal(peer, _EMPTIED, milliseconds)
        for peer in readers:
            mailboxes.wait_signal(peer, _EMPTIED, milliseconds)


def mailbox_bytes(steps: Iterable[Step]) -> int:
    """The symmetric memory that a rank's steps need: one mailbox for each group."""
    groups = {step.members for step in steps if isinstance(step, Transfer) and _uses_mailbox(step)}
    return MAILBOX_BYTES * len(groups)


def _uses_mailbox(transfer: Transfer) -> bool:
    is_one_piece = isinstance(transfer.collective, SendReceive | Broadcast | Reduce)
    return is_one_piece and len(transfer.members) > 1


@cache
def _mailboxes(network: Network, ranks: tuple[int, ...], device: torch.device) -> _Mapped:
    return _map(network, ranks, device, MAILBOX_BYTES)


def _map(network: Network, ranks: tuple[int, ...], device: torch.device, nbytes: int) -> _Mapped:
    group, memory = network.group(ranks, device), torch._C._distributed_c10d._SymmetricMemory
    count_mapping(network, ranks)
    own = memory.empty_strided_p2p((nbytes,), (1,), torch.uint8, device)
    return _Mapped(own, memory.rendezvous(own, _registered_name(group)))


def count_mapping(network: Network, ranks: tuple[int, ...]) -> None:
    """Torch names a mapping by the number of all the earlier ones of its process. Ranks that differ
    in that would wait for each other until the timeout."""
    name = f"mappings/{'-'.join(map(str, ranks))}/{_mappings[ranks]}"
    counts = network.share(name, str(_mappings.total()), ranks)
    _mappings[ranks] += 1
    if len(set(counts)) > 1:
        raise RuntimeError(
            f"ranks {list(ranks)} cannot map symmetric memory, as some have used it with other "
            'ranks before: use transport="symmetric" only on meshes of the same ranks'
        )


@cache
def _registered_name(group: dist.ProcessGroup) -> str:
    """Newer versions of torch look a group up in the first registry, older ones in the second."""
    c10d, name = torch._C._distributed_c10d, group.group_name
    c10d._register_process_group(name, group)
    c10d._SymmetricMemory.set_group_info(name, group.rank(), group.size(), group.get_group_store())
    return name
