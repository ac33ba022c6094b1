"""The state of `__torch_function__` in which tracers expect to start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def outside_function_modes() -> Iterator[None]:
    """Switched on, and with no mode.

    A graph runs with it switched off, since Dynamo has written what the modes do into the graph.
    But our own tracer needs a mode.
    """
    depth = torch._C._len_torch_function_stack()
    stack = [torch._C._pop_torch_function_stack() for _ in range(depth)]
    try:
        with torch._C._EnableTorchFunction():
            yield
    finally:
        for mode in reversed(stack):
            torch._C._push_on_torch_function_stack(mode)
