"""A resharding as a collective, with the copies that make its messages contiguous.

A message is the box in which one rank's source tile meets another's target tile. Where the boxes
of a tile lie contiguously already, the collective uses the tile's own memory.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from fuser_dist.lower.views import Order, first, is_dense, narrowed, product, substituted
from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.sharding import Span, span_of
from host_ir import program as host
from host_ir.integers import Int, Variable, bounds, substitute, variables
from host_ir.program import Buffer, Event, Instruction, Launch, Mesh, View

Copy = Callable[[View, View], Launch]
"""From a source to a destination."""

_REDUCTIONS = (Kind.REDUCE_SCATTER, Kind.ALL_REDUCE, Kind.REDUCE)
_WHOLE_TILES = (Kind.BROADCAST, Kind.SEND_RECEIVE, Kind.REDUCE, Kind.ALL_REDUCE)


def wire_order(step: Reshard, preferred: Order) -> list[int]:
    """The order of a message's dimensions: `preferred`, with the gathered or scattered one
    outermost. The innermost stays, since a kernel on either side reads along it."""
    shape = step.source.shape
    order = list(range(len(shape)) if step.kind is Kind.REDUCE_SCATTER else preferred)
    if step.kind in _WHOLE_TILES:
        return order
    cuts = (
        {side.dim for side in step.sides if side.cuts_source},
        {side.dim for side in step.sides if side.cuts_target},
    )
    outer = [dim for dim in order if shape[dim] > 1][:-1]
    cut = next((dim for dim in outer if {dim} in cuts), None)
    return sorted(order, key=lambda dim: dim != cut)


def part(step: Reshard, view: View, of_source: bool) -> View:
    """For a step within a rank, what the larger of its two tiles has in common with the other."""
    return _End(step, view, of_source, {}).box


def communicate(
    step: Reshard, source: View, target: View, order: Order, mesh: Mesh, event: Event, copy: Copy
) -> list[Instruction]:
    group, peers = _peers(step, mesh)
    kind, operator = step.kind, step.source.operator
    sent, packing = _End(step, source, True, peers if kind is not Kind.ALL_GATHER else {}).wire(
        order, copy
    )
    received, unpacking = _End(step, target, False, {} if kind in _REDUCTIONS else peers).wire(
        order, copy
    )
    views = group, sent, received, event
    loop = step.source.loop or step.target.loop
    panel, here = loop.position if loop else 0, step.group[0].variable
    collective: host.Collective
    match kind:
        case Kind.ALL_GATHER:
            collective = host.AllGather(*views)
        case Kind.ALL_TO_ALL:
            collective = host.AllToAll(*views)
        case Kind.REDUCE_SCATTER:
            collective = host.ReduceScatter(*views, operator)
        case Kind.ALL_REDUCE:
            collective = host.AllReduce(*views, operator)
        case Kind.BROADCAST:
            collective = host.Broadcast(*views, panel)
        case Kind.REDUCE:
            collective = host.Reduce(*views, panel, operator)
            unpacking = [host.When(panel - here, 0, 1, (each,)) for each in unpacking]
        case _:
            assert loop is not None
            behind = (here + loop.size - loop.variable) % loop.size
            pair = (panel, behind) if step.source.partial else (behind, panel)
            collective = host.SendReceive(*views, *pair)
    return [*packing, collective, host.Wait(event), *unpacking]


def push(
    step: Reshard, source: View, target: View, mesh: Mesh, event: Event, copy: Copy
) -> list[Instruction]:
    """An all-to-all as one copy for each peer, from this rank's tile straight into the peer's."""
    group, peers = _peers(step, mesh)
    sent, received = _End(step, source, True, peers).box, _End(step, target, False, peers).box
    theirs = substituted(received, peers | {peer: own for own, peer in peers.items()})
    return [host.Push(group, sent, received, event, copy(sent, theirs)), host.Wait(event)]


def _peers(step: Reshard, mesh: Mesh) -> tuple[tuple[int, ...], dict[Variable, Variable]]:
    """The axes of a step's group, and for each of a rank's coordinates on them, the peer's."""
    group = tuple(axis.number for axis in step.group if axis.number is not None)
    return group, {mesh.coordinate(axis): mesh.peer(axis) for axis in group}


def _runs(pair: tuple[View, View], peer: Variable) -> Iterator[tuple[View, View]]:
    """One copy for each run of peers whose boxes are alike and evenly spaced: a new dimension."""
    pairs = [[substituted(view, {peer: n}) for view in pair] for n in range(peer.extent)]
    start = 0
    while start < len(pairs):
        head, count = pairs[start], 1
        second = pairs[min(start + 1, len(pairs) - 1)]
        steps = [b.offset - a.offset for a, b in zip(head, second, strict=True)]
        while min(bounds(step)[0] for step in steps) >= 0 and pairs[start + count :][:1] == [
            [replace(x, offset=x.offset + count * n) for x, n in zip(head, steps, strict=True)]
        ]:
            count += 1
        source, target = (
            replace(x, shape=(count, *x.shape), strides=(step, *x.strides)) if count > 1 else x
            for x, step in zip(head, steps, strict=True)
        )
        if 0 not in source.shape:
            yield source, target
        start += count


@dataclass(frozen=True)
class _End:
    """This rank's source or target tile. `peers` turns its coordinates into the other party's."""

    step: Reshard
    view: View
    is_source: bool
    peers: Mapping[Variable, Variable]

    def wire(self, order: Order, copy: Copy) -> tuple[View, list[Instruction]]:
        """The view that the collective takes, and the copies to or from it."""
        box = self.box
        if self.step.kind not in _WHOLE_TILES:
            sides = self.step.sides
            order = [i for dim in order for i, side in enumerate(sides) if side.dim == dim]
        if is_dense(box, order):
            return box, []
        strides = [
            product([box.shape[d] for d in order[order.index(i) + 1 :]]) for i in range(len(order))
        ]
        others = [each for each in self.peers.values() if self._mentions(box, each)]
        size, offset = self._staging(box, order, others)
        name = f"{self.view.buffer.name}_{'sent' if self.is_source else 'received'}"
        staged = View(Buffer(name, box.buffer.dtype, size), box.shape, tuple(strides), offset)
        pairs = [(box, staged) if self.is_source else (staged, box)]
        for peer in others:
            pairs = [run for pair in pairs for run in _runs(pair, peer)]
        return staged, [copy(*pair) for pair in pairs]

    @property
    def box(self) -> View:
        """With a dimension for each side of the step."""
        if self.step.kind in _WHOLE_TILES:
            return self.view
        box = self._tile
        for i, (own, shared) in enumerate(self._spans):
            box = narrowed(box, i, shared.start - own.start, shared.length)
        return box

    @property
    def _tile(self) -> View:
        sides, lengths = self.step.sides, [own.length for own, _ in self._spans]
        strides = [
            self.view.strides[side.dim]
            * product(
                [
                    n
                    for n, inner in zip(lengths[i + 1 :], sides[i + 1 :], strict=True)
                    if inner.dim == side.dim
                ]
            )
            for i, side in enumerate(sides)
        ]
        return View(self.view.buffer, tuple(lengths), tuple(strides), self.view.offset)

    @property
    def _spans(self) -> list[tuple[Span, Span]]:
        """Along each side, this tile's range and the box's."""

        def theirs(span: Span) -> Span:
            return Span(
                substitute(span.start, self.peers),
                substitute(span.length, self.peers),
                span.longest,
            )

        spans = []
        for side in self.step.sides:
            source = side.source_span if self.is_source else theirs(side.source_span)
            target = theirs(span_of(side.target)) if self.is_source else span_of(side.target)
            spans.append((source if self.is_source else target, side.overlap(source, target)))
        return spans

    def _staging(self, box: View, order: Order, others: Sequence[Variable]) -> tuple[Int, Int]:
        """A buffer's size, and a box's place in it: a slot for each peer or, where most boxes are
        empty and slots would be wasted, its place when the tile is packed box by box."""
        if not others:
            return product(box.shape), 0
        slot = product([shared.longest for _, shared in self._spans])
        extents = [peer.extent for peer in others]
        tile = self._tile.shape
        if first(slot * product(extents)) <= first(product(tile)):
            return slot * product(extents), sum(
                peer * product(extents[i + 1 :]) * slot for i, peer in enumerate(others)
            )
        starts = [shared.start - own.start for own, shared in self._spans]
        return product(tile), sum(
            starts[side]
            * product([box.shape[d] for d in order[:i]] + [tile[d] for d in order[i + 1 :]])
            for i, side in enumerate(order)
        )

    @staticmethod
    def _mentions(view: View, variable: Int) -> bool:
        return any(variable in variables(each) for each in (*view.shape, view.offset))
