"""Matrix products. They keep their operands' type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F

from fuser_dist.errors import FuserError, Unsupported
from fuser_dist.ir.ops.grouped import GroupedProduct
from fuser_dist.nvfuser.checks import torch_dtype
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.indexing import check_index
from fuser_dist.nvfuser.ops.quantization import as_float, dequantized, has_block_scales
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

Scaled = tuple[TensorView, None, None]
"""The product, and the scales that only a quantized result has."""


def _blank_grouped(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    _, shape = GroupedProduct.of(a.shape, b.shape, len(offsets))
    return a.new_empty(shape)


def _eager_grouped(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
    product, shape = GroupedProduct.of(a.shape, b.shape, len(offsets))
    result = a.new_empty(shape)
    product.evaluate_into([a, b, F.pad(offsets, (1, -1)), offsets], [result])
    return result


# Torch's own op takes only some dtypes and strides, and only from version 2.8 on.
_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("grouped_mm(Tensor a, Tensor b, Tensor offsets) -> Tensor")
_LIBRARY.impl("grouped_mm", _blank_grouped, "Meta")
_LIBRARY.impl("grouped_mm", _eager_grouped, "CompositeExplicitAutograd")


@op
def matmul(arg1: TensorView, arg2: TensorView) -> TensorView:
    ndims = arg1.ndim, arg2.ndim
    ndim = 0 if ndims == (1, 1) else max(ndims) - (1 in ndims)
    return TensorView(common_type(arg1, arg2), ndim, torch.matmul, (arg1, arg2), reduced=[ndim])


@op
def linear(arg1: TensorView, arg2: TensorView, bias: TensorView | None = None) -> TensorView:
    """A weight of three dimensions is a stack, whose leading axis comes first in the result."""
    dtype, ndim = common_type(arg1, arg2, bias or arg2), arg1.ndim + arg2.ndim - 2
    return TensorView(dtype, ndim, _linear, (arg1, arg2, bias), reduced=[ndim])


@op
def grouped_mm(
    mat1: TensorView,
    mat2: TensorView,
    offsets: TensorView,
    scale1: TensorView | None = None,
    scale2: TensorView | None = None,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> TensorView | Scaled:
    """Each offset is where a group stops: among the rows if `mat2` is a stack, among the columns
    if `mat1` is, and else along the sum. With scales it returns what `scaled_mm` does."""
    if check_index(offsets).ndim != 1:
        raise FuserError(f"the offsets have one dimension, not {offsets.ndim}")
    ndim, product = 3 if mat1.ndim == mat2.ndim else 2, torch.ops.fuser_dist.grouped_mm
    if alpha or bias or beta:
        raise Unsupported("a grouped product takes no alpha, bias or beta: apply them after it")
    if scale1 is None and scale2 is None:
        operands = mat1, mat2, offsets
        return TensorView(common_type(mat1, mat2), ndim, product, operands, reduced=[ndim])
    if scale1 is None or scale2 is None:
        raise FuserError("it takes both scales or neither")
    _refuse_quantized_result(output_block_scale_size, output_gamma)

    def scaled(*tensors: torch.Tensor) -> torch.Tensor:
        a, b, a_scale, b_scale, stops = tensors
        _refuse_block_scales(a_scale, b_scale)
        if ndim == 3:
            return product(a.float(), b.float(), stops) * a_scale.float() * b_scale.float()
        return product(a.float() * a_scale.float(), b.float() * b_scale.float(), stops)

    return _scaled(scaled, ndim, dtype, mat1, mat2, scale1, scale2, offsets)


@op
def scaled_mm(
    mat1: TensorView,
    mat2: TensorView,
    scale1: TensorView,
    scale2: TensorView,
    alpha: TensorView | None = None,
    bias: TensorView | None = None,
    beta: TensorView | None = None,
    dtype: DataType = DataType.BFloat16,
    output_block_scale_size: int = 0,
    output_block_scale_dtype: DataType = DataType.BFloat16,
    output_gamma: bool = False,
) -> Scaled:
    """`alpha * (mat1 * scale1) @ (mat2 * scale2) + beta * bias`, computed in `Float`."""
    _refuse_quantized_result(output_block_scale_size, output_gamma)

    def scaled(*tensors: Any) -> torch.Tensor:
        result = _scaled_product(*tensors[:4])
        alpha, bias, beta = (x if x is None else as_float(x) for x in tensors[4:])
        if alpha is not None:
            result = result * alpha
        if bias is not None:
            result = result + (bias if beta is None else bias * beta)
        return result

    return _scaled(scaled, 2, dtype, mat1, mat2, scale1, scale2, alpha, bias, beta)


def common_type(*operands: TensorView) -> torch.dtype:
    if len({x.type for x in operands}) > 1:
        names = " and ".join(dict.fromkeys(x.dtype().name for x in operands))
        raise FuserError(f"the operands must have one type, not {names}")
    return operands[0].type


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is not None and bias.numel() != 1 and bias.shape != weight.shape[:-1]:
        raise FuserError("the bias must have one element for each row of the weight")
    if weight.ndim != 3:
        return F.linear(x, weight, bias)
    product = torch.einsum("...k,dnk->d...n", x, weight)
    return product if bias is None else product + bias.view(len(bias), *[1] * (x.ndim - 1), -1)


def _scaled_product(
    a: torch.Tensor, b: torch.Tensor, a_scale: torch.Tensor, b_scale: torch.Tensor
) -> torch.Tensor:
    if has_block_scales(a, a_scale) and has_block_scales(b.mT, b_scale):
        return dequantized(a, a_scale) @ dequantized(b.mT, b_scale).mT
    _refuse_block_scales(a_scale, b_scale)
    return as_float(a) @ as_float(b) * as_float(a_scale) * as_float(b_scale)


def _scaled(
    function: Callable[..., torch.Tensor], ndim: int, dtype: DataType, *operands: TensorView | None
) -> Scaled:
    type = torch_dtype(dtype)
    result = TensorView(type, ndim, lambda *x: function(*x).to(type), operands, reduced=[ndim])
    return result, None, None


def _refuse_quantized_result(block_size: int, has_gamma: bool) -> None:
    if block_size or has_gamma:
        raise Unsupported("a result cannot be quantized in blocks")


def _refuse_block_scales(of_rows: torch.Tensor, of_columns: torch.Tensor) -> None:
    if any(extent != 1 for extent in (*of_rows.shape[-1:], *of_columns.shape[-2:-1])):
        raise Unsupported(
            "scales are per tensor, row or column. Those of scaled_mm may instead both be "
            "swizzled, with one Float8_e4m3fn for 16 elements or one Float8_e8m0fnu for 32"
        )
