"""Reads and writes files of tensors, mapped into memory rather than loaded."""

from __future__ import annotations

import math
import os
import pickle
import secrets
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from fuser_dist.errors import FuserError


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a safetensors or torch file. Nested dictionaries give dotted names."""
    if not path.is_file():
        raise FuserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    try:
        content = safetensors.torch.load_file(path) if _is_safetensors(path) else _load(path)
    except OSError as error:
        raise FuserError(f"cannot read {path}: {error.strerror or error}") from error
    except (
        safetensors.SafetensorError,
        pickle.UnpicklingError,
        EOFError,
        RuntimeError,
        ValueError,
    ) as error:
        kind = "safetensors file" if _is_safetensors(path) else "torch.save file of plain tensors"
        raise FuserError(f"cannot read {path}: it is damaged, or is not a {kind}") from error
    if not (tensors := dict(_flatten(content))):
        raise FuserError(f"{path} holds neither a tensor nor a dictionary of tensors")
    return tensors


def check_writable(path: Path) -> None:
    """Fails before the work is done, rather than after."""
    if path.exists() and not path.is_file():
        raise FuserError(f"cannot write {path}: it is not a file")
    with _writing(path):
        tempfile.TemporaryFile(dir=path.resolve().parent).close()


def write_tensors(path: Path, tensors: dict[str, torch.Tensor]) -> None:
    with replacing(path) as draft:
        (safetensors.torch.save_file if _is_safetensors(path) else torch.save)(tensors, draft)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A new file that takes the place of `path` once it is whole and on the disk."""
    target = path.resolve()
    draft = target.with_name(f".fuser-dist-{secrets.token_hex(4)}.part")
    try:
        with _writing(path):
            draft.touch()
            mode = (target if target.exists() else draft).stat().st_mode
            yield draft
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.chmod(mode)
            draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def tensor_beside(path: Path, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor that lives on the disk of `path`, and so may be larger than memory."""
    with _writing(path), tempfile.NamedTemporaryFile(dir=path.resolve().parent) as file:
        # Reserved now, since a full disk would later be a bus error.
        os.posix_fallocate(file.fileno(), 0, math.prod(shape) * dtype.itemsize)
        flat = torch.from_file(file.name, shared=True, size=math.prod(shape), dtype=dtype)
    return flat.view(*shape)


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, RuntimeError, safetensors.SafetensorError) as error:
        raise FuserError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from error


def _is_safetensors(path: Path) -> bool:
    return path.suffix.lower() == ".safetensors"


class _Skipped:
    """Stands in for the classes of a checkpoint's configuration, whose code must not run."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _load(path: Path) -> Any:
    foreign = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    with torch.serialization.safe_globals([(_Skipped, name) for name in foreign]):
        return torch.load(path, map_location="cpu", mmap=True, weights_only=True)


def _flatten(content: Any, name: str = "") -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(content, torch.Tensor):
        yield name, content.detach()
    elif isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten(value, f"{name}.{key}" if name else str(key))
