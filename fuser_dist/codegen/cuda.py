"""Kernel IR as CUDA source. Every decision has been made by the time a kernel gets here."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from fuser_dist.kernel.expressions import Binary, Buffer, Variable
from fuser_dist.kernel.primitive import Primitive
from fuser_dist.kernel.printer import escape, format_expression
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
    expressions,
    statements,
)
from fuser_dist.kernel.types import NAMES, Pointer, Structure, type_name


def format_cuda(kernel: Kernel) -> str:
    headers = {"scalars.cuh", "functions.cuh"}
    for expression in expressions(statements(kernel.body)):
        for named in (expression, expression.type):
            if isinstance(named, Primitive | Structure):
                headers.add(named.header)
    bounds = ", ".join(str(each) for each in (kernel.threads, kernel.resident_blocks) if each)
    lines = [f"#include <{header}>" for header in sorted(headers)]
    lines += ["", f'extern "C" __global__ void __launch_bounds__({bounds}) {kernel.name}(']
    parameters = (_parameter(each, kernel.has_aliases) for each in kernel.parameters)
    lines += [",\n".join(f"    {each}" for each in parameters) + ") {"]
    return "\n".join([*lines, *_indented(kernel.body), "}", ""])


def _parameter(parameter: Variable | Buffer, may_alias: bool) -> str:
    type = type_name(parameter.type)
    if isinstance(parameter, Buffer):
        pointer = type if may_alias else f"{type} __restrict__"
        return f"{'' if parameter.writable else 'const '}{pointer} {parameter.name}"
    if isinstance(parameter.type, Structure):
        return f"const __grid_constant__ {type} {parameter.name}"
    return f"{type} {parameter.name}"


def _indented(body: Body) -> Iterator[str]:
    return (f"  {line}" for line in _lines(body))


def _lines(body: Body) -> Iterator[str]:
    for statement in body:
        match statement:
            case Comment(text):
                yield f"// {escape(text)}"
            case Declare(Variable(name, type, mutable=mutable), value):
                declared = "auto" if isinstance(type, Pointer) else type_name(type)
                qualifier = "" if mutable else "const "
                yield f"{qualifier}{declared} {name} = {format_expression(value)};"
            case Allocate(Buffer(name, dtype, "register", size)):
                alignment = "alignas(4) " if dtype.itemsize < 4 else ""
                yield f"{alignment}{NAMES[dtype]} {name}[{size}];"
            case Allocate(Buffer(name, dtype, "shared", _, offset)):
                yield f"{NAMES[dtype]}* {name} = shared_array<{NAMES[dtype]}>({offset});"
            case Assign(target, value):
                yield f"{format_expression(target)} = {format_expression(value)};"
            case Do(primitive):
                yield f"{format_expression(primitive)};"
            case Loop(Variable(name, type), start, stop, step, unrolled, inner):
                first, stride = format_expression(start), format_expression(step)
                advance = f"++{name}" if stride == "1" else f"{name} += {stride}"
                yield "#pragma unroll" if unrolled else "#pragma unroll 1"
                test = format_expression(Binary("<", statement.index, stop, torch.bool))
                yield f"for ({type_name(type)} {name} = {first}; {test}; {advance}) {{"
                yield from _indented(inner)
                yield "}"
            case When(condition, inner, otherwise):
                yield f"if ({format_expression(condition)}) {{"
                yield from _indented(inner)
                if otherwise:
                    yield "} else {"
                    yield from _indented(otherwise)
                yield "}"
