"""Finds a pair tensor and its mask in a user's file."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from fuser_dist.cli.files import reading
from fuser_dist.cli.options import DTYPES
from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import format_dtype

_MASKS = ("pair_mask", "mask")


def read_pairs(path: Path) -> tuple[torch.Tensor, torch.Tensor | None]:
    """z, [..., N, N, C], and a view of its mask as [..., N, N]."""
    entries = {name: x for name, x in reading.read_entries(path).items() if x is not None}

    def take(name: str) -> torch.Tensor:
        what = f"{name or 'z'} in {path}"
        return reading.dense(reading.as_tensor(entries.pop(name), what), what)

    z = take(_name_of_z(path, entries))
    if z.ndim < 3 or z.shape[-3] != z.shape[-2] or z.numel() == 0:
        raise FuserError(f"z in {path} has the shape {list(z.shape)}, not [..., N, N, channels]")
    if z.dtype not in DTYPES.values():
        raise FuserError(f"z in {path} is {format_dtype(z.dtype)}, not {' or '.join(DTYPES)}")

    name = next((name for name in _MASKS if name in entries), None)
    if name is None:
        if others := [name for name, x in entries.items() if _may_be_mask(name, x)]:
            raise FuserError(f"{path} has {others[0]}, but a mask must be named mask or pair_mask")
        return z, None
    mask, pairs = take(name), z.shape[:-1]
    leading = zip(reversed(mask.shape[:-2]), reversed(pairs[:-2]), strict=False)
    if (
        mask.ndim > len(pairs)
        or mask.shape[-2:] != pairs[-2:]
        or any(extent not in (1, wanted) for extent, wanted in leading)
    ):
        raise FuserError(
            f"{name} in {path} has the shape {list(mask.shape)}, "
            f"but z of {list(z.shape)} needs a mask of pairs, {list(pairs)}"
        )
    return z, mask.expand(pairs)


def _name_of_z(path: Path, entries: Mapping[str, Any]) -> str:
    """A file's only tensor needs no name. An array counts where there is no tensor."""
    if "z" in entries:
        return "z"
    arrays = [name for name, x in entries.items() if reading.is_array(x)]
    if not arrays:
        raise FuserError(f"{path} holds neither a tensor nor a dictionary of tensors")
    tensors = [name for name in arrays if isinstance(entries[name], torch.Tensor)]
    candidates = [name for name in tensors or arrays if name not in _MASKS]
    if len(candidates) != 1:
        raise FuserError(f"{path} has no tensor named z; it has {', '.join(arrays[:6])}")
    return candidates[0]


def _may_be_mask(name: str, entry: Any) -> bool:
    """Settings such as use_mask or masked_chains are not masks."""
    if "mask" not in name.lower():
        return False
    if isinstance(entry, list | tuple):
        return bool(entry) and not isinstance(entry[0], str)
    return reading.is_array(entry) or name.lower().rpartition(".")[2] in _MASKS
