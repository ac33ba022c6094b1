"""Reads files of tensors, mapped into memory where their format allows."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors.torch
import torch

from fuser_dist.cli.files import pickles
from fuser_dist.errors import FuserError

Format = Literal["safetensors", "zip", "npy", "pickle"]

_SIGNATURES: dict[bytes, Format] = {b"PK\x03\x04": "zip", b"\x93NUMPY": "npy", b"\x80": "pickle"}
_MISTAKES = {
    b"version https://git-lfs": "a Git LFS pointer: fetch the file with git lfs pull",
    b"\x1f\x8b": "compressed with gzip: unpack it",
    b"\x89HDF": "an HDF5 file, not a safetensors, torch or NumPy file",
    b"<": "a web page, perhaps from a download that failed",
}


def format_of(path: Path) -> Format | None:
    """By its first bytes, since names such as .ckpt and .bin are given to every format."""
    head = _head(path)
    # safetensors begins with the 8-byte length of a JSON object.
    if head[4:9] == b"\0\0\0\0{":
        return "safetensors"
    return next((each for start, each in _SIGNATURES.items() if head.startswith(start)), None)


def read_entries(path: Path) -> dict[str, Any]:
    """All that a file holds, tensor or not. Nested dictionaries give dotted names."""
    with _read_errors(path):
        match format_of(path):
            case "safetensors":
                content: Any = safetensors.torch.load_file(path)
            case "zip":
                content = _load_npz(path) if _is_npz(path) else pickles.load_archive(path)
            case "npy":
                content = np.load(path, mmap_mode="c", allow_pickle=False)
            case "pickle":
                content = pickles.load_legacy(path)
            case None:
                raise FuserError(f"{path} is {_mistake(_head(path))}")
        return dict(_flatten(content))


def read_tensors(path: Path) -> dict[str, torch.Tensor]:
    """The tensors of a file, and its NumPy arrays of numbers."""
    entries = read_entries(path).items()
    tensors = {name: as_tensor(x, f"{name} in {path}") for name, x in entries if is_array(x)}
    if not tensors:
        raise FuserError(
            f"{path} holds neither a tensor nor a dictionary of tensors: "
            "of a module, save its state_dict()"
        )
    return tensors


def read_metadata(path: Path) -> dict[str, str]:
    """Only safetensors files have any."""
    with _read_errors(path):
        if format_of(path) != "safetensors":
            return {}
        with safetensors.safe_open(path, "pt") as file:
            return file.metadata() or {}


def is_array(entry: Any) -> bool:
    if isinstance(entry, np.ndarray):
        return entry.dtype.kind in "biuf"
    return isinstance(entry, torch.Tensor)


def as_tensor(entry: Any, what: str) -> torch.Tensor:
    """Of a tensor, an array or nested lists. `what` names it in an error."""
    if isinstance(entry, torch.Tensor):
        return entry.detach()
    try:
        if not is_array(array := np.asarray(entry)):
            raise TypeError(array.dtype)
        return torch.from_numpy(array.astype(array.dtype.newbyteorder("="), copy=False))
    except (TypeError, ValueError, RuntimeError) as error:
        raise FuserError(
            f"{what} is not a tensor, an array or a rectangular list of numbers"
        ) from error


def dense(tensor: torch.Tensor, what: str) -> torch.Tensor:
    """The values of a tensor from a file, which may have been saved in a form that lacks them."""
    if tensor.is_meta:
        raise FuserError(f"{what} was saved from the meta device, and has no values")
    if type(tensor) is not torch.Tensor or tensor.is_nested:
        raise FuserError(f"{what} is a sharded or nested tensor: save it whole, as a plain one")
    if tensor.is_complex() or tensor.is_quantized:
        raise FuserError(f"{what} is {tensor.dtype}, which is not supported")
    return tensor.to_dense()


@contextmanager
def _read_errors(path: Path) -> Iterator[None]:
    try:
        if not path.is_file():
            raise FuserError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
        yield
    except FuserError:
        raise
    except OSError as error:
        raise FuserError(f"cannot read {path}: {error.strerror or error}") from error
    except MemoryError as error:
        raise FuserError(f"cannot read {path}: it is larger than the memory") from error
    # Given damaged bytes, the libraries raise errors of every class.
    except Exception as error:
        if isinstance(error, ValueError) and re.search("allow_pickle|Python objects", str(error)):
            raise FuserError(
                f"{path} holds pickled Python objects, whose code is not run. "
                "Save arrays of numbers, as by numpy.savez(file, z=z, mask=mask)"
            ) from error
        cause = str(error).partition("\n")[0][:120] or type(error).__name__
        raise FuserError(f"cannot read {path}: it is damaged or incomplete ({cause})") from error


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(32)


def _mistake(head: bytes) -> str:
    if not head:
        return "empty"
    known = (text for start, text in _MISTAKES.items() if head.startswith(start))
    return next(known, "not a safetensors, torch or NumPy file")


def _is_npz(path: Path) -> bool:
    with zipfile.ZipFile(path) as archive:
        return all(name.endswith(".npy") for name in archive.namelist())


def _load_npz(path: Path) -> dict[str, Any]:
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _flatten(content: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(content, Mapping):
        for key, value in content.items():
            yield from _flatten(value, f"{name}.{key}" if name else str(key))
    else:
        yield name, np.asarray(content) if isinstance(content, pickles.Array) else content
