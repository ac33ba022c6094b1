"""Writing a kernel, statement by statement.

build = KernelBuilder("double_it", threads=256)
x, y = build.tensor("x", torch.float32, 0), build.tensor("y", torch.float32, 1, writable=True)
i = build.let("i", build.block() * 256 + build.thread)
with build.when(i < build.scalar("n", 1000)):
    build.assign(y[i], x[i] * 2.0)
schedule = build.finish(grid=(4,))
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import torch

from fuser_dist.ir.ops.elementwise import TABLE
from fuser_dist.kernel.expressions import (
    UNBOUNDED,
    Buffer,
    Builtin,
    Element,
    Expression,
    Literal,
    Operand,
    Variable,
    lift,
)
from fuser_dist.kernel.primitive import Primitive, headers
from fuser_dist.kernel.schedule import (
    Argument,
    Encoded,
    Scalar,
    Schedule,
    Semaphores,
    Tensor,
    Workspace,
)
from fuser_dist.kernel.statements import (
    Allocate,
    Assign,
    Body,
    Comment,
    Declare,
    Do,
    Kernel,
    Loop,
    Statement,
    When,
    expressions,
)
from fuser_dist.kernel.types import NAMES, Structure, is_integer
from fuser_dist.kernel.verify import verify

_KEYWORDS = """alignas alignof and and_eq asm assert auto bitand bitor break case catch char class
compl concept const const_cast consteval constexpr constinit continue decltype default delete do
dynamic_cast else enum explicit export extern false for friend goto if inline linux long mutable
namespace new noexcept not not_eq nullptr offsetof operator or or_eq private protected public
register reinterpret_cast requires return shared_memory short signed sizeof static static_assert
static_cast struct switch template this thread_local throw true try typedef typeid typename typeof
union unix unsigned using virtual void volatile wchar_t while xor xor_eq"""


class KernelBuilder:
    """Names are hints, and are made unique and safe for C++. Whatever is declared but never used,
    parameters included, is left out of the kernel."""

    def __init__(self, name: str, threads: int, resident_blocks: int | None = None) -> None:
        self.threads = threads
        self._resident_blocks = resident_blocks
        self._names = set(_reserved())
        self._name = self._unique(name)
        self._arguments: dict[Variable | Buffer, Argument] = {}
        self._bodies: list[list[Statement]] = [[]]
        self._shared_end = 0
        self._comment = ""
        self.thread = self.let("thread", Builtin("threadIdx.x", (0, threads - 1)))

    def block(self, axis: str = "x") -> Expression:
        return Builtin(f"int(blockIdx.{axis})", (0, math.inf))

    def blocks(self, axis: str = "x") -> Expression:
        return Builtin(f"int(gridDim.{axis})", (1, math.inf))

    def tensor(
        self, name: str, dtype: torch.dtype, position: int, writable: bool = False
    ) -> Buffer:
        buffer = Buffer(self._unique(name), dtype, "global", writable=writable)
        self._arguments[buffer] = Tensor(position)
        return buffer

    def scalar(self, name: str, value: complex, dtype: torch.dtype = torch.int32) -> Variable:
        """A launch argument. Only whether an integer is negative shows in the kernel."""
        natural = is_integer(dtype) and value.real >= 0
        variable = Variable(self._unique(name), dtype, (0, math.inf) if natural else UNBOUNDED)
        self._arguments[variable] = Scalar(value, dtype)
        return variable

    def workspace(self, name: str, dtype: torch.dtype, size: int) -> Buffer:
        buffer = Buffer(self._unique(name), dtype, "global")
        self._arguments[buffer] = Workspace(size * dtype.itemsize)
        return buffer

    def semaphores(self, name: str, count: int) -> Buffer:
        buffer = Buffer(self._unique(name), torch.uint32, "global")
        self._arguments[buffer] = Semaphores(count)
        return buffer

    def encoded(self, name: str, type: Structure, argument: Encoded) -> Variable:
        """A `__grid_constant__` parameter, for primitives to take by reference."""
        variable = Variable(self._unique(name), type)
        self._arguments[variable] = argument
        return variable

    def registers(self, name: str, dtype: torch.dtype, size: int) -> Buffer:
        buffer = Buffer(self._unique(name), dtype, "register", size)
        self._emit(Allocate(buffer))
        return buffer

    def shared(
        self, name: str, dtype: torch.dtype, size: int, alignment: int = 16, at: int | None = None
    ) -> Buffer:
        """Shared memory after all that has been taken, or, to reuse some, `at` a byte offset.
        Byte 0 is aligned to 1024."""
        offset = -(-self._shared_end // alignment) * alignment if at is None else at
        self._shared_end = max(self._shared_end, offset + size * dtype.itemsize)
        buffer = Buffer(self._unique(name), dtype, "shared", size, offset)
        self._emit(Allocate(buffer))
        return buffer

    def let(self, name: str, value: Operand) -> Expression:
        """Names a value, unless it is a literal or a name that cannot change."""
        value = lift(value)
        if isinstance(value, Literal) or (isinstance(value, Variable) and not value.mutable):
            return value
        variable = Variable(self._unique(name), value.type, value.bounds)
        self._emit(Declare(variable, value))
        return variable

    def variable(self, name: str, initial: Operand) -> Variable:
        """A local that `assign` may change."""
        initial = lift(initial)
        variable = Variable(self._unique(name), initial.type, mutable=True)
        self._emit(Declare(variable, initial))
        return variable

    def assign(self, target: Variable | Element, value: Operand) -> None:
        type = target.type if isinstance(target.type, torch.dtype) else None
        self._emit(Assign(target, lift(value, type)))

    def do(self, primitive: Primitive) -> None:
        self._emit(Do(primitive))

    def comment(self, text: object) -> None:
        """A comment, unless it is None or repeats the last one."""
        if text is not None and str(text) != self._comment:
            self._comment = str(text)
            self._emit(Comment(self._comment))

    @contextmanager
    def loop(
        self, name: str, stop: Operand, start: Operand = 0, step: Operand = 1, unroll: bool = False
    ) -> Iterator[Expression]:
        """`for name in range(start, stop, step)`, counting up. An unrolled loop's index may pick
        registers; one of a single step is no loop at all."""
        start, stop, step = lift(start), lift(stop), lift(step)
        type = max((start.type, stop.type, step.type), key=lambda type: type.itemsize)
        if (
            unroll
            and start.bounds[1] < stop.bounds[0] <= stop.bounds[1] <= (start + step).bounds[0]
        ):
            yield start
            return
        last = stop.bounds[1] - 1
        if isinstance(start, Literal) and isinstance(step, Literal) and last < math.inf:
            last -= (last - start.value) % step.value
        index = Variable(self._unique(name), type, (start.bounds[0], last))
        with self._body() as body:
            yield index
        self._names.remove(index.name)
        self._emit(Loop(index, start, stop, step, unroll, tuple(body)))

    @contextmanager
    def when(self, condition: Expression) -> Iterator[None]:
        with self._body() as body:
            yield
        self._emit(When(condition, tuple(body)))

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other branch of the `when` that has just ended."""
        branch = self._bodies[-1].pop()
        assert isinstance(branch, When) and not branch.otherwise
        with self._body() as body:
            yield
        self._emit(replace(branch, otherwise=tuple(body)))

    def finish(self, grid: tuple[int, ...], cooperative: bool = False) -> Schedule:
        used: set[Expression] = set()
        body = _prune(tuple(self._bodies[0]), used)
        arguments = {name: argument for name, argument in self._arguments.items() if name in used}
        kernel = Kernel(self._name, tuple(arguments), body, self.threads, self._resident_blocks)
        verify(kernel)
        return Schedule(kernel, grid, tuple(arguments.values()), cooperative)

    def _emit(self, statement: Statement) -> None:
        self._bodies[-1].append(statement)

    @contextmanager
    def _body(self) -> Iterator[list[Statement]]:
        self._bodies.append([])
        yield self._bodies[-1]
        self._bodies.pop()

    def _unique(self, hint: str) -> str:
        # Without the hint's own numbers, like layers of a model give the same source.
        stem = "_".join(re.findall("[a-z]+", hint.lower()))[-40:].lstrip("_") or "value"
        name, count = stem, 1
        while name in self._names:
            name, count = f"{stem}_{count}", count + 1
        self._names.add(name)
        return name


def _prune(body: Body, used: set[Expression]) -> Body:
    """Drops unused declarations, and branches that are decided or empty. Adds to `used`."""
    kept: list[Statement] = []
    for statement in reversed(body):
        match statement:
            case When(Literal(taken), inner, otherwise):
                kept += reversed(_prune(inner if taken else otherwise, used))
                continue
            case When(condition, inner, otherwise):
                statement = When(condition, _prune(inner, used), _prune(otherwise, used))
                needed = bool(statement.body or statement.otherwise)
            case Loop():
                statement = replace(statement, body=_prune(statement.body, used))
                needed = bool(statement.body)
            case Declare(variable, value):
                needed = variable in used or any(isinstance(e, Primitive) for e in value.walk())
            case Allocate(buffer):
                needed = buffer in used
            case _:
                needed = True
        if needed:
            kept.append(statement)
            used.update(e for e in expressions([statement]) if isinstance(e, Variable | Buffer))
    return tuple(reversed(kept))


@cache
def _reserved() -> frozenset[str]:
    """C++'s words, and the functions and types that a kernel may refer to."""
    formulas = " ".join(row.cuda for row in TABLE.values())
    called = re.findall(r"\w+(?=[(<])", formulas)
    defined = re.findall(r"^\S.*?(\w+)\(", "\n".join(headers().values()), re.MULTILINE)
    return frozenset([*_KEYWORDS.split(), *NAMES.values(), *called, *defined])
