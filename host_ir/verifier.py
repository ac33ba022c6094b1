"""Checks a program before it runs: on the ranks of `sample_ranks`, so all of a small mesh."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Mapping, Sequence

import numpy as np

from host_ir.contents import Contents
from host_ir.heap import Heap, heap_of
from host_ir.integers import evaluate
from host_ir.overlaps import intersect, meet, runs_of, spans_of, touches
from host_ir.program import Buffer, Event, Free, Program, Wait
from host_ir.unroll import (
    Allocation,
    Call,
    Pieces,
    Step,
    Stores,
    Transfer,
    Window,
    sample_ranks,
    unroll,
    window,
)


class InvalidProgram(Exception):
    """A program that would touch memory it does not own, read garbage, race, leak or hang."""


def verify(program: Program) -> None:
    transfers, heap = {}, heap_of(program)
    for rank in sample_ranks(program.mesh):
        try:
            steps = unroll(program, rank)
            _verify_rank(program, rank, steps, heap)
        except (InvalidProgram, NameError, IndexError) as error:
            raise InvalidProgram(f"{program.name}, rank {rank}: {error}") from None
        transfers[rank] = deque(step for step in steps if isinstance(step, Transfer))
    try:
        _verify_meetings(transfers)
    except InvalidProgram as error:
        raise InvalidProgram(f"{program.name}: {error}") from None


def _verify_rank(program: Program, rank: int, steps: Sequence[Step], heap: Heap) -> None:
    bindings = program.mesh.bindings(rank)
    arguments = {view.buffer: evaluate(view.buffer.size, bindings) for view in program.arguments}
    if len(arguments) != len(program.arguments):
        raise InvalidProgram("two arguments share a buffer")
    machine = _Machine(dict(arguments), heap)
    for view in program.arguments:
        machine.access("the caller", window(view, bindings), writes=False)
    for step in steps:
        machine.run(step)
    for event in machine.in_flight:
        raise InvalidProgram(f"nothing waits for {event.name}")
    for view in program.results:
        machine.returns(window(view, bindings))
    for buffer in machine.sizes.keys() - arguments - {view.buffer for view in program.results}:
        raise InvalidProgram(f"{buffer.name} is never freed")


class _Machine:
    """One rank's live buffers and collectives in flight."""

    def __init__(self, sizes: dict[Buffer, int], heap: Heap) -> None:
        self.sizes = sizes
        self.in_flight: dict[Event, Transfer] = {}
        self._contents: dict[Buffer, Contents] = {}
        """Of the buffers that the program has allocated."""
        self._heap = heap

    def run(self, step: Step) -> None:
        match step:
            case Allocation(buffer, size):
                if buffer in self.sizes:
                    raise InvalidProgram(f"{buffer.name} is allocated twice")
                if size < 0:
                    raise InvalidProgram(f"{buffer.name} has {size} elements")
                self.sizes[buffer], self._contents[buffer] = size, Contents(size)
            case Free(buffer):
                self._within("free", buffer, 0, 0)
                for transfer, _ in (*self._owners(buffer, True), *self._pushed(buffer, True)):
                    raise _race("free", "frees", buffer, transfer)
                del self.sizes[buffer]
                self._contents.pop(buffer, None)
            case Call():
                for view in step.inputs:
                    self.access(step.name, view, writes=False)
                for view in step.outputs:
                    self.access(step.name, view, writes=True)
            case Transfer():
                self._start(step)
            case Wait(event):
                if self.in_flight.pop(event, None) is None:
                    raise InvalidProgram(f"a wait for {event.name}, which is not in flight")

    def access(self, user: str, view: Window, writes: bool) -> None:
        if len(view.shape) != len(view.strides) or min(view.shape + view.strides, default=0) < 0:
            raise InvalidProgram(
                f"{user} views {view.buffer.name} with shape {view.shape}, strides {view.strides}"
            )
        self._within(user, view.buffer, view.offset, view.stop)
        for transfer, pieces in self._owners(view.buffer, writes):
            if touches(view, pieces):
                raise _race(user, "writes" if writes else "reads", view.buffer, transfer)
        self._track(user, view, writes)

    def returns(self, view: Window) -> None:
        """A result may be blank, as that of a Reduce is on all but its root."""
        if view.buffer in self._contents and self._contents[view.buffer].is_blank:
            del self._contents[view.buffer]
        self.access("a result", view, writes=False)

    def _track(self, user: str, view: Window, writes: bool) -> None:
        for stores, owned in self._pushed(view.buffer, writes):
            if intersect(view, owned):
                raise _race(user, "writes" if writes else "reads", view.buffer, stores)
        contents = self._contents.get(view.buffer)
        if contents and writes:
            contents.write(view)
        elif contents and not contents.holds(view):
            raise InvalidProgram(
                f"{user} reads elements of {view.buffer.name} that are not written yet"
            )

    def _start(self, transfer: Transfer) -> None:
        name, group = transfer.name, transfer.collective.group
        if list(group) != sorted(set(group)):
            raise InvalidProgram(f"{name}'s group {group} is not ascending")
        if transfer.event in self.in_flight:
            raise InvalidProgram(f"{name} signals {transfer.event.name}, which is still in flight")
        if transfer.source.buffer.dtype != transfer.destination.buffer.dtype:
            raise InvalidProgram(f"{name}'s source and destination differ in dtype")
        if isinstance(transfer, Stores):
            self._start_stores(transfer)
        else:
            self._start_messages(transfer)
        self.in_flight[transfer.event] = transfer

    def _start_stores(self, stores: Stores) -> None:
        buffer = stores.destination.buffer
        if buffer not in self._heap.offsets or buffer is stores.source.buffer:
            raise InvalidProgram(f"peers cannot store to {buffer.name}: it must be a temporary")
        for call in stores.calls.values():
            self.access(stores.name, call.inputs[0], writes=False)
        for view in stores.arrivals.values():
            self.access(stores.name, view, writes=True)
        if any(itertools.starmap(intersect, itertools.combinations(stores.arrivals.values(), 2))):
            raise InvalidProgram(f"{stores.name}'s pieces of {buffer.name} overlap")

    def _start_messages(self, transfer: Transfer) -> None:
        name = transfer.name
        for pieces, writes in ((transfer.source, False), (transfer.destination, True)):
            if pieces.sizes.min() < 0:
                raise InvalidProgram(f"{name} views a negative extent of {pieces.buffer.name}")
            starts, stops = runs_of(pieces)
            self._within(name, pieces.buffer, starts.min(initial=0), stops.max(initial=0))
            for other, owned in self._owners(pieces.buffer, writes):
                if meet(pieces, owned).any():
                    raise _race(name, "writes" if writes else "reads", pieces.buffer, other)
            for start, stop in spans_of(starts, stops):
                self._track(name, Window(pieces.buffer, (stop - start,), (1,), start), writes)
        _verify_overlap(transfer)

    def _within(self, user: str, buffer: Buffer, start: int, stop: int) -> None:
        if buffer not in self.sizes:
            raise InvalidProgram(f"{user} uses {buffer.name}, which is not allocated")
        if start < 0 or stop > self.sizes[buffer]:
            raise InvalidProgram(
                f"{user} reaches elements {start}:{stop} of {buffer.name}, "
                f"which has {self.sizes[buffer]}"
            )

    def _owners(self, buffer: Buffer, writes: bool) -> list[tuple[Transfer, Pieces]]:
        """The parts of `buffer` that collectives in flight forbid to be read, or written."""
        return [
            (transfer, pieces)
            for transfer in self.in_flight.values()
            for pieces in (transfer.destination, transfer.source)[: 1 + writes]
            if pieces.buffer is buffer and not isinstance(transfer, Stores)
        ]

    def _pushed(self, buffer: Buffer, writes: bool) -> list[tuple[Transfer, Window]]:
        """The same for pushes, whose parts are strided."""
        found: list[tuple[Transfer, Window]] = []
        for stores in self.in_flight.values():
            if isinstance(stores, Stores):
                read = [call.inputs[0] for call in stores.calls.values() if writes]
                views = (*stores.arrivals.values(), *read)
                found += [(stores, view) for view in views if view.buffer is buffer]
        return found


def _race(user: str, verb: str, buffer: Buffer, owner: Transfer) -> InvalidProgram:
    return InvalidProgram(
        f"{user} {verb} {buffer.name} before the wait for {owner.name} {owner.event.name}"
    )


def _verify_overlap(transfer: Transfer) -> None:
    """What arrives may overwrite nothing, but for a rank's own piece, which may stay in place."""
    source, destination, position = transfer.source, transfer.destination, transfer.position
    starts, stops = runs_of(destination)
    order = np.argsort(starts)
    if transfer.operator is None and (stops[order][:-1] > starts[order][1:]).any():
        raise InvalidProgram(f"{transfer.name}'s pieces of {destination.buffer.name} overlap")
    if source.buffer is destination.buffer:
        in_place = (destination.offsets == source.offsets[position]) & (source.sizes[position] > 0)
        if transfer.operator is None:
            in_place &= np.arange(len(in_place)) == position
        if (meet(destination, source) & ~in_place).any():
            raise InvalidProgram(f"{transfer.name} overwrites its source {source.buffer.name}")


def _verify_meetings(queues: Mapping[int, deque[Transfer]]) -> None:
    """Plays the communication streams: a collective runs once it is next on all its members."""
    while any(queues.values()):
        progressed = False
        for queue in queues.values():
            if queue and (meeting := _meeting(queue[0], queues)):
                _verify_meeting(meeting)
                for rank in meeting:
                    queues[rank].popleft()
                progressed = True
        if not progressed:
            states = (
                f"rank {rank} is in {queue[0].name} {queue[0].event.name}"
                if queue
                else f"rank {rank} has finished"
                for rank, queue in queues.items()
            )
            raise InvalidProgram("the ranks' collectives do not meet: " + ", ".join(states))


def _meeting(transfer: Transfer, queues: Mapping[int, deque[Transfer]]) -> dict[int, Transfer]:
    ranks = sorted(queues.keys() & transfer.members)
    if all(queues[rank] and queues[rank][0].members == transfer.members for rank in ranks):
        return {rank: queues[rank][0] for rank in ranks}
    return {}


def _verify_meeting(meeting: Mapping[int, Transfer]) -> None:
    kinds = {
        rank: f"{each.name}({each.source.buffer.dtype}, {each.operator}, root {each.root})"
        for rank, each in meeting.items()
    }
    for sender, sent in meeting.items():
        for receiver, received in meeting.items():
            if kinds[sender] != kinds[receiver]:
                raise InvalidProgram(
                    f"rank {sender}'s {kinds[sender]} meets rank {receiver}'s {kinds[receiver]}"
                )
            size = sent.source.sizes[received.position]
            expected = received.destination.sizes[sent.position]
            if size != expected:
                raise InvalidProgram(
                    f"in {sent.name} {sent.event.name}, rank {sender} sends {size} elements "
                    f"to rank {receiver}, which expects {expected}"
                )
            if size and isinstance(sent, Stores) and isinstance(received, Stores):
                (stored,) = sent.calls[received.position].outputs
                if stored != received.arrivals[sent.position]:
                    raise InvalidProgram(
                        f"in {sent.name} {sent.event.name}, rank {sender} stores to other "
                        f"elements than rank {receiver} expects"
                    )
