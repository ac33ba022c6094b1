"""Finds the user's own line in a stack."""

from __future__ import annotations

import linecache
import re
from collections.abc import Iterable
from pathlib import Path
from types import FrameType

import torch
from torch import fx

from fuser_dist.ir.graph import Source

_TORCH = f"{Path(torch.__file__).parent}/"
_PACKAGE = Path(__file__).parents[1]
_CAPTURE = (f"{_PACKAGE}/frontend/", f"{_PACKAGE}/runtime/")


def is_torchs(path: str) -> bool:
    return path.startswith(_TORCH)


def users_line_among(stack: Iterable[tuple[str, int]]) -> Source | None:
    """`stack` holds paths and line numbers, outermost first."""
    for path, line in reversed(list(stack)):
        if not is_torchs(path) and not path.startswith(_CAPTURE):
            return Source(path, line, linecache.getline(path, line).strip())
    return None


def users_line(frame: FrameType | None) -> Source | None:
    """Of the running frame, or of its nearest caller outside torch."""
    while frame and is_torchs(frame.f_code.co_filename):
        frame = frame.f_back
    return users_line_among([(frame.f_code.co_filename, frame.f_lineno)]) if frame else None


def users_line_of(node: fx.Node) -> Source | None:
    if "source" not in node.meta:
        stack = re.findall(r'^ *File "(.*)", line (\d+)', node.stack_trace or "", re.MULTILINE)
        node.meta["source"] = users_line_among((path, int(line)) for path, line in stack)
    source: Source | None = node.meta["source"]
    return source
