"""What one process has compiled, kept on disk for the next: plans, CUDA source and cubins."""

from __future__ import annotations

import hashlib
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import torch

from fuser_dist.cache import disk, plain

Result = TypeVar("Result")


def _digest_of_compiler() -> str:
    """Of our own source, and of the torch whose ops it calls."""
    digest, root = hashlib.sha256(torch.__version__.encode()), Path(__file__).parents[2]
    for package in plain.PACKAGES:
        for path in sorted((root / package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()


COMPILER = _digest_of_compiler()
"""Taken on import, since an upgrade may replace the files under a running process."""


def remembered(given: object, make: Callable[[], Result]) -> Result:
    """What `make` returns, which must depend on nothing but `given` and the compiler itself.

    It is made anew if either is not plain data, as a graph with a user's own op is not.
    """
    try:
        key = f"{COMPILER}\n{plain.dumps(given)}"
    except plain.NotPlain:
        return make()
    if (stored := disk.read(key)) is not None:
        found: Result = plain.loads(zlib.decompress(stored).decode())
        return found
    result = make()
    try:
        text = plain.dumps(result)
    except plain.NotPlain:
        return result
    disk.write(key, zlib.compress(text.encode(), level=1))
    return result
