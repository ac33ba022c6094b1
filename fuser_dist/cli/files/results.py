"""Writes the result of `run`, and knows an earlier one."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import safetensors.torch
import torch

from fuser_dist.cli.files import reading
from fuser_dist.cli.files.drafts import replacing, write_errors
from fuser_dist.errors import FuserError

_NUMPY_SUFFIXES = (".npy", ".npz")
SUFFIXES = (".pt", ".pth", ".safetensors", *_NUMPY_SUFFIXES)


def check_dtype(path: Path, dtype: torch.dtype) -> None:
    if path.suffix.lower() in _NUMPY_SUFFIXES and dtype == torch.bfloat16:
        raise FuserError("NumPy has no bfloat16: change --dtype, or name a .safetensors --output")


def is_result(path: Path) -> bool:
    """Whether it holds a z and nothing else. The array of a .npy file has no name."""
    try:
        return reading.format_of(path) == "npy" or list(reading.read_entries(path)) == ["z"]
    except FuserError:
        return False


def write_z(path: Path, z: torch.Tensor) -> None:
    """In the format that the suffix names, or else torch's."""
    with replacing(path) as draft:
        if (suffix := path.suffix.lower()) == ".safetensors":
            safetensors.torch.save_file({"z": z}, draft)
            return
        with draft.open("wb") as file:
            if suffix == ".npy":
                np.save(file, z.numpy())
            elif suffix == ".npz":
                np.savez(file, z=z.numpy())
            else:
                torch.save({"z": z}, file)


def tensor_beside(path: Path, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An empty tensor that lives on the disk of `path`, and so may be larger than memory.

    Its file has no name, so nothing is left of it after a kill.
    """
    size = math.prod(shape) * dtype.itemsize
    with write_errors(path), tempfile.TemporaryFile(dir=path.resolve().parent) as file:
        # Reserved now, since a full disk would later be a bus error.
        os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(*shape)
