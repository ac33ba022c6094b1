"""The traces that Dynamo keeps of each function, what it learns from them, and their end."""

from __future__ import annotations

import copy
import types
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager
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
_numbers_seen: dict[tuple[int, Hashable], Any] = {}
"""By the code's id and the mesh. They outlive the traces."""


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


def with_numbers_seen(
    code: types.CodeType, mesh: Hashable, is_rehearsal: bool
) -> AbstractContextManager[Any]:
    """Dynamo makes a number an argument of the graph once it has seen another in its place.

    It would pool what all entries have seen, and what one rank has seen alone. The ranks of a
    mesh would then trace different programs.
    """
    pgo: Any = torch._dynamo.pgo
    seen = _numbers_seen.setdefault((id(code), mesh), defaultdict(pgo.CodeState))
    return mock.patch.object(pgo, "_CODE_STATE", copy.deepcopy(seen) if is_rehearsal else seen)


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
