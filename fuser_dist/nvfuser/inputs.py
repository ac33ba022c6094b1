"""The values that a fusion starts from: tensors, scalar inputs and constants."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from fuser_dist.errors import FuserError
from fuser_dist.ir.builder import rounded
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.checks import integer, torch_dtype
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import type_of
from fuser_dist.nvfuser.strides import compute_tensor_descriptor, memory_order
from fuser_dist.nvfuser.tensor_view import InputTensor, Number, Scalar


def define_tensor(*arguments: Any, **keywords: Any) -> InputTensor:
    """Takes `(shape, contiguity=False, dtype=Float, is_cpu=False, stride_order=[])`, or
    `(sizes, strides, dtype=Float, static_sizes=False, is_cpu=False)`.

    The shape is global, with -1 for any size. The strides that count are those of the input.
    """
    second = arguments[1] if len(arguments) > 1 else None
    has_strides = isinstance(second, Sequence) and any(type(x) is int for x in second)
    if has_strides or "strides" in keywords:
        return _define_strided(*arguments, **keywords)
    return _define_shaped(*arguments, **keywords)


def define_scalar(value: Number | DataType | None = None, dtype: DataType | None = None) -> Scalar:
    """Without a value it is an input."""
    if isinstance(value, DataType):
        value, dtype = None, value
    usual = DataType.Double if value is None else DataType(type_of(value))
    if dtype is None or dtype is DataType.Null:
        dtype = usual
    if value is None:
        scalar = Scalar(torch_dtype(dtype))
    else:
        number = rounded(value, torch_dtype(dtype))
        scalar = Scalar(torch_dtype(dtype), lambda: number)
        scalar.value = number
    scalar.spell("define_scalar", scalar.value, dtype=dtype)
    return scalar


def _define_strided(
    sizes: Sequence[int],
    strides: Sequence[int],
    dtype: DataType = DataType.Float,
    static_sizes: bool = False,
    is_cpu: bool = False,
) -> InputTensor:
    contiguity, stride_order = compute_tensor_descriptor(sizes, strides)
    shape = [extent if static_sizes or extent == 1 else -1 for extent in sizes]
    return _define_shaped(shape, contiguity, dtype, is_cpu, stride_order)


def _define_shaped(
    shape: Sequence[int],
    contiguity: bool | Sequence[bool | None] = False,
    dtype: DataType = DataType.Float,
    is_cpu: bool = False,
    stride_order: Sequence[int] = (),
) -> InputTensor:
    shape, dims = list(map(integer, shape)), list(range(len(shape)))
    if any(extent < -1 for extent in shape):
        raise FuserError(f"a size is -1 or at least 0, unlike those of {shape}")
    order = memory_order(stride_order, len(shape)) if stride_order else dims
    if dtype is DataType.Float4_e2m1fn_x2 and shape:
        dtype, shape[order[-1]] = DataType.Float4_e2m1fn, max(2 * shape[order[-1]], -1)
    if not isinstance(contiguity, Sequence):
        contiguity = [None if shape[dim] == 1 else bool(contiguity) for dim in order]
    if len(contiguity) != len(shape):
        raise FuserError(f"the contiguity {list(contiguity)} is not one for the shape {shape}")
    view = InputTensor(
        float4.CODE if dtype is DataType.Float4_e2m1fn else torch_dtype(dtype), shape
    )
    keywords = {"contiguity": list(contiguity), "dtype": dtype, "is_cpu": bool(is_cpu)}
    if order != dims:
        view.memory_order, keywords["stride_order"] = order, list(map(int, stride_order))
    view.spell("define_tensor", shape=shape, **keywords)
    return view
