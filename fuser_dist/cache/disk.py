"""Bytes on disk, shared by a user's ranks and runs.

An entry is a checksum and its content. It appears by an atomic rename, and one that is damaged
counts as missing. The cache only ever saves time: where it cannot be used, all is compiled again.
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

LIMIT = 256 * 2**20
"""The most bytes kept. The entries that were used longest ago go first."""

_CHECKSUM = hashlib.sha256().digest_size
_PATIENCE = 60
"""The seconds for which a rank waits for another that is making the same entry."""

_room: dict[Path, int] = {}
"""The bytes that may be written to a directory before it is trimmed, which lists all of it."""


def cached(key: str, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, which must depend on nothing but `key`."""
    entry = _entry(key)
    with ExitStack() as turn:
        # All ranks want a kernel at the same moment, and one can compile it for the rest.
        with suppress(OSError, NotImplementedError):
            _require_private(entry.parent)
            turn.enter_context(FileLock(entry.parent / "locks" / entry.name[:3], _PATIENCE))
        if (content := read(key)) is None:
            write(key, content := make())
        return content


def read(key: str) -> bytes | None:
    entry = _entry(key)
    with suppress(OSError):
        _require_private(entry.parent)
        stored = entry.read_bytes()
        if stored[:_CHECKSUM] == hashlib.sha256(stored[_CHECKSUM:]).digest():
            with suppress(OSError):
                entry.touch()
            return stored[_CHECKSUM:]
    return None


def write(key: str, content: bytes) -> None:
    entry = _entry(key)
    try:
        _publish(entry, hashlib.sha256(content).digest() + content)
    except OSError as error:
        warnings.warn(
            f"plans and kernels cannot be kept in {entry.parent} ({error.strerror}), so every "
            "run compiles them again. Set FUSER_CACHE_DIR to a directory of your own.",
            stacklevel=1,
        )


def _entry(key: str) -> Path:
    directory = environment.cache_directory() / f"kernels-{os.getuid()}"
    return directory / hashlib.sha256(key.encode()).hexdigest()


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
    _room[entry.parent] = _room.get(entry.parent, 0) - len(content)
    if _room[entry.parent] < 0:
        _room[entry.parent] = LIMIT // 32
        _trim(entry.parent, LIMIT - LIMIT // 4)


def _trim(directory: Path, most: int) -> None:
    """Drafts that a killed writer left behind age out like entries."""
    files = []
    for file in filter(os.DirEntry.is_file, os.scandir(directory)):
        with suppress(FileNotFoundError):  # Another rank may be trimming too.
            files.append((file.stat().st_mtime_ns, file.stat().st_size, file.path))
    kept = 0
    for _, size, path in sorted(files, reverse=True):
        kept += size
        if kept > most:
            Path(path).unlink(missing_ok=True)
