"""The traces that Dynamo keeps of each function, and how to be rid of them with all they hold."""

from __future__ import annotations

import types
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._C._dynamo import eval_frame

MOST_TRACES = 256
"""Of one function. Past it they are dropped, and traced again when they are needed."""


@dataclass(eq=False)
class _Traces:
    code: types.CodeType
    count: int = 0
    finalizers: list[Any] = field(default_factory=list)
    """Each keeps a trace's guards for as long as a class or a function that they check."""


_traces: dict[int, _Traces] = {}
"""By the code's id, since the entries of different functions are equal."""
surplus: set[_Traces] = set()
"""Those that are to be dropped."""


@contextmanager
def adding_to(code: types.CodeType) -> Iterator[None]:
    """Within it Dynamo makes one more trace of that code."""
    traces = _traces.setdefault(id(code), _Traces(code))

    def finalize(*arguments: Any) -> Any:
        traces.finalizers.append(finalizer := weakref.finalize(*arguments))
        return finalizer

    noting = types.SimpleNamespace(**vars(weakref) | {"finalize": finalize})
    with mock.patch.object(torch._dynamo.guards, "weakref", noting):
        yield
    traces.count += 1
    if traces.count > MOST_TRACES:
        surplus.add(traces)


def make_all_surplus() -> None:
    surplus.update(_traces.values())


def drop_surplus() -> None:
    """No thread may be within a callback."""
    while surplus:
        traces = surplus.pop()
        del _traces[id(traces.code)]
        eval_frame.reset_code(traces.code)
        for finalizer in traces.finalizers:
            finalizer.detach()
