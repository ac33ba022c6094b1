"""SendReceive, Broadcast and Reduce through torch's symmetric memory, within one host.

In each of them a rank sends one piece, to one member or to all. It puts the piece in its mailbox,
which the others have mapped, and they copy it out. The copies run on the GPU's copy engines and
leave the multiprocessors to the products. Other collectives go through NCCL.
"""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from host_ir.communication.communicator import Messages
from host_ir.communication.network import NetworkCommunicator
from host_ir.program import Broadcast, Reduce, SendReceive
from host_ir.unroll import Step, Transfer

if TYPE_CHECKING:
    from torch._C._distributed_c10d import _SymmetricMemory

MAILBOX_BYTES = 32 << 20
_FILLED, _EMPTIED = 0, 1


class SymmetricCommunicator(NetworkCommunicator):
    def exchange(
        self, transfer: Transfer, device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        if _uses_mailbox(transfer):
            mailboxes = _mailboxes(self.network.group(self.job_ranks(transfer), device), device)
            deliver(mailboxes[1], sends, receives, self.network.timeout)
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
    return MAILBOX_BYTES * sum(len(members) > 1 for members in groups)


def _uses_mailbox(transfer: Transfer) -> bool:
    return isinstance(transfer.collective, SendReceive | Broadcast | Reduce)


@cache
def _mailboxes(
    group: dist.ProcessGroup, device: torch.device
) -> tuple[torch.Tensor, _SymmetricMemory]:
    """This rank's mailbox, which must be kept alive, and the mapping of everyone's."""
    c10d, name = torch._C._distributed_c10d, group.group_name
    # Newer versions of torch look the group up in the first registry, older ones in the second.
    c10d._register_process_group(name, group)
    c10d._SymmetricMemory.set_group_info(name, group.rank(), group.size(), group.get_group_store())
    mailbox = c10d._SymmetricMemory.empty_strided_p2p((MAILBOX_BYTES,), (1,), torch.uint8, device)
    return mailbox, c10d._SymmetricMemory.rendezvous(mailbox, name)
