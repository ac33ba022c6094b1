"""The rules that every kernel keeps."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import partial

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.expressions import (
    Address,
    Binary,
    Buffer,
    Builtin,
    Element,
    Expression,
    Variable,
)
from fuser_dist.kernel.primitive import InvalidKernel, Place, Primitive, require
from fuser_dist.kernel.printer import format_expression, format_kernel
from fuser_dist.kernel.statements import (
    Allocate,
    Assign,
    Body,
    Declare,
    Kernel,
    Loop,
    Statement,
    When,
    expressions,
)
from fuser_dist.kernel.types import is_integer

# When a value is known, from earliest to latest. An expression is as late as its latest part.
_COMPILE_TIME, _PER_BLOCK, _PER_THREAD = range(3)


@dataclass(frozen=True)
class _Scope:
    place: Place
    known: dict[Variable | Buffer, int]

    def when_known(self, *expressions: Expression) -> int:
        return max(self._when_known(part) for each in expressions for part in each.walk())

    def _when_known(self, part: Expression) -> int:
        if isinstance(part, Variable | Buffer):
            return self.known[part]
        if isinstance(part, Builtin):
            return _PER_THREAD if part.name.startswith("thread") else _PER_BLOCK
        if isinstance(part, Primitive):
            return _PER_BLOCK if part.uniform else _PER_THREAD
        return _COMPILE_TIME

    def inside(self, statement: Loop | When, known: int) -> _Scope:
        enclosing = (*self.place.enclosing, statement)
        divergent = self.place.divergent or known == _PER_THREAD
        return _Scope(replace(self.place, enclosing=enclosing, divergent=divergent), {**self.known})


def verify(kernel: Kernel) -> None:
    """Raises `InvalidKernel` unless names are in scope, types agree, registers are indexed by
    compile-time constants within bounds, and every primitive passes its own check."""
    try:
        require(kernel.threads in range(32, 1025, 32), "a block is 1 to 32 whole warps")
        known = dict.fromkeys(kernel.parameters, _PER_BLOCK)
        _check_body(kernel.body, _Scope(Place(kernel, (), [], divergent=False), known))
    except InvalidKernel as error:
        raise InvalidKernel(f"{error}, in\n{format_kernel(kernel)}") from None


def _check_body(body: Body, scope: _Scope) -> None:
    for statement in body:
        # Parts before wholes, so that a whole can ask when its parts are known.
        for expression in reversed(list(expressions([statement]))):
            _check_expression(expression, scope)
        _check_statement(statement, scope)


def _check_statement(statement: Statement, scope: _Scope) -> None:
    match statement:
        case Declare(variable, value):
            require(variable.type == value.type, f"{variable.name} is given a {value.type}")
            scope.known[variable] = _PER_THREAD if variable.mutable else scope.when_known(value)
        case Allocate(buffer):
            require(buffer.space != "global", f"a kernel cannot allocate {buffer.name} globally")
            require(buffer.offset % buffer.dtype.itemsize == 0, f"{buffer.name} is misaligned")
            scope.known[buffer] = _PER_THREAD if buffer.space == "register" else _PER_BLOCK
        case Assign(target, value):
            writable = target.mutable if isinstance(target, Variable) else target.buffer.writable
            _check(target, writable, "is read-only")
            _check(target, target.type == value.type, f"is a {target.type}, given a {value.type}")
        case Loop(index, start, stop, step, unrolled, body):
            known = scope.when_known(start, stop, step)
            require(not unrolled or known == _COMPILE_TIME, f"{index.name} cannot be unrolled")
            inner = scope.inside(statement, known)
            inner.known[index] = known if unrolled else max(known, _PER_BLOCK)
            _check_body(body, inner)
        case When(condition, body, otherwise):
            _check(condition, condition.type == torch.bool, "is no condition")
            for branch in (body, otherwise):
                _check_body(branch, scope.inside(statement, scope.when_known(condition)))


def _check(expression: Expression, condition: bool, complaint: str) -> None:
    if not condition:
        raise InvalidKernel(f"{format_expression(expression)} {complaint}")


def _check_expression(expression: Expression, scope: _Scope) -> None:
    check = partial(_check, expression)
    match expression:
        case Variable() | Buffer():
            check(expression in scope.known, "is not in scope")
        case Element(buffer, index) | Address(buffer, index):
            check(is_integer(index.type), "has an index that is no integer")
            if buffer.space == "register":
                # Otherwise the array would move to local memory.
                check(scope.when_known(index) == _COMPILE_TIME, "picks a register at run time")
                check(index.bounds[1] < (buffer.size or 0), "may lie beyond its registers")
        case Binary(_, left, right):
            check(left.type == right.type, f"mixes {left.type} and {right.type}")
            check(left.type not in HALVES, "computes in a half type")
        case Primitive():
            expression.check(scope.place)
            scope.place.before.append(expression)
