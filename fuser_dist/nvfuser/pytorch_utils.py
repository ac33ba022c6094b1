"""Under the name that nvFuser gives it."""

from __future__ import annotations

import torch

from fuser_dist.nvfuser.enums import DataType

_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    return DataType(_NUMBERS[dtype] if isinstance(dtype, type) else dtype)
