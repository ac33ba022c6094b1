"""Compiled kernels on disk, shared by a user's ranks and runs.

An entry is a checksum and a cubin. It appears by an atomic rename, and one that is damaged counts
as missing. The cache only ever saves time: where it cannot be used, kernels are compiled again.
"""

from __future__ import annotations

import hashlib
import os
import stat
import tempfile
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

from filelock import FileLock

from fuser_dist import environment

LIMIT = 128 * 2**20
"""The most bytes kept. The entries that were used longest ago go first."""

_CHECKSUM = hashlib.sha256().digest_size
_PATIENCE = 60
"""The seconds for which a rank waits for another that is making the same entry."""


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which must depend on nothing but `key`."""
    directory = environment.cache_directory() / f"kernels-{os.getuid()}"
    entry = directory / hashlib.sha256(key.encode()).hexdigest()
    with ExitStack() as turn:
        # All ranks want a kernel at the same moment, and one can compile it for the rest.
        with suppress(OSError, NotImplementedError):
            _require_private(directory)
            turn.enter_context(FileLock(directory / "locks" / entry.name[:3], _PATIENCE))
        return _read_or_make(entry, make)


def _read_or_make(entry: Path, make: Callable[[], bytes]) -> bytes:
    with suppress(OSError):
        _require_private(entry.parent)
        stored = entry.read_bytes()
        if stored[:_CHECKSUM] == hashlib.sha256(stored[_CHECKSUM:]).digest():
            with suppress(OSError):
                entry.touch()
            return stored[_CHECKSUM:]
    content = make()
    try:
        _publish(entry, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(
            f"compiled kernels cannot be kept in {entry.parent} ({error.strerror}), so every "
            "run compiles them again. Set FUSER_CACHE_DIR to a directory of your own.",
            stacklevel=1,
        )
    return content


def _require_private(directory: Path) -> None:
    """Whoever can write here can run code on this user's GPU."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = directory.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise PermissionError(0, "it is not private to this user")


def _publish(entry: Path, content: bytes) -> None:
    _require_private(entry.parent)
    with tempfile.NamedTemporaryFile(dir=entry.parent, delete=False) as draft:
        draft.write(content)
    with suppress(FileNotFoundError):  # Another rank may have trimmed the draft.
        os.replace(draft.name, entry)
    _trim(entry.parent)


def _trim(directory: Path) -> None:
    """Drafts that a killed writer left behind age out like entries."""
    files = []
    for file in filter(os.DirEntry.is_file, os.scandir(directory)):
        with suppress(FileNotFoundError):  # Another rank may be trimming too.
            files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        kept += size
        if kept > LIMIT:
            Path(path).unlink(missing_ok=True)
