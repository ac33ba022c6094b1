"""Where Dynamo gets Python's numbers wrong, mostly once they have changed between calls.

It then makes them arguments of the graph, and reasons about them as symbols.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch

_DIVISIONS = (operator.mod, operator.imod, operator.floordiv, operator.ifloordiv, divmod)


@contextmanager
def numbers_as_in_python() -> Iterator[None]:
    with _all_items_compared(), _equal_keys_matched(), _remainders_fixed(), _formatted_fixed():
        yield


@contextmanager
def _all_items_compared() -> Iterator[None]:
    """For `3 in numbers`, Dynamo would look only at those that are still constants."""
    variables: Any = torch._dynamo.variables
    utils = torch._dynamo.utils
    among_constants = utils.iter_contains

    def contains(items: Iterable[Any], wanted: Any, tracer: Any, *rest: Any, **more: Any) -> Any:
        items = list(items)
        is_known = wanted.is_python_constant()
        is_numeric = is_known and isinstance(
            wanted.as_python_constant(), int | float | tuple | list
        )
        if not is_numeric or all(x.is_python_constant() for x in items):
            return among_constants(items, wanted, tracer, *rest, **more)
        function = variables.UserFunctionVariable(_contains)
        return function.call_function(tracer, [variables.TupleVariable(items), wanted], {})

    with (
        mock.patch.object(utils, "iter_contains", contains),
        mock.patch.object(variables.lists, "iter_contains", contains),
    ):
        yield


def _equal_keys_matched() -> AbstractContextManager[Any]:
    """Torch 2.7 takes 3 and 3.0 for different keys of a dict or a set."""
    keys = getattr(torch._dynamo.variables.ConstDictVariable, "_HashableTracker", None)
    if not (are_equal := getattr(keys, "_eq_impl", None)):
        return nullcontext()

    def equal(a: Any, b: Any) -> Any:
        are_numbers = isinstance(a, int | float) and isinstance(b, int | float)
        return a == b if are_numbers else are_equal(a, b)

    return mock.patch.object(keys, "_eq_impl", staticmethod(equal))


def _remainders_fixed() -> AbstractContextManager[Any]:
    """Dynamo takes a remainder or a floored quotient for a whole number, even that of floats. So
    their values are compiled in."""
    variables: Any = torch._dynamo.variables
    numbers = variables.SymNodeVariable, variables.ConstantVariable
    call_function = variables.BuiltinVariable.call_function

    def call(self: Any, tracer: Any, arguments: Any, keywords: Any) -> Any:
        if (
            any(self.fn is each for each in _DIVISIONS)
            and all(isinstance(x, numbers) for x in arguments)
            and any(x.python_type() is float for x in arguments)
        ):
            arguments = list(map(_fixed, arguments))
        return call_function(self, tracer, arguments, keywords)

    return mock.patch.object(variables.BuiltinVariable, "call_function", call)


def _formatted_fixed() -> AbstractContextManager[Any]:
    """For `f"{rate:.1f}"`, Dynamo would give the number and not its text."""
    tracers: Any = torch._dynamo.symbolic_convert.InstructionTranslatorBase
    format_value = tracers._format_value

    def call(tracer: Any, *arguments: Any) -> Any:
        tracer.push(_fixed(tracer.pop()))
        return format_value(tracer, *arguments)

    return mock.patch.object(tracers, "_format_value", call)


def _fixed(variable: Any) -> Any:
    """A number as a constant, on whose value the trace then relies."""
    variables: Any = torch._dynamo.variables
    if not isinstance(variable, variables.SymNodeVariable):
        return variable
    return variables.ConstantVariable.create(variable.evaluate_expr())


def _contains(items: Iterable[Any], wanted: Any) -> bool:
    for x in items:  # noqa: SIM110 (older versions of Dynamo cannot branch within a generator)
        if x == wanted:
            return True
    return False
