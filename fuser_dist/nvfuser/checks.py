"""Checks of arguments. As in nvFuser, a wrong type is a `TypeError` and a wrong value is a
`RuntimeError`."""

from __future__ import annotations

from collections.abc import Iterable
from numbers import Integral
from typing import Any

import torch

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.nvfuser.enums import DataType


def integer(number: Any) -> int:
    if not isinstance(number, Integral) or not -(2**63) <= int(number) < 2**63:
        raise TypeError(f"expected a 64-bit integer, not {number!r}")
    return int(number)


def dimension(dim: int, ndim: int) -> int:
    """Counted from the start."""
    if not -ndim <= integer(dim) < ndim:
        raise FuserError(f"dimension {dim} is out of range for a tensor of {ndim} dimensions")
    return int(dim) % ndim


def dimensions(dims: Iterable[int], ndim: int) -> list[int]:
    if not isinstance(dims, Iterable):
        raise TypeError(f"expected a list of dimensions, not {dims!r}")
    found = [dimension(dim, ndim) for dim in dims]
    if len(set(found)) < len(found):
        raise FuserError(f"{dims} names a dimension twice")
    return found


def permutation(dims: Iterable[int], ndim: int) -> list[int]:
    found = dimensions(dims, ndim)
    if len(found) != ndim:
        raise FuserError(f"{dims} does not name each of {ndim} dimensions")
    return found


def torch_dtype(dtype: DataType) -> torch.dtype:
    if not isinstance(dtype, DataType):
        raise TypeError(f"expected a DataType, not {dtype!r}")
    if dtype.value is None:
        raise FuserError("DataType.Null is not the type of any value")
    if dtype in (DataType.Float4_e2m1fn, DataType.Float4_e2m1fn_x2):
        raise Unsupported(
            "4-bit floats come only from inputs, nv_block_quantize, and casts of tensors to "
            "Float4_e2m1fn"
        )
    type: torch.dtype = dtype.value
    return type
