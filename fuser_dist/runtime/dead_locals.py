"""Frees the tiles that Python frames hold and will never read again.

A model's `forward` keeps every local until it returns. In Boltz-2 the initial pairs, the relative
positions and diffusion's biases are so held through the confidence module: 1.5 kB a pair.
"""

from __future__ import annotations

import ctypes
import dis
import sys
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from torch.distributed.tensor import DTensor

_SEE_ALL_LOCALS = {"locals", "vars", "eval", "exec"}


def release_dead_tiles(frame: FrameType | None, outermost: CodeType) -> None:
    """In `frame` and its callers, up to the one that runs `outermost`."""
    frames = []
    while frame and frame.f_code is not outermost:
        frames.append(frame)
        frame = frame.f_back
    for each in frames if frame else ():
        if dead := _dead_at(each.f_code, each.f_lasti):
            _release(each, dead)


@lru_cache(1024)
def _dead_at(code: CodeType, offset: int) -> frozenset[str]:
    """The locals that no instruction loads which may still run: a later one, or one in a loop."""
    if _SEE_ALL_LOCALS.intersection(code.co_names):
        return frozenset()
    instructions, first, loaded = list(dis.get_instructions(code)), offset, set[str]()
    for each in reversed(instructions):
        if each.offset < first:
            break
        if each.opcode in dis.hasjrel or each.opcode in dis.hasjabs:
            first = min(first, each.argval)
        elif "LOAD_FAST" in each.opname:
            loaded.update(each.argval if isinstance(each.argval, tuple) else [each.argval])
    return frozenset(code.co_varnames) - loaded - set(code.co_cellvars)


def _release(frame: FrameType, dead: frozenset[str]) -> None:
    variables = frame.f_locals
    for name in dead:
        if _holds_tiles(variables.get(name)):
            variables[name] = None
    if sys.version_info < (3, 13):
        # `f_locals` is a copy there, which would itself keep every value alive.
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), ctypes.c_int(0))
        variables.clear()


def _holds_tiles(value: Any) -> bool:
    items = value.values() if type(value) is dict else value if type(value) in (list, tuple) else ()
    return isinstance(value, DTensor) or any(isinstance(item, DTensor) for item in items)
