"""One rank's part of a program: a flat list of steps in which every integer is known.

The verifier, the evaluator and the accounts all read this form. In it all collectives are one
thing, a `Transfer`: what this rank sends to each member of its group, and receives from each.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch

from host_ir import integers
from host_ir.integers import Int, Variable, evaluate, tabulate
from host_ir.program import (
    AllGather,
    Allocate,
    AllReduce,
    Broadcast,
    Buffer,
    Collective,
    Event,
    Free,
    Gather,
    Instruction,
    Kernel,
    Launch,
    Loop,
    Mesh,
    Operator,
    Program,
    Push,
    Reduce,
    Scatter,
    SendReceive,
    View,
    Wait,
    When,
)


@dataclass(frozen=True)
class Window:
    """A view on one rank."""

    buffer: Buffer
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @property
    def stop(self) -> int:
        """One past the last element that it reaches."""
        if 0 in self.shape:
            return self.offset
        reach = ((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        return self.offset + sum(reach) + 1

    def within(self, base: torch.Tensor) -> torch.Tensor:
        """`base` starts at the buffer's first element."""
        return base.as_strided(self.shape, self.strides, base.storage_offset() + self.offset)


@dataclass(frozen=True, eq=False)
class Pieces:
    """One contiguous run of a buffer's elements for each member of a group."""

    buffer: Buffer
    offsets: np.ndarray
    sizes: np.ndarray

    @cached_property
    def slices(self) -> dict[int, slice]:
        """The runs that are not empty, by member."""
        runs = enumerate(zip(self.offsets.tolist(), self.sizes.tolist(), strict=True))
        return {member: slice(offset, offset + size) for member, (offset, size) in runs if size}

    def only(self, member: int) -> Pieces:
        return replace(self, sizes=self.sizes * (np.arange(len(self.sizes)) == member))

    def repeat(self, member: int) -> Pieces:
        """`member`'s run, for everyone."""
        everyone = np.full(len(self.sizes), member)
        return Pieces(self.buffer, self.offsets[everyone], self.sizes[everyone])

    def divide(self) -> Pieces:
        """A run that is the same for everyone, dealt out in even shares."""
        cuts = np.arange(len(self.sizes) + 1) * self.sizes[0] // len(self.sizes)
        return Pieces(self.buffer, self.offsets + cuts[:-1], np.diff(cuts))


@dataclass(frozen=True)
class Allocation:
    buffer: Buffer
    size: int


@dataclass(frozen=True, eq=False)
class Call:
    """A launch on one rank."""

    kernel: Kernel
    inputs: tuple[Window, ...]
    outputs: tuple[Window, ...]
    arguments: tuple[int, ...]

    @property
    def name(self) -> str:
        return self.kernel.name


@dataclass(frozen=True, eq=False)
class Transfer:
    """A collective on one rank, which is `members[position]`.

    With an `operator`, the pieces of `destination` coincide and what arrives is reduced.
    """

    collective: Collective
    event: Event
    members: tuple[int, ...]
    position: int
    source: Pieces
    destination: Pieces
    operator: Operator | None
    root: int | None
    regular: bool
    """Whether, on every member, the pieces are equally long and lie side by side or coincide."""

    @property
    def name(self) -> str:
        return type(self.collective).__name__

    @cached_property
    def phases(self) -> tuple[Transfer, ...]:
        """The messages that carry it out. In an AllReduce each member reduces one share and hands
        it round, which gives all of them the same bits."""
        if not isinstance(self.collective, AllReduce):
            return (self,)
        shares = self.destination.divide()
        own = shares.repeat(self.position)
        return (
            replace(self, source=self.source.divide(), destination=own),
            replace(self, source=own, destination=shares, operator=None),
        )

    @cached_property
    def bytes_sent(self) -> int:
        """What goes to other ranks."""
        sizes = [phase.source.sizes for phase in self.phases]
        elements = sum(int(each.sum() - each[self.position]) for each in sizes)
        return elements * self.source.buffer.dtype.itemsize


@dataclass(frozen=True, eq=False)
class Stores(Transfer):
    """A `Push` on one rank. Its pieces only count elements, which lie as the windows below say."""

    calls: Mapping[int, Call]
    """By member, for each that gets anything. The output lies in that member's heap."""
    arrivals: Mapping[int, Window]
    """By member, what it stores here."""


Step = Allocation | Free | Call | Transfer | Wait


def unroll(program: Program, rank: int) -> list[Step]:
    return list(_steps(program.body, program.mesh, rank, program.mesh.bindings(rank)))


def window(view: View, bindings: Mapping[Variable, int]) -> Window:
    shape, strides = _integers(view.shape, bindings), _integers(view.strides, bindings)
    offset = 0 if 0 in shape else evaluate(view.offset, bindings)
    return Window(view.buffer, shape, strides, offset)


def sample_ranks(mesh: Mesh) -> list[int]:
    """Every rank of a small mesh. Of a large one the corners, which have the largest and the
    smallest tiles, and the first rank's neighbours."""
    if mesh.size <= 16:
        return list(range(mesh.size))
    axes = list(zip(mesh.shape, _rank_strides(mesh), strict=True))
    corners = itertools.product(*((0, (extent - 1) * stride) for extent, stride in axes))
    return sorted({*map(sum, corners), *(stride for extent, stride in axes if extent > 1)})


def _steps(
    body: Sequence[Instruction], mesh: Mesh, rank: int, bindings: dict[Variable, int]
) -> Iterator[Step]:
    for instruction in body:
        match instruction:
            case Allocate(buffer):
                yield Allocation(buffer, evaluate(buffer.size, bindings))
            case Free():
                yield instruction
            case Launch():
                yield _call(instruction, bindings)
            case Push():
                yield _stores(instruction, mesh, rank, bindings)
            case Collective():
                yield _transfer(instruction, mesh, rank, bindings)
            case Wait(event):
                yield Wait(_event(event, bindings))
            case Loop(index, inner):
                for value in range(index.extent):
                    yield from _steps(inner, mesh, rank, {**bindings, index: value})
            case When(condition, start, stop, inner):
                if start <= evaluate(condition, bindings) < stop:
                    yield from _steps(inner, mesh, rank, bindings)


def _call(launch: Launch, bindings: Mapping[Variable, int]) -> Call:
    return Call(
        launch.kernel,
        tuple(window(view, bindings) for view in launch.inputs),
        tuple(window(view, bindings) for view in launch.outputs),
        _integers(launch.arguments, bindings),
    )


def _stores(push: Push, mesh: Mesh, rank: int, bindings: Mapping[Variable, int]) -> Stores:
    """Each rank starts with the member after it, so that no two store to the same one at once."""
    transfer = _transfer(push, mesh, rank, bindings)
    count = len(transfer.members)
    calls, arrivals = {}, {}
    for member in ((transfer.position + 1 + turn) % count for turn in range(count)):
        theirs = mesh.bindings(transfer.members[member])
        per_peer = {**bindings, **{mesh.peer(x): theirs[mesh.coordinate(x)] for x in push.group}}
        if transfer.source.sizes[member]:
            calls[member] = _call(push.store, per_peer)
        if transfer.destination.sizes[member]:
            arrivals[member] = window(push.destination, per_peer)
    return Stores(**vars(transfer), calls=calls, arrivals=arrivals)


def _transfer(
    collective: Collective, mesh: Mesh, rank: int, bindings: Mapping[Variable, int]
) -> Transfer:
    shape = [mesh.shape[axis] for axis in collective.group]
    count = math.prod(shape)
    peers = dict(zip(collective.group, np.indices(shape).reshape(len(shape), count), strict=True))
    ranks = np.full(count, rank)
    for axis, coordinates in peers.items():
        ranks += (coordinates - bindings[mesh.coordinate(axis)]) * _rank_strides(mesh)[axis]
    members = tuple(ranks.tolist())
    position = members.index(rank)

    def member(value: Int) -> int:
        number = evaluate(value, bindings)
        if not 0 <= number < count:
            raise IndexError(f"{type(collective).__name__} names member {number} of {count}")
        return number

    per_peer = {**bindings, **{mesh.peer(axis): values for axis, values in peers.items()}}
    source, destination = (
        _pieces(view, per_peer, count) for view in (collective.source, collective.destination)
    )
    regular = _regular(collective, mesh, source, destination)
    root = None
    match collective:
        case Broadcast() | Scatter():
            root = member(collective.root)
            source = replace(source, sizes=source.sizes * (position == root))
            destination = destination.only(root)
        case Reduce() | Gather():
            root = member(collective.root)
            source = source.only(root)
            destination = replace(destination, sizes=destination.sizes * (position == root))
        case SendReceive():
            source = source.only(member(collective.send_to))
            destination = destination.only(member(collective.receive_from))
    event, operator = _event(collective.event, bindings), getattr(collective, "operator", None)
    return Transfer(
        collective, event, members, position, source, destination, operator, root, regular
    )


def _pieces(view: View, bindings: Mapping[Variable, Any], count: int) -> Pieces:
    size = math.prod(tabulate(extent, bindings) for extent in view.shape)
    return Pieces(
        view.buffer, np.full(count, tabulate(view.offset, bindings)), np.full(count, size)
    )


def _regular(collective: Collective, mesh: Mesh, source: Pieces, destination: Pieces) -> bool:
    if isinstance(collective, AllReduce | Broadcast | Reduce):
        return True
    gathers = isinstance(collective, AllGather)
    view, pieces = (collective.destination, destination) if gathers else (collective.source, source)
    # Members must come to the same answer, so it cannot rest on where a rank is in the group.
    if integers.variables(view.offset) & {mesh.coordinate(axis) for axis in collective.group}:
        return False
    size = pieces.sizes[0]
    return bool((pieces.sizes == size).all() and (np.diff(pieces.offsets) == size).all())


def _event(event: Event, bindings: Mapping[Variable, int]) -> Event:
    return Event(event.name, evaluate(event.slot, bindings))


def _integers(values: Sequence[Int], bindings: Mapping[Variable, int]) -> tuple[int, ...]:
    return tuple(evaluate(n, bindings) for n in values)


def _rank_strides(mesh: Mesh) -> list[int]:
    return [math.prod(mesh.shape[axis + 1 :]) for axis in range(len(mesh.shape))]
