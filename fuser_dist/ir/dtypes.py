"""What every stage assumes of dtypes."""

from __future__ import annotations

import torch

HALVES = (torch.bfloat16, torch.float16)
QUARTERS = (torch.float8_e4m3fn, torch.float8_e5m2)


def widened(dtype: torch.dtype) -> torch.dtype:
    """What sums, formulas and a kernel's registers hold it in. Half types exist only in memory."""
    return torch.float32 if dtype in HALVES else dtype


def partial_dtype(dtype: torch.dtype) -> torch.dtype:
    """What a share of a sum is kept in. A share can overflow float16 where the sum does not.

    bfloat16 has the range of float32, and half its bytes.
    """
    return torch.float32 if dtype == torch.float16 else dtype


def is_inexact(dtype: torch.dtype) -> bool:
    """Only these have gradients."""
    return dtype.is_floating_point or dtype.is_complex


def format_dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
