"""Under the name that nvFuser gives it."""

from __future__ import annotations

import contextlib
import functools
import gc
from collections.abc import Callable
from typing import Any
from unittest import SkipTest

import torch

from fuser_dist.errors import Unsupported
from fuser_dist.nvfuser.enums import DataType

_TYPES = {each.value: each for each in DataType if each is not DataType.Float4_e2m1fn} | {
    bool: DataType.Bool,
    int: DataType.Int,
    float: DataType.Double,
    complex: DataType.ComplexDouble,
}


def torch_dtype_to_nvfuser_dtype(dtype: torch.dtype | type) -> DataType:
    if dtype not in _TYPES:
        raise Unsupported(f"there is no DataType for {dtype}")
    return _TYPES[dtype]


def python_scalar_to_nvfuser_dtype(number: bool | int | float | complex) -> DataType:
    return torch_dtype_to_nvfuser_dtype(type(number))


def retry_on_oom_or_skip_test(test: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a test that runs out of memory a second try on an emptied cache, and then skips it."""

    @functools.wraps(test)
    def tried_twice(*arguments: Any, **keywords: Any) -> Any:
        with contextlib.suppress(torch.OutOfMemoryError):
            return test(*arguments, **keywords)
        gc.collect()
        torch.cuda.empty_cache()
        try:
            return test(*arguments, **keywords)
        except torch.OutOfMemoryError as error:
            raise SkipTest(f"out of memory twice: {error}") from error

    return tried_twice
