"""Finds a pair tensor and its mask in a user's file."""

from __future__ import annotations

from pathlib import Path

import torch

from fuser_dist.cli.files import read_tensors
from fuser_dist.cli.options import DTYPES
from fuser_dist.errors import FuserError
from fuser_dist.units import format_dtype


def read_pairs(path: Path) -> tuple[torch.Tensor, torch.Tensor | None]:
    """z, [..., N, N, C], and a view of its mask as [..., N, N]."""
    tensors = read_tensors(path)
    if len(tensors) == 1:
        tensors = {"z": next(iter(tensors.values()))}
    if "z" not in tensors:
        raise FuserError(f"{path} has no tensor named z; it has {', '.join([*tensors][:6])}")
    z = tensors["z"]
    if z.ndim < 3 or z.shape[-3] != z.shape[-2] or z.numel() == 0:
        raise FuserError(f"z in {path} has the shape {list(z.shape)}, not [..., N, N, channels]")
    if z.dtype not in DTYPES.values():
        raise FuserError(f"z in {path} is {format_dtype(z.dtype)}, not {' or '.join(DTYPES)}")

    name = next((name for name in ("pair_mask", "mask") if name in tensors), None)
    if name is None:
        if others := [name for name in tensors if "mask" in name.lower()]:
            raise FuserError(f"{path} has {others[0]}, but a mask must be named mask or pair_mask")
        return z, None
    mask, pairs = tensors[name], z.shape[:-1]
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
