"""Replaces a file atomically, and clears away the drafts of saves that were killed.

A draft lies in a folder of its own beside the file, since safetensors makes a temporary file next
to whatever it writes. The saver holds a lock in that folder, which the kernel releases at its
death.
"""

from __future__ import annotations

import fcntl
import os
import re
import secrets
import shutil
import socket
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import safetensors

from fuser_dist.errors import FuserError

_FOLDER = re.compile(r"\.fuser-dist(-[0-9a-f]{8}){1,2}\.part")
"""A host and a random number. Release 0.1 leaves a plain file, with no host and no lock."""
_LOCK = "lock"
_IDLE_SECONDS = 3600


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    with write_errors(path):
        target = path.resolve()
        with _locked_folder(target.parent) as folder:
            draft = folder / _draft_name(target)
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)


def clear_abandoned(target: Path) -> None:
    """Those beside `target`. One that cannot be judged or removed, as another user's, is left."""
    for folder in target.parent.glob(".fuser-dist-*.part"):
        with suppress(OSError):
            if not _FOLDER.fullmatch(folder.name) or not _is_abandoned(folder, target):
                continue
            if folder.is_dir():
                shutil.rmtree(folder)
            else:
                folder.unlink()


@contextmanager
def write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FuserError:
        raise
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        # torch.save reports a full disk as a wrong position, raised while handling the true error.
        first = error.__context__ if isinstance(error.__context__, OSError) else error
        cause = getattr(first, "strerror", None) or first
        raise FuserError(f"cannot write {path}: {cause}") from error


@contextmanager
def _locked_folder(parent: Path) -> Iterator[Path]:
    folder = parent / f"{_host_prefix()}{secrets.token_hex(4)}.part"
    folder.mkdir()
    try:
        unlocked = folder / "unlocked"
        with unlocked.open("wb") as lock:
            # The lock gets its name only once it is held. Some file systems have no locks.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_EX)
                unlocked.rename(folder / _LOCK)
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _is_abandoned(folder: Path, target: Path) -> bool:
    """Lustre and NFS may keep locks local, so a free one proves little of another host's draft.

    A draft of `target` itself goes at once, since a requeued job often starts on another host.
    """
    if (folder / _LOCK).exists():
        with (folder / _LOCK).open("r+b") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                return False
        if folder.name.startswith(_host_prefix()) or (folder / _draft_name(target)).exists():
            return True
    last_write = max(part.stat().st_mtime for part in (folder, *folder.glob("*")))
    return time.time() - last_write > _IDLE_SECONDS


def _host_prefix() -> str:
    return f".fuser-dist-{_digest(socket.gethostname())}-"


def _draft_name(target: Path) -> str:
    return f"draft-{_digest(target.name)}"


def _digest(name: str) -> str:
    return f"{zlib.crc32(os.fsencode(name)):08x}"
