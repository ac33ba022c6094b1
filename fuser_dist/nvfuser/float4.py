"""4-bit floats. Within a fusion each is a byte of its own, which holds its code.

    code     0    1    2    3    4    5    6    7        and 8 more for a negative number
    number   0    0.5  1    1.5  2    3    4    6

Torch has them only in pairs along a tensor's innermost dimension, the first in a byte's low half.
So inputs are unpacked before the compiled program runs, and outputs are packed after it.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.nvfuser.enums import DataType

CODE: torch.dtype = DataType.Float4_e2m1fn.value
LARGEST, WIDEST_STEP = 6.0, 2.0
_SIGN = 8


def encoded(x: torch.Tensor) -> torch.Tensor:
    """Rounds to the nearest, and a tie to the even code. It saturates, as the hardware does."""
    x = x if x.dtype == torch.float64 else x.float()
    size = x.abs()
    small = torch.where(size < 2, (size * 2).round(), size.round() + 2)
    code = torch.where(size < 4, small, torch.where(size <= 5, 6, 7))
    is_negative = (x < 0) | (x.reciprocal() < 0)
    return torch.where(is_negative, code + _SIGN, code).to(CODE)


def decoded(codes: torch.Tensor) -> torch.Tensor:
    code = (codes % _SIGN).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 7, code - 2, LARGEST))
    return torch.where(codes >= _SIGN, -size, size)


def pair_type() -> torch.dtype:
    dtype = DataType.Float4_e2m1fn_x2.value
    if not isinstance(dtype, torch.dtype):
        raise Unsupported("inputs and outputs of 4-bit floats need torch 2.8")
    return dtype


def unpacked(pairs: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    """`order` has the dimensions as they lie, outermost first."""
    if pairs.dtype != pair_type() or pairs.ndim < len(order or [0]):
        raise FuserError(
            f"4-bit floats come as {pair_type()}, with the dimensions that were declared, "
            f"and not as {pairs.dtype} {list(pairs.shape)}"
        )
    dim = order[-1] if order else -1
    both = pairs.detach().view(CODE).movedim(dim, -1)
    return torch.stack([both & 15, both >> 4], -1).flatten(-2).movedim(-1, dim)


def packed(codes: torch.Tensor, order: Sequence[int] | None) -> torch.Tensor:
    dim = order[-1] if order else -1
    if not codes.ndim or codes.shape[dim] % 2:
        raise FuserError(
            f"4-bit floats are returned in pairs, so the innermost extent of {list(codes.shape)} "
            "must be even"
        )
    both = codes.movedim(dim, -1)
    pairs = both[..., ::2] | both[..., 1::2] << 4
    return pairs.movedim(-1, dim).view(pair_type())
