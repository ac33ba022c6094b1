"""Two ways in which Dynamo would not find a number that a container holds."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch


@contextmanager
def changed_numbers_compared() -> Iterator[None]:
    """Numbers that have changed between calls are arguments of the graph. For `3 in numbers`,
    Dynamo would look only at those that are still constants."""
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


def equal_keys_matched() -> AbstractContextManager[Any]:
    """Torch 2.7 takes 3 and 3.0 for different keys of a dict or a set."""
    keys = getattr(torch._dynamo.variables.ConstDictVariable, "_HashableTracker", None)
    if not (are_equal := getattr(keys, "_eq_impl", None)):
        return nullcontext()

    def equal(a: Any, b: Any) -> Any:
        are_numbers = isinstance(a, int | float) and isinstance(b, int | float)
        return a == b if are_numbers else are_equal(a, b)

    return mock.patch.object(keys, "_eq_impl", staticmethod(equal))


def _contains(items: Iterable[Any], wanted: Any) -> bool:
    for x in items:  # noqa: SIM110 (older versions of Dynamo cannot branch within a generator)
        if x == wanted:
            return True
    return False
