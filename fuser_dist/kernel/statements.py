"""Statements, and the kernel that they make up."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from fuser_dist.kernel.expressions import Buffer, Element, Expression, Variable


@dataclass(frozen=True)
class Comment:
    """Any text; the printers escape it."""

    text: str


@dataclass(frozen=True)
class Declare:
    variable: Variable
    value: Expression


@dataclass(frozen=True)
class Allocate:
    """Registers for each thread, or shared memory for the block; neither is initialised."""

    buffer: Buffer


@dataclass(frozen=True)
class Assign:
    target: Variable | Element
    value: Expression


@dataclass(frozen=True)
class Do:
    """A primitive that is called for its effect."""

    primitive: Expression


@dataclass(frozen=True)
class Loop:
    index: Variable
    start: Expression
    stop: Expression
    step: Expression
    unrolled: bool
    body: Body


@dataclass(frozen=True)
class When:
    condition: Expression
    body: Body
    otherwise: Body = ()


Statement = Comment | Declare | Allocate | Assign | Do | Loop | When
Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Kernel:
    """What each thread of a one-dimensional block runs."""

    name: str
    parameters: tuple[Variable | Buffer, ...]
    body: Body
    threads: int
    resident_blocks: int | None = None
    """How many blocks must fit on a multiprocessor at once, which caps a thread's registers."""
    has_aliases: bool = False
    """Whether it writes through one parameter what it reads through another."""

    @property
    def shared_memory(self) -> int:
        buffers = (each.buffer for each in statements(self.body) if isinstance(each, Allocate))
        shared = (buffer for buffer in buffers if buffer.space == "shared")
        ends = (buffer.offset + (buffer.size or 0) * buffer.dtype.itemsize for buffer in shared)
        return max(ends, default=0)


def statements(body: Body) -> Iterator[Statement]:
    """All statements, nested ones too, in program order."""
    for statement in body:
        yield statement
        if isinstance(statement, Loop | When):
            yield from statements(statement.body)
        if isinstance(statement, When):
            yield from statements(statement.otherwise)


def expressions(among: Iterable[Statement]) -> Iterator[Expression]:
    """Every expression that these statements themselves evaluate, with its parts."""
    for statement in among:
        match statement:
            case Declare(_, only) | Do(only) | When(only):
                yield from only.walk()
            case Assign(target, value):
                yield from (*target.walk(), *value.walk())
            case Loop(_, start, stop, step):
                yield from (*start.walk(), *stop.walk(), *step.walk())
