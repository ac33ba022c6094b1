"""When consumers that load for themselves start each box, and how long they wait for it.

A ring's boxes are one endless stream, turn after turn. Whenever slots fall free, the consumer
starts the boxes that come next in the stream, as one group of copies. With two boxes a turn and
three slots, giving up box 0 starts box 1 of the next turn:

    wait for box 0    two later groups may be pending
    read it           start box 1, one turn ahead
    wait for box 1    two later groups may be pending
    read it           start box 0, two turns ahead

cp.async can only wait for all but a constant number of a thread's latest groups, and inputs and
weights count together. So a turn is played through here, with its rolled loops written out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from fuser_dist.schedulers.row_tile.loads import InputLoad
from fuser_dist.schedulers.row_tile.plan import Plan, WeightBox, closing, opening

_MOST_PENDING = 32
"""The hardware's counter is small, and to wait for more groups is always safe."""


@dataclass(frozen=True)
class InputBox:
    load: InputLoad
    number: int
    """A panel of floats has two."""


@dataclass(frozen=True)
class Fetch:
    box: InputBox | WeightBox
    iteration: int | None
    """Of the rolled loop that reads it, if one does."""
    turns: int = 0
    """How far ahead."""


@dataclass
class Stop:
    """A place in a consumer's code where it acquires boxes and starts others."""

    pending: int = _MOST_PENDING
    """How many groups its wait may leave under way."""
    groups: list[tuple[Fetch, ...]] = field(default_factory=list)
    """What it starts, in each iteration of its loop. Outside a loop there is one group, or none."""


class _Stream:
    def __init__(self, fetches: Sequence[Fetch], ahead: int) -> None:
        """`ahead` boxes have been started when a turn begins."""
        self._fetches, self._started = fetches, ahead if fetches else 0
        self.first = tuple(map(self._at, range(self._started)))
        self.origins: dict[int, tuple[int, int]] = {}
        """For each position in a turn, the group that starts it, and how many turns earlier."""

    def start(self, until: int, group: int) -> tuple[Fetch, ...]:
        positions, self._started = range(self._started, until), until
        for position in positions:
            turns, within = divmod(position, len(self._fetches))
            self.origins[within] = group, turns
        return tuple(map(self._at, positions))

    def _at(self, position: int) -> Fetch:
        turns, within = divmod(position, len(self._fetches))
        return Fetch(self._fetches[within].box, self._fetches[within].iteration, turns)


class Prefetch:
    def __init__(self, plan: Plan, loads: Sequence[InputLoad]) -> None:
        self.inputs: dict[int, Stop] = defaultdict(Stop)
        """By step."""
        self.weights: dict[tuple[int, int], Stop] = defaultdict(Stop)
        """By step and multiplication, in the order of the code."""
        self._groups = 0
        self._waits: list[tuple[Stop, _Stream, int, int]] = []
        """With the position that each needs, and the groups that the turn has started by then."""

        steps = list(_written_out(plan))
        arrivals = [
            [
                InputBox(x, number)
                for x in loads
                if x.first == step.number
                for number in range(x.boxes)
            ]
            for step in steps
        ]
        inputs = [
            Fetch(box, step.iteration)
            for step, boxes in zip(steps, arrivals, strict=True)
            for box in boxes
        ]
        weights = [Fetch(box, x.iteration) for x in steps for box in (*x.opening, *x.closing)]
        self._plan, self._weights_taken = plan, 0
        self._input_stream = _Stream(inputs, plan.input_slots)
        # A weight's slot is known to be free only when all warps have come for the next one.
        self._weight_stream = _Stream(weights, plan.weight_slots - 1)
        self.first = self._input_stream.first + self._weight_stream.first
        """What is loaded before the first turn."""

        self._play(steps, arrivals)
        for stop, stream, position, started in self._waits:
            group, turns = stream.origins[position]
            later = started + turns * self._groups - group - 1
            assert later >= 0, "a box is waited for before it is started"
            stop.pending = min(stop.pending, later)

    def _play(self, steps: Sequence[_Step], arrivals: Sequence[Sequence[InputBox]]) -> None:
        stream, taken = self._input_stream, 0
        held: list[InputBox] = []
        for step, arriving in zip(steps, arrivals, strict=True):
            self._take_weights(step, range(len(step.opening)))
            held += arriving
            taken += len(arriving)
            if arriving:
                self._waits.append((self.inputs[step.number], stream, taken - 1, self._groups))
            # Slots are refilled in order, so a box that is read again holds up those after it.
            if held and held[0].load.last <= step.number:
                while held and held[0].load.last <= step.number:
                    del held[0]
                until = taken - len(held) + self._plan.input_slots
                self._start(self.inputs[step.number], stream, until)
            self._take_weights(step, range(len(step.opening), len(step.opening + step.closing)))

    def _take_weights(self, step: _Step, multiplications: range) -> None:
        for number in multiplications:
            stop, position = self.weights[step.number, number], self._weights_taken
            self._waits.append((stop, self._weight_stream, position, self._groups))
            self._start(stop, self._weight_stream, position + self._plan.weight_slots)
            self._weights_taken += 1

    def _start(self, stop: Stop, stream: _Stream, until: int) -> None:
        stop.groups.append(stream.start(until, self._groups))
        self._groups += 1


@dataclass(frozen=True)
class _Step:
    number: int
    iteration: int | None
    opening: tuple[WeightBox, ...]
    """The weights that stream in before the step's inputs, and after them."""
    closing: tuple[WeightBox, ...]


def _written_out(plan: Plan) -> Iterator[_Step]:
    for number, (sweep, panel) in enumerate(plan.steps()):
        before, after = (
            tuple(each.box for each in part(sweep, panel) if plan.weight_slots)
            for part in (opening, closing)
        )
        for iteration in range(sweep.panels) if plan.is_rolled(sweep) else [None]:
            yield _Step(number, iteration, before, after)
