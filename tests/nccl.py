"""A model of how NCCL matches the ranks' calls, which neither Gloo nor simulated ranks reach.

A call is one collective, or a group of messages. Each of those is a meeting, which takes place once
it is in the current call of all its parties. A rank goes on when its call has no meeting left.
Symmetric memory's mappings, mailboxes and pushes are meetings too.
"""

import itertools
from collections import deque
from functools import cache
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import torch

from host_ir import Network, NetworkCommunicator, SymmetricCommunicator
from host_ir.communication import symmetric
from host_ir.unroll import Stores, Transfer, unroll


class Meeting(NamedTuple):
    name: str
    group: tuple[int, ...]
    parties: tuple[int, ...]
    nbytes: int = 0
    root: int | None = None


def assert_calls_match(program, transport="nccl"):
    queues = [_calls_of(program, rank, transport) for rank in range(program.mesh.size)]
    while any(queues):
        current = [queue[0] if queue else set() for queue in queues]
        ready = {x for x in set().union(*current) if all(x in current[i] for i in x.parties)}
        assert ready, f"{program.name} hangs on NCCL, with its ranks at {current}"
        for queue, call in zip(queues, current, strict=True):
            call -= ready
            if queue and not call:
                queue.popleft()


def _calls_of(program, rank, transport):
    network, everyone = _Network(rank), tuple(range(program.mesh.size))
    kind = SymmetricCommunicator if transport == "symmetric" else NetworkCommunicator
    communicator = kind(program.mesh, network, everyone, transport)
    transfers = [step for step in unroll(program, rank) if isinstance(step, Transfer)]
    with mock.patch.multiple(symmetric, _mailboxes=cache(_Network.map), deliver=_Group.deliver):
        communicator.connect(transfers, torch.device("cpu"))
        for each in transfers:
            if isinstance(each, Stores):
                network.calls.append({Meeting("push", everyone, everyone)})
            else:
                communicator.start(each, _buffer(each.source), _buffer(each.destination))
    network.map(everyone, torch.device("cpu"))  # As a later program would, for its heap.
    return network.calls


def _buffer(pieces):
    size = max((piece.stop for piece in pieces.slices.values()), default=0)
    return torch.empty(size, dtype=pieces.buffer.dtype)


class _Network(Network):
    def __init__(self, rank):
        super().__init__(torch.distributed.HashStore(), rank, timeout=1)
        self.calls = deque()
        self._mappings = itertools.count()

    def map(self, ranks, device):
        """Torch names a mapping by the number of the process's earlier ones."""
        group = self.group(ranks, device)
        self.calls.append({Meeting(f"mapping {next(self._mappings)}", ranks, ranks)})
        return SimpleNamespace(everyones=group)

    def group(self, ranks, device):
        return super().group(ranks, torch.device("cuda"))

    def exchange(self, ranks, device, sends, receives):
        super().exchange(ranks, torch.device("cuda"), sends, receives)

    def _connect(self, ranks, device):
        self.calls.append({Meeting("connect", ranks, ranks)})
        return _Group(ranks, self.rank, self.calls)


class _Group:
    """Notes the calls that a ProcessGroup would get. It is its own `Work`, too."""

    def __init__(self, ranks, rank, calls):
        self._ranks, self._rank, self._calls = ranks, rank, calls
        self._messages = None

    def wait(self):
        pass

    def _start_coalescing(self, device):
        self._messages = set()

    def send(self, tensors, peer, tag):
        self._post((self._rank, self._ranks[peer]), *tensors)

    def recv(self, tensors, peer, tag):
        self._post((self._ranks[peer], self._rank), *tensors)

    def _end_coalescing(self, device):
        self._calls.append(self._messages)
        self._messages = None
        return self

    def deliver(self, sends, receives, timeout):
        messages = [((self._rank, self._ranks[peer]), x) for peer, x in sends.items()]
        messages += [((self._ranks[peer], self._rank), x) for peer, x in receives.items()]
        if messages:
            self._calls.append({Meeting("mail", self._ranks, at, x.nbytes) for at, x in messages})

    def _allgather_base(self, result, source):
        assert result.nbytes == len(self._ranks) * source.nbytes
        return self._collective("all-gather", source)

    def _reduce_scatter_base(self, result, source, options):
        assert source.nbytes == len(self._ranks) * result.nbytes
        return self._collective("reduce-scatter", source)

    def allreduce(self, tensors):
        return self._collective("all-reduce", *tensors)

    def broadcast(self, tensor, root):
        return self._collective("broadcast", tensor, root)

    def reduce(self, tensor, root):
        return self._collective("reduce", tensor, root)

    def _post(self, parties, tensor):
        self._messages.add(Meeting("message", self._ranks, parties, tensor.nbytes))

    def _collective(self, name, tensor, root=None):
        self._calls.append({Meeting(name, self._ranks, self._ranks, tensor.nbytes, root)})
        return self
