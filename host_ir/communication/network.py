"""Gloo and NCCL groups among any of a job's ranks.

They are built straight on the job's store. `torch.distributed.new_group` would need every rank of
the job to call it, or else names that differ between ranks that have made different groups.
"""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
import torch.distributed as dist

from host_ir.communication.communicator import Communicator, Messages, Transport, copy, is_native
from host_ir.program import AllGather, AllReduce, Broadcast, Mesh, Reduce, ReduceScatter
from host_ir.unroll import Transfer

Result = TypeVar("Result")


class RankLost(ConnectionError):
    """Another rank closed its connections, or gave no answer in time."""

    def __init__(self, rank: int, timed_out: bool) -> None:
        super().__init__(f"rank {rank} {'gave no answer in time' if timed_out else 'is gone'}")
        self.rank, self.timed_out = rank, timed_out


class Network:
    """One rank's connections. Ranks are numbered as in the job, whatever the mesh."""

    waits: ClassVar[dict[int, tuple[float, int]]] = {}
    """By thread: since what monotonic time, and on which rank, it is blocked or has failed."""

    def __init__(self, store: dist.Store, rank: int, timeout: float) -> None:
        self.rank = rank
        self.timeout = timeout
        self._store = store
        self._timeout = timedelta(seconds=timeout)
        self._groups: dict[tuple[tuple[int, ...], torch.device], dist.ProcessGroup] = {}

    def group(self, ranks: tuple[int, ...], device: torch.device) -> dist.ProcessGroup:
        """The group of `ranks`, in that order. The first call waits for all of them."""
        if (ranks, device) not in self._groups:
            self._groups[ranks, device] = self._connect(ranks, device)
        return self._groups[ranks, device]

    def exchange(
        self, ranks: tuple[int, ...], device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        """Moves bytes, so that every dtype can travel.

        On a GPU the current stream waits, and the caller keeps the tensors until that is over.
        """
        group = self.group(ranks, device)
        posts: list[tuple[Any, int, torch.Tensor]] = [
            (group.recv, *message) for message in receives.items()
        ]
        posts += [(group.send, *message) for message in sends.items()]
        if device.type == "cpu":
            works = [
                (ranks[peer], self.await_rank(ranks[peer], partial(post, [_raw(tensor)], peer, 0)))
                for post, peer, tensor in posts
            ]
            for rank, work in works:
                self.await_rank(rank, partial(work.wait, self._timeout))
        elif posts:
            # Outside one NCCL group call, two ranks that both send first would deadlock.
            # `alltoall` would post empty messages to the other ranks, which may not be here.
            group._start_coalescing(device)
            for post, peer, tensor in posts:
                post([_raw(tensor)], peer, 0)
            group._end_coalescing(device).wait()

    def await_rank(self, rank: int, wait: Callable[[], Result]) -> Result:
        """Calls `wait`, which blocks on `rank` and fails if that rank is gone."""
        thread, since = threading.get_ident(), time.monotonic()
        self.waits[thread] = since, rank
        try:
            result = wait()
        except RuntimeError as error:
            raise RankLost(rank, time.monotonic() - since > 0.9 * self.timeout) from error
        del self.waits[thread]
        return result

    def share(self, name: str, text: str, ranks: Sequence[int]) -> list[str]:
        """What each of `ranks` says under this name, through the store."""
        self._store.set(f"{name}/{self.rank}", text)
        for rank in ranks:
            self.await_rank(rank, partial(self._await_key, f"{name}/{rank}"))
        return [said.decode() for said in self._store.multi_get([f"{name}/{r}" for r in ranks])]

    def _await_key(self, key: str) -> None:
        """Polls, since `Store.wait` would lock other threads out of the store."""
        deadline = time.monotonic() + self.timeout
        while not self._store.check([key]):
            if time.monotonic() > deadline:
                raise RuntimeError(f"no {key} in the store")
            time.sleep(0.005)

    def close(self) -> None:
        while self._groups:
            self._groups.popitem()[1].shutdown()

    def _connect(self, ranks: tuple[int, ...], device: torch.device) -> dist.ProcessGroup:
        name = f"host_ir_{device.type}_{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
        # The backend needs its prefix to itself: NCCL's keys are bare numbers, as ranks are.
        store = dist.PrefixStore(name, self._store)
        self.share(f"arrived/{name}", "here", ranks)
        position, size = ranks.index(self.rank), len(ranks)
        backend: torch._C._distributed_c10d.Backend
        if device.type == "cpu":
            kind = dist.ProcessGroup.BackendType.GLOO
            backend = dist.ProcessGroupGloo(store, position, size, self._timeout)
        else:
            kind = dist.ProcessGroup.BackendType.NCCL
            options = dist.ProcessGroupNCCL.Options(is_high_priority_stream=True)
            options._timeout = self._timeout
            backend = dist.ProcessGroupNCCL(store, position, size, options)
        group = dist.ProcessGroup(store, position, size)
        group._set_default_backend(kind)
        group._register_backend(torch.device(device.type), kind, backend)
        group._set_group_name(name)  # type: ignore[arg-type]
        if device.type == "cuda":
            # NCCL connects in a group's first call, which all members must therefore make.
            group.allreduce([torch.zeros(1, device=device)]).wait()
        return group


class NetworkCommunicator(Communicator):
    """A mesh whose ranks, in row-major order, are the job's `ranks`.

    All messages go through the group of the whole mesh. Only NCCL's own collectives open others.
    """

    def __init__(
        self,
        mesh: Mesh,
        network: Network,
        ranks: Sequence[int],
        transport: Transport,
        hosts: Sequence[int] = (),
    ) -> None:
        super().__init__(mesh, ranks.index(network.rank), transport, hosts)
        self.network = network
        self.ranks = tuple(ranks)
        self._greeted: set[tuple[int, ...]] = set()

    def job_ranks(self, transfer: Transfer) -> tuple[int, ...]:
        return tuple(self.ranks[member] for member in transfer.members)

    def connect(self, transfers: Sequence[Transfer], device: torch.device) -> None:
        """NCCL allocates at a first use, and cannot take what torch's allocator has cached."""
        self.network.group(self.ranks, device)
        for transfer in transfers:
            if is_native(transfer, self.transport):
                self.network.group(self.job_ranks(transfer), device)
            elif (members := tuple(transfer.members)) not in self._greeted:
                self._greeted.add(members)
                others = [member for member in members if member != self.rank]
                sent, received = torch.zeros(2, len(others), 1, dtype=torch.uint8, device=device)
                greetings = (dict(zip(others, each, strict=True)) for each in (sent, received))
                self.network.exchange(self.ranks, device, *greetings)

    def exchange(
        self, transfer: Transfer, device: torch.device, sends: Messages, receives: Messages
    ) -> None:
        sends, receives = (
            {transfer.members[position]: tensor for position, tensor in each.items()}
            for each in (sends, receives)
        )
        self.network.exchange(self.ranks, device, sends, receives)

    def run_native(self, transfer: Transfer, source: torch.Tensor, result: torch.Tensor) -> None:
        group = self.network.group(self.job_ranks(transfer), source.device)
        if isinstance(transfer.collective, AllGather):
            work = group._allgather_base(_raw(result), _raw(source))
        elif isinstance(transfer.collective, ReduceScatter):
            work = group._reduce_scatter_base(result, source, dist.ReduceScatterOptions())
        else:
            # The other three work in place, and Reduce only reads on all but its root.
            if len(source) and len(result):
                copy(source, result)
            tensor = result if len(result) else source
            match transfer.collective:
                case AllReduce():
                    work = group.allreduce([tensor])
                case Broadcast():
                    work = group.broadcast(_raw(tensor), transfer.root or 0)
                case Reduce():
                    work = group.reduce(tensor, transfer.root or 0)
        work.wait()


def _raw(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.view(torch.uint8)
