"""nvFuser's enumerations."""

from __future__ import annotations

from enum import Enum, auto

import torch


class DataType(Enum):
    Double = torch.float64
    Float = torch.float32
    Half = torch.float16
    BFloat16 = torch.bfloat16
    Float8_e4m3fn = torch.float8_e4m3fn
    Float8_e5m2 = torch.float8_e5m2
    Float8_e8m0fnu = torch.float8_e8m0fnu
    Int = torch.int64
    Index = Int
    Int32 = torch.int32
    UInt64 = torch.uint64
    Bool = torch.bool
    ComplexFloat = torch.complex64
    ComplexDouble = torch.complex128
    Null = None
    Float4_e2m1fn = torch.uint8  # Each byte holds the code of one number.
    Float4_e2m1fn_x2 = getattr(torch, "float4_e2m1fn_x2", "missing before torch 2.8")


class ParallelType(Enum):
    """A mesh axis has its place from the end as its value."""

    mesh_x = -1
    mesh_y = -2
    mesh_z = -3
    stream = 1
    serial = 0


class MemoryType(Enum):
    symmetric = auto()


class CommunicatorBackend(Enum):
    nccl = auto()
    cuda = auto()
