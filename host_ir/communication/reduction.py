"""The reductions that we do ourselves: in member order, and half types in fp32."""

from __future__ import annotations

from collections.abc import Callable

import torch

from host_ir.program import Operator

# These propagate NaN, and on bools they are "or" and "and".
_OPERATORS: dict[str, Callable[..., torch.Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}
# torch has no arithmetic on these.
_SIGNED = {torch.uint16: torch.int16, torch.uint32: torch.int32, torch.uint64: torch.int64}


def reduce_rows(rows: torch.Tensor, operator: Operator, result: torch.Tensor) -> None:
    """Reduces the rows of a matrix into `result`. May overwrite `rows`."""
    flip = 0
    if signed := _SIGNED.get(rows.dtype):
        rows, result = rows.view(signed), result.view(signed)
        if operator in ("max", "min"):
            # Flipping the top bit turns the unsigned order into the signed one.
            flip = torch.iinfo(signed).min
            rows ^= flip
    dtype = accumulator_dtype(rows.dtype)
    total = rows[0].to(dtype)
    for row in rows[1:]:
        _OPERATORS[operator](total, row.to(dtype), out=total)
    result.copy_(total.bitwise_xor_(flip) if flip else total)


def accumulator_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype
