"""Checks a file that a command will write, before the work is done rather than after."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Mapping
from pathlib import Path

from fuser_dist.cli.files import drafts, reading, results
from fuser_dist.errors import FuserError


def prepare(path: Path) -> None:
    """Makes sure that `path` can be replaced, and clears its folder of abandoned drafts."""
    with drafts.write_errors(path):
        if path.exists() and not path.is_file():
            raise FuserError(f"cannot write {path}: it is not a file")
        # A rename would succeed over a file that its owner has protected.
        if path.exists() and not _is_writable(path):
            raise FuserError(f"cannot write {path}: it is read-only")
        target = path.resolve()
        drafts.clear_abandoned(target)
        tempfile.TemporaryFile(dir=target.parent).close()


def check_result(path: Path, inputs: Mapping[str, Path | None]) -> None:
    """A result may replace an earlier one, but no input, no other tensors and no document."""
    prepare(path)
    if not path.exists():
        return
    for flag, given in inputs.items():
        if given and os.path.exists(given) and path.samefile(given):
            raise FuserError(f"--output {path} is the same file as {flag} {given}: name another")
    if _holds_tensors(path):
        is_kept = not results.is_result(path)
    else:
        is_kept = path.stat().st_size > 0 and path.suffix.lower() not in results.SUFFIXES
    if is_kept:
        raise _kept(path, "something other than a result")


def check_page(path: Path) -> None:
    prepare(path)
    if path.exists() and _holds_tensors(path):
        raise _kept(path, "tensors or an archive")


def _is_writable(path: Path) -> bool:
    """The mode is looked at too, since root has access to everything."""
    write_bits = stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH
    return os.access(path, os.W_OK) and bool(path.stat().st_mode & write_bits)


def _holds_tensors(path: Path) -> bool:
    with drafts.write_errors(path):
        return reading.format_of(path) is not None


def _kept(path: Path, content: str) -> FuserError:
    return FuserError(f"{path} holds {content}, and is not overwritten: name another, or remove it")
