"""The state of torch's modes in which tracers expect to start."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes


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


@contextmanager
def outside_dispatch_modes() -> Iterator[None]:
    """A caller's mode, such as one that counts FLOPs, is to see only the ops that really run.

    Guards hold the thread's dispatch keys, which say whether there is a mode. So an idle one takes
    its place, or no trace would serve a second call.
    """
    with _disable_current_modes() as hidden, _Idle() if hidden else nullcontext():
        yield


class _Idle(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Torch notes if any mode answers otherwise, and its guards read that too."""
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return op(*args, **kwargs or {})
