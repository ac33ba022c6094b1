"""Refuses sizes that are past a limit or past the memory, before anything is allocated."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Sequence

import torch
from torch import nn

from fuser_dist.errors import FuserError
from fuser_dist.explain.units import format_bytes
from fuser_dist.problem import MOST_ELEMENTS


def check_elements(shape: Sequence[int]) -> None:
    if math.prod(shape) > MOST_ELEMENTS:
        raise FuserError(
            f"a tensor of {list(shape)} is past the limit of 2^48 elements: "
            "lower --tokens, --channels or --batch"
        )


def check_weights(block: Callable[[], nn.Module], channels: int, blocks: int) -> None:
    """Weights are drawn on the host, whatever device they are for."""
    check_elements((channels, channels))
    with torch.device("meta"):
        needed = blocks * sum(parameter.nbytes for parameter in block().parameters())
    check_memory("the weights", needed, host_memory(), "lower --channels or --blocks")


def check_tiles(shape: Sequence[int], dtype: torch.dtype, mesh: Sequence[int], memory: int) -> None:
    """Of a pair tensor, [B, N, N, C], whose first three dimensions are split over `mesh`."""
    *pairs, channels = shape
    tile = [math.ceil(extent / ranks) for extent, ranks in zip(pairs, mesh, strict=True)]
    needed = 2 * math.prod(tile) * channels * dtype.itemsize
    check_memory("a rank's input and output", needed, memory, "lower --tokens, or enlarge --mesh")


def check_memory(what: str, needed: int, memory: int, advice: str) -> None:
    if needed > memory:
        raise FuserError(
            f"{what} need {format_bytes(needed)}, but the memory is {format_bytes(memory)}: "
            f"{advice}"
        )


def host_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
