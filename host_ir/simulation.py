"""All the ranks of a program, stepped in one process."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

import torch

from host_ir.communication.communicator import Communicator
from host_ir.communication.reduction import reduce_rows
from host_ir.evaluator import Evaluator
from host_ir.heap import heap_of
from host_ir.program import Event, Mesh, Program, Wait
from host_ir.unroll import Allocation, Stores, Transfer


@dataclass(frozen=True)
class _Shared:
    """By all the ranks."""

    heaps: Sequence[torch.Tensor]
    mail: dict[tuple[int, int], list[torch.Tensor]] = field(
        default_factory=lambda: defaultdict(list)
    )
    """All messages so far, by sender and receiver."""
    pushes: dict[int, list[Callable[[], None]]] = field(default_factory=lambda: defaultdict(list))
    """For each Push so far, the stores of the ranks that have signalled. Each runs only once."""


@dataclass(frozen=True)
class Simulation:
    """What each rank returned, and sent to others."""

    results: list[list[torch.Tensor]]
    bytes_sent: list[int]


def simulate(
    program: Program,
    arguments: Sequence[Sequence[torch.Tensor]],
    device: torch.device | str = "cpu",
) -> Simulation:
    """Runs `program` on each rank's `arguments`.

    Fresh buffers are poisoned and messages arrive as late as they may, so that a missing write or
    wait shows in the results.
    """
    if len(arguments) != program.mesh.size:
        raise ValueError(f"arguments for {len(arguments)} ranks, on a mesh of {program.mesh.size}")
    size = program.mesh.size, heap_of(program).nbytes
    shared = _Shared(torch.empty(size, dtype=torch.uint8, device=device).unbind())
    ranks = [_Rank(program.mesh, rank, shared) for rank in range(program.mesh.size)]
    running = [rank.run(program, list(arguments[rank.rank]), device) for rank in ranks]
    while running:
        before = sum(rank.progress for rank in ranks)
        running = [each for each in running if next(each, False)]
        if running and sum(rank.progress for rank in ranks) == before:
            raise RuntimeError(f"{program.name} hangs: every rank that is left waits for another")
    return Simulation([rank.results for rank in ranks], [rank.bytes_sent for rank in ranks])


class _Rank(Communicator):
    """Posts what it sends, and collects what it is sent when it waits."""

    def __init__(self, mesh: Mesh, rank: int, shared: _Shared) -> None:
        super().__init__(mesh, rank)
        self.progress = 0
        self.results: list[torch.Tensor] = []
        self._mail, self._heaps, self._pushes = shared.mail, shared.heaps, shared.pushes
        self._expected: dict[int, int] = defaultdict(int)
        self._tickets: dict[Event, dict[int, int]] = {}
        self._push_numbers = itertools.count()
        self._pushing: dict[Event, int] = {}

    def run(
        self, program: Program, arguments: list[torch.Tensor], device: torch.device | str
    ) -> Iterator[bool]:
        """Yields whenever it has to wait for another rank."""
        evaluator = Evaluator(program, self, device)
        frame = evaluator.enter(evaluator.conform(arguments))
        for step, action in zip(evaluator.steps, evaluator.actions, strict=True):
            while isinstance(step, Wait) and not self._arrived(step.event):
                yield True
            action(frame)
            self.progress += 1
            if isinstance(step, Allocation):
                _poison(frame[step.buffer])
        self.results = evaluator.leave(frame)

    def start(
        self, transfer: Transfer, source: torch.Tensor, destination: torch.Tensor
    ) -> Callable[[], None]:
        self.bytes_sent += transfer.bytes_sent
        for member, piece in transfer.source.slices.items():
            self._mail[self.rank, transfer.members[member]].append(source[piece].clone())
        tickets = self._tickets[transfer.event] = {}
        for member, piece in transfer.destination.slices.items():
            _poison(destination[piece])
            sender = transfer.members[member]
            tickets[sender] = self._expected[sender]
            self._expected[sender] += 1

        def wait() -> None:
            messages = [self._mail[sender, self.rank][n] for sender, n in tickets.items()]
            pieces = [destination[piece] for piece in transfer.destination.slices.values()]
            if transfer.operator and pieces:
                reduce_rows(torch.stack(messages), transfer.operator, pieces[0])
            else:
                for piece, message in zip(pieces, messages, strict=True):
                    piece.copy_(message.view(piece.shape))

        return wait

    def push(
        self, stores: Stores, work: Callable[[], None], device: torch.device
    ) -> Callable[[], None]:
        self.bytes_sent += stores.bytes_sent
        number = self._pushing[stores.event] = next(self._push_numbers)
        self._pushes[number].append(cache(work))

        def wait() -> None:
            for each in self._pushes[self._pushing.pop(stores.event)]:
                each()

        return wait

    def _arrived(self, event: Event) -> bool:
        if event in self._pushing:
            return len(self._pushes[self._pushing[event]]) == self.mesh.size
        tickets = self._tickets[event].items()
        return all(ticket < len(self._mail[sender, self.rank]) for sender, ticket in tickets)


def _poison(tensor: torch.Tensor) -> None:
    """NaN in every floating type, a huge integer, or True."""
    if tensor.dtype.is_floating_point or tensor.dtype.is_complex:
        tensor.fill_(torch.nan)
    else:
        flat = tensor.as_strided([tensor.numel()], [1])
        flat.view(torch.uint8).fill_(1 if tensor.dtype == torch.bool else 0x7F)
