"""Programs as text.

`x[4, 6]` is a contiguous view, `x[4, 6 by 1, 4]` gives its strides, and `x[4, 6 at 24]` its offset.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from host_ir.integers import Call, Expression, Int, Sum, Variable
from host_ir.program import (
    Allocate,
    Buffer,
    Collective,
    Event,
    Free,
    Instruction,
    Launch,
    Loop,
    Mesh,
    Program,
    Push,
    View,
    Wait,
    When,
)

_LONGEST_UNNAMED = 12


def format_program(program: Program) -> str:
    """Long expressions that occur more than once are given names, at the top."""
    counts: Counter[Expression] = Counter()

    def count(value: Int) -> str:
        if isinstance(value, Call | Sum):
            if value not in counts:
                _map_operands(value, lambda operand: Variable(count(operand), 0))
            counts[value] += 1
        return ""

    _Printer(program.mesh, count).lines(program)
    names: dict[Int, Int] = {}
    definitions = []

    def shorten(value: Int) -> Int:
        return names[value] if value in names else _map_operands(value, shorten)

    for expression, uses in counts.items():
        text = str(shorten(expression))
        if uses > 1 and len(text) > _LONGEST_UNNAMED:
            names[expression] = Variable(f"n{len(names)}", 0)
            definitions.append(f"  let {names[expression]} = {text}")
    heading, *body = _Printer(program.mesh, lambda value: str(shorten(value))).lines(program)
    return "\n".join([heading, *definitions, *body])


def _map_operands(value: Int, function: Callable[[Int], Int]) -> Int:
    """Rebuilds an expression as it stands, without folding it."""
    match value:
        case Call(name, left, right):
            return Call(name, function(left), function(right))
        case Sum(terms):
            return Sum(tuple((tuple(map(function, atoms)), n) for atoms, n in terms))  # type: ignore[arg-type]
    return value


class _Printer:
    def __init__(self, mesh: Mesh, integer: Callable[[Int], str]) -> None:
        self._mesh = mesh
        self._integer = integer

    def lines(self, program: Program) -> list[str]:
        arguments = ", ".join(
            f"{_dtype(view.buffer)} {self._view(view)}" for view in program.arguments
        )
        axes = ", ".join(map("{}={}".format, self._mesh.names, self._mesh.shape))
        return [
            f"program {program.name}({arguments}) on mesh({axes}):",
            *self._block(program.body),
            f"  return {self._views(program.results)}".rstrip(),
        ]

    def _block(self, body: Sequence[Instruction]) -> Iterator[str]:
        for instruction in body:
            yield "  " + self._instruction(instruction)
            if isinstance(instruction, Loop | When):
                yield from ("  " + line for line in self._block(instruction.body))

    def _instruction(self, instruction: Instruction) -> str:
        match instruction:
            case Allocate(buffer):
                return f"allocate {buffer.name}: {_dtype(buffer)}[{self._integer(buffer.size)}]"
            case Free(buffer):
                return f"free {buffer.name}"
            case Launch(kernel, inputs, outputs):
                return f"{self._views(outputs)} = {kernel.name}({self._views(inputs)})"
            case Push(group, source, _, event, store):
                return (
                    f"peer's {self._views(store.outputs)} = Push({self._view(source)}) "
                    f"over {self._axes(group)}, signals {self._event(event)}"
                )
            case Collective():
                return self._collective(instruction)
            case Wait(event):
                return f"wait {self._event(event)}"
            case Loop(index):
                return f"for {index} in range({index.extent}):"
            case When(value, start, stop) if stop == start + 1:
                return f"if {self._integer(value)} == {start}:"
            case When(value, start, stop):
                return f"if {start} <= {self._integer(value)} < {stop}:"

    def _collective(self, collective: Collective) -> str:
        options = [self._view(collective.source, strided=False)]
        options += [collective.operator] if hasattr(collective, "operator") else []
        options += [
            f"{name}={self._integer(getattr(collective, name))}"
            for name in ("root", "send_to", "receive_from")
            if hasattr(collective, name)
        ]
        axes = self._axes(collective.group)
        return (
            f"{self._view(collective.destination, strided=False)} = "
            f"{type(collective).__name__}({', '.join(options)}) over {axes}, "
            f"signals {self._event(collective.event)}"
        )

    def _axes(self, group: Sequence[int]) -> str:
        return " x ".join(self._mesh.names[axis] for axis in group)

    def _event(self, event: Event) -> str:
        return event.name if event.slot == 0 else f"{event.name}[{self._integer(event.slot)}]"

    def _views(self, views: Sequence[View]) -> str:
        return ", ".join(map(self._view, views))

    def _view(self, view: View, strided: bool = True) -> str:
        text = ", ".join(map(self._integer, view.shape))
        if strided and not _is_contiguous(view):
            text += " by " + ", ".join(map(self._integer, view.strides))
        if view.offset != 0:
            text += f" at {self._integer(view.offset)}"
        return f"{view.buffer.name}[{text.strip()}]"


def _is_contiguous(view: View) -> bool:
    return all(
        view.shape[dim] == 1 or stride == math.prod(view.shape[dim + 1 :])  # type: ignore[type-var]
        for dim, stride in enumerate(view.strides)
    )


def _dtype(buffer: Buffer) -> str:
    return str(buffer.dtype).removeprefix("torch.")
