"""Narrow floats with one scale for each block of a row: NVFP4 and MXFP8.

Products take the scales swizzled, as cuBLAS and `torch._scaled_mm` do. Their matrix is padded to
tiles of 128 rows by 4 blocks, and stored tile by tile. Within a tile the rows come in the order
0, 32, 64, 96, 1, 33 and so on.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F

from fuser_dist.errors import FuserError
from fuser_dist.nvfuser import float4
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import several
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

_E4M3, _E8M0 = torch.float8_e4m3fn, torch.float8_e8m0fnu
_LARGEST_E4M3 = torch.finfo(_E4M3).max
_BLOCK_SIZES = {_E4M3: 16, _E8M0: 32}
"""By the type of the scales."""
_TILE_ROWS, _TILE_BLOCKS, _ROW_STEP = 128, 4, 32


@op
def nv_block_quantize(
    input: TensorView,
    global_scale: TensorView | None = None,
    swizzle_block_scales: bool = False,
    block_size: int = 16,
    dtype: DataType = DataType.Float4_e2m1fn,
) -> tuple[TensorView, ...]:
    """The narrow values and their scales, whose product is about `input * global_scale`."""
    scale_type = {DataType.Float4_e2m1fn: _E4M3, DataType.Float8_e4m3fn: _E8M0}.get(dtype)
    if scale_type is None or block_size != _BLOCK_SIZES[scale_type]:
        raise FuserError("it gives Float4_e2m1fn in blocks of 16, or Float8_e4m3fn in blocks of 32")
    if input.type not in (torch.float32, torch.float16, torch.bfloat16) or not input.ndim:
        raise FuserError("the input is Float, Half or BFloat16, and has at least one dimension")
    if global_scale and (global_scale.type, global_scale.ndim) != (torch.float32, 0):
        raise FuserError("the global scale is a Float of no dimensions")
    if global_scale and scale_type == _E8M0:
        raise FuserError("Float8_e4m3fn takes no global scale")
    if swizzle_block_scales and input.ndim != 2:
        raise FuserError(f"only a matrix has swizzled scales, not {input.ndim} dimensions")

    def quantized(x: torch.Tensor, factor: torch.Tensor | None) -> list[torch.Tensor]:
        blocks = _in_blocks(x.float(), block_size)
        largest = blocks.abs().amax(-1, keepdim=True)
        if scale_type == _E8M0:
            values, scales = _mxfp8(blocks, largest)
        else:
            values, scales = _nvfp4(blocks, largest, 1.0 if factor is None else factor)
        scales = _swizzled(scales[..., 0]) if swizzle_block_scales else scales[..., 0]
        return [values.flatten(-2), scales.to(scale_type)]

    results = (dtype.value, input.ndim), (scale_type, input.ndim)
    return several(quantized, (input, global_scale), *results)


def as_float(x: torch.Tensor) -> torch.Tensor:
    return float4.decoded(x) if x.dtype == float4.CODE else x.float()


def has_block_scales(matrix: torch.Tensor, scales: torch.Tensor) -> bool:
    """As in torch, their type and their number decide, and not their shape."""
    if scales.dtype not in _BLOCK_SIZES or matrix.ndim != 2:
        return False
    rows, columns = matrix.shape
    blocks = -(-columns // _BLOCK_SIZES[scales.dtype])
    return scales.numel() == math.prod(_padded(rows, blocks))


def dequantized(matrix: torch.Tensor, swizzled: torch.Tensor) -> torch.Tensor:
    blocks = _in_blocks(as_float(matrix), _BLOCK_SIZES[swizzled.dtype])
    rows, count, _ = blocks.shape
    height, width = _padded(rows, count)
    tiles = height // _TILE_ROWS, width // _TILE_BLOCKS
    stored = swizzled.float().reshape(*tiles, _ROW_STEP, _TILE_ROWS // _ROW_STEP, _TILE_BLOCKS)
    scales = stored.transpose(1, 3).reshape(height, width)[:rows, :count]
    return (blocks * scales[..., None]).flatten(-2)


def _nvfp4(
    blocks: torch.Tensor, largest: torch.Tensor, factor: torch.Tensor | float
) -> tuple[torch.Tensor, torch.Tensor]:
    """The inverse stays finite, so that a block of zeros gives zeros."""
    scales = (largest / float4.LARGEST * factor).clamp(max=_LARGEST_E4M3).to(_E4M3).float()
    inverse = (scales * (1 / factor)).reciprocal().clamp(max=torch.finfo(torch.float32).max)
    return float4.encoded(blocks * inverse), scales


def _mxfp8(blocks: torch.Tensor, largest: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales are rounded up to powers of two. The least is subnormal, and is not divided by."""
    exact = largest * (1 / _LARGEST_E4M3)
    nearest = exact.to(_E8M0).float()
    scales = torch.where(nearest < exact, nearest * 2, nearest)
    divisors = torch.where(scales < torch.finfo(torch.float32).smallest_normal, 1, scales)
    return (blocks / divisors).to(_E4M3), scales


def _in_blocks(x: torch.Tensor, size: int) -> torch.Tensor:
    if x.shape[-1] % size:
        raise FuserError(f"an extent of {x.shape[-1]} is not made of whole blocks of {size}")
    return x.unflatten(-1, (x.shape[-1] // size, size))


def _padded(rows: int, blocks: int) -> tuple[int, int]:
    return rows + -rows % _TILE_ROWS, blocks + -blocks % _TILE_BLOCKS


def _swizzled(scales: torch.Tensor) -> torch.Tensor:
    rows, count = scales.shape
    height, width = _padded(rows, count)
    by_row = height // _TILE_ROWS, _TILE_ROWS // _ROW_STEP, _ROW_STEP
    padded = F.pad(scales, (0, width - count, 0, height - rows))
    tiles = padded.reshape(*by_row, width // _TILE_BLOCKS, _TILE_BLOCKS)
    return tiles.transpose(1, 3).reshape(height, width)
