"""TMA's description of a tensor, which the host encodes."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass

from fuser_dist.kernel.packages import cuda_package
from fuser_dist.kernel.schedule import Encoded
from fuser_dist.kernel.tiles.box import LINE_BYTES, LINES
from fuser_dist.kernel.types import Structure


@dataclass(frozen=True)
class TensorMapType(Structure):
    box_alignment: int
    """In bytes. A swizzle is of addresses, and repeats every eight lines."""


@dataclass(frozen=True)
class TensorMap(Encoded):
    """Copies go in boxes along the first two dimensions. One of several lines is swizzled.

    Outside the extents a load gives zeros, and a store does nothing.
    """

    itemsize: int
    extents: tuple[int, ...]
    """The contiguous dimension first."""
    strides: tuple[int, ...]
    """In bytes, of the other dimensions."""
    line_bytes: int = LINE_BYTES
    lines: int = LINES

    @property
    def type(self) -> TensorMapType:
        return TensorMapType(
            "TensorMap", "hopper.cuh", 8 * self.line_bytes if self.lines > 1 else 128
        )

    def encode(self, address: int) -> bytes:
        driver = cuda_package("cuda.bindings.driver")
        kind = f"CU_TENSOR_MAP_DATA_TYPE_UINT{8 * self.itemsize}"
        box = (self.line_bytes // self.itemsize, self.lines, *[1] * len(self.extents[2:]))
        swizzle = f"{self.line_bytes}B" if self.lines > 1 else "NONE"
        status, encoded = driver.cuTensorMapEncodeTiled(
            getattr(driver.CUtensorMapDataType, kind),
            len(self.extents),
            address,
            list(map(driver.cuuint64_t, self.extents)),
            list(map(driver.cuuint64_t, self.strides)),
            list(map(driver.cuuint32_t, box)),
            [driver.cuuint32_t(1)] * len(box),
            driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
        if status.value:
            raise RuntimeError(f"{self} cannot be encoded: {status.name}")
        return ctypes.string_at(encoded.getPtr(), 128)
