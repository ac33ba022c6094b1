"""Kernel IR as text. Expressions are written as C, here and in the CUDA source."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator

import torch

from fuser_dist.ir.dtypes import QUARTERS
from fuser_dist.kernel.expressions import (
    Address,
    Binary,
    Buffer,
    Builtin,
    Convert,
    Element,
    Expression,
    Formula,
    Literal,
    Sum,
    Variable,
)
from fuser_dist.kernel.primitive import Primitive
from fuser_dist.kernel.statements import (
    Allocate,
    Assign,
    Body,
    Comment,
    Declare,
    Do,
    Kernel,
    Loop,
    When,
)
from fuser_dist.kernel.types import NAMES, type_name

# How tightly each kind of expression binds. Shifts and bitwise operators share a level, and so are
# bracketed against each other.
_CONDITIONAL, _OR, _AND, _COMPARISON, _BITWISE, _SUM, _PRODUCT, _ATOM = range(8)
_LEVELS = {
    "||": _OR,
    "&&": _AND,
    **dict.fromkeys(("<", "<=", ">", ">=", "=="), _COMPARISON),
    **dict.fromkeys(("+", "-"), _SUM),
    **dict.fromkeys(("*", "/", "%"), _PRODUCT),
}


def format_kernel(kernel: Kernel) -> str:
    parameters = ", ".join(f"{each.name}: {type_name(each.type)}" for each in kernel.parameters)
    return "\n".join([f"kernel {kernel.name}({parameters}):", *_lines(kernel.body)])


def escape(text: str) -> str:
    """`text` as printable ASCII without a backslash, so that it cannot leave a line comment."""
    return re.sub(r"[^ -\[\]-~]", lambda match: f"<U+{ord(match[0]):04X}>", text)


def format_expression(expression: Expression, context: int = _CONDITIONAL) -> str:
    text, level = _format(expression)
    return f"({text})" if level < context else text


def _format(expression: Expression) -> tuple[str, int]:
    match expression:
        case Variable(name) | Buffer(name) | Builtin(name):
            return name, _ATOM
        case Literal(value, type):
            text = _format_literal(value, type)
            return text, _SUM if text.startswith("-") else _ATOM
        case Element(buffer, index):
            return f"{buffer.name}[{format_expression(index)}]", _ATOM
        case Address(buffer, Literal(0)):
            return buffer.name, _ATOM
        case Address(buffer, index):
            return f"&{buffer.name}[{format_expression(index)}]", _PRODUCT
        case Sum():
            return _format_sum(expression)
        case Convert(operand, type):
            return f"{NAMES[type]}({format_expression(operand)})", _ATOM
        case Binary("min" | "max" as function, left, right, type):
            both = f"{format_expression(left)}, {format_expression(right)}"
            return f"{function}imum<{NAMES[type]}>({both})", _ATOM
        case Binary(symbol, left, right):
            level = _LEVELS.get(symbol, _BITWISE)
            sides = (level, level + 1) if level not in (_COMPARISON, _BITWISE) else (_SUM, _SUM)
            operands = map(format_expression, (left, right), sides)
            return f" {symbol} ".join(operands), level
        case Formula(template, arguments):
            context = _COMPARISON if template == "{0} ? {1} : {2}" else _ATOM
            text = template.format(*(format_expression(each, context) for each in arguments))
            return text, _ATOM if re.fullmatch(r"[!~]?(\w+\([^()]*\)|\{0})", template) else 0
        case Primitive():
            constants = ", ".join(map(_format_constant, expression.constants))
            operands = map(format_expression, expression.operands)
            called = f"{expression.function}<{constants}>" if constants else expression.function
            return f"{called}({', '.join(operands)})", _ATOM
    raise TypeError(f"cannot print {expression!r}")


def _format_constant(constant: object) -> str:
    if isinstance(constant, torch.dtype):
        return NAMES[constant]
    return str(constant).lower() if isinstance(constant, bool) else str(constant)


def _format_literal(value: float, type: torch.dtype) -> str:
    if type == torch.bool:
        return str(value).lower()
    if type == torch.int32:
        return str(value)
    if not type.is_floating_point:
        if value == -(2**63):
            return f"int64({value + 1} - 1)"
        if value < 0:
            return f"{NAMES[type]}({value})"
        return str(value) if value < 2**16 else f"{value:#x}u"
    if type in QUARTERS:
        return f"{NAMES[type]}({_format_literal(value, torch.float32)})"
    if math.isfinite(value):
        suffix = "f" if type == torch.float32 else ""
        return f"{float(value)!r}{suffix}"
    sign = "-" if value < 0 else ""
    function = "not_a_number" if math.isnan(value) else "infinity"
    return f"{sign}{function}<{NAMES[type]}>()"


def _format_sum(sum: Sum) -> tuple[str, int]:
    added: list[str] = []
    subtracted: list[str] = []
    for term, count in zip(sum.terms, sum.coefficients, strict=True):
        text = format_expression(term, _PRODUCT)
        if abs(count) != 1:
            text += f" * {abs(count)}"
        (added if count > 0 else subtracted).append(text)
    if sum.constant:
        (added if sum.constant > 0 else subtracted).append(str(abs(sum.constant)))
    if not added:
        return "-" + " - ".join(subtracted), _SUM
    level = _SUM if len(added) + len(subtracted) > 1 else _PRODUCT
    return " - ".join([" + ".join(added), *subtracted]), level


def _lines(body: Body) -> Iterator[str]:
    return (f"  {line}" for line in _statements(body))


def _statements(body: Body) -> Iterator[str]:
    for statement in body:
        match statement:
            case Comment(text):
                yield f"# {escape(text)}"
            case Declare(variable, value):
                yield f"{variable.name}: {type_name(variable.type)} = {format_expression(value)}"
            case Allocate(Buffer(name, dtype, space, size, offset)):
                where = f" at byte {offset}" if space == "shared" else ""
                yield f"{name}: {space} {NAMES[dtype]}[{size}]{where}"
            case Assign(target, value):
                yield f"{format_expression(target)} = {format_expression(value)}"
            case Do(primitive):
                yield format_expression(primitive)
            case Loop(index, start, stop, step, unrolled, inner):
                limits = [start, stop] if step.bounds == (1, 1) else [start, stop, step]
                steps = f"range({', '.join(map(format_expression, limits))})"
                yield f"{'unroll' if unrolled else 'for'} {index.name} in {steps}:"
                yield from _lines(inner)
            case When(condition, inner, otherwise):
                yield f"if {format_expression(condition)}:"
                yield from _lines(inner)
                if otherwise:
                    yield "else:"
                    yield from _lines(otherwise)
