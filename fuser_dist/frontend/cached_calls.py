"""Calls of a function under `functools.lru_cache`, which Dynamo would trace past its cache.

We show Dynamo the call as an attribute. It guards the value as it does any other that it reads, and
fetches it, by a real call, whenever the frame runs.
"""

from __future__ import annotations

import functools
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

States = dict[Callable[[Any], None], Any]
"""The state of each random generator, by the function that sets it."""


class _CachedCall(functools.partial[Any]):
    @property
    def result(self) -> Any:
        return self()


@contextmanager
def caches_honoured() -> Iterator[None]:
    wrappers = torch._dynamo.variables.functions.WrapperUserFunctionVariable
    trace_through = wrappers.call_function
    drawn: States = {}

    def call(self: Any, tracer: Any, arguments: list[Any], keywords: dict[str, Any]) -> Any:
        function = self.wrapper_obj
        if not hasattr(function, "cache_info") or f"{function.__module__}.".startswith("torch."):
            return trace_through(self, tracer, arguments, keywords)
        given = [self.obj, *arguments] if hasattr(self, "obj") else arguments
        named = {name: _key(x, function) for name, x in keywords.items()}
        cached = _CachedCall(function, *(_key(x, function) for x in given), **named)
        before, result, after = _states(), cached(), _states()
        drawn.update({setter: x for setter, x in after.items() if x != before.get(setter)})
        return _as_attribute(tracer, self.source, cached, result)

    try:
        with mock.patch.object(wrappers, "call_function", call):
            yield
    finally:
        # Dynamo has rewound the generators, but what filled a cache is not drawn again.
        for setter, state in drawn.items():
            setter(state)


def _key(variable: Any, function: Callable[..., Any]) -> Any:
    """The value of an argument, which the trace then relies on."""
    variable = variable.realize()
    if variable.is_python_constant():
        return variable.as_python_constant()
    if isinstance(variable, torch._dynamo.variables.UserDefinedObjectVariable) and variable.source:
        return variable.guard_as_python_constant()
    raise torch._dynamo.exc.Unsupported(f"{function.__name__} looks in its cache")


def _as_attribute(tracer: Any, function_source: Any, cached: _CachedCall, result: Any) -> Any:
    guards, sources = torch._dynamo.guards, torch._dynamo.source
    if function_source:
        guards.install_guard(function_source.make_guard(guards.GuardBuilder.ID_MATCH))
    holder = sources.GlobalSource(tracer.output.install_global("__cached_call", cached))
    build = torch._dynamo.variables.VariableTracker.build
    return build(tracer, result, sources.AttrSource(holder, "result"))


def _states() -> States:
    states: States = {random.setstate: random.getstate(), _set_cpu: torch.get_rng_state().tolist()}
    if torch.cuda.is_initialized():
        states[_set_cuda] = torch.cuda.get_rng_state().tolist()
    return states


def _set_cpu(state: list[int]) -> None:
    torch.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))


def _set_cuda(state: list[int]) -> None:
    torch.cuda.set_rng_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
