"""The types of kernel expressions: torch's dtypes, pointers to them, and opaque structures."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

Space = Literal["global", "shared", "register"]

_SATURATES = not torch.tensor(1e3, device="cpu").to(torch.float8_e4m3fn).float().isnan()
"""Versions of torch differ in what a cast makes of too large a number."""

NAMES = {
    torch.bool: "bool",
    torch.int8: "int8",
    torch.int16: "int16",
    torch.int32: "int",
    torch.int64: "int64",
    torch.uint8: "uint8",
    torch.uint16: "uint16",
    torch.uint32: "uint32",
    torch.uint64: "uint64",
    torch.float8_e4m3fn: "float8_e4m3fn_saturating" if _SATURATES else "float8_e4m3fn",
    torch.float8_e5m2: "float8_e5m2",
    torch.bfloat16: "bfloat16",
    torch.float16: "float16",
    torch.float32: "float",
    torch.float64: "double",
    torch.complex64: "complex64",
}
"""The dtypes that kernels know, as `scalars.cuh` spells them."""


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    space: Space


@dataclass(frozen=True)
class Structure:
    """A type that a header defines and that only primitives look into."""

    name: str
    header: str


Type = torch.dtype | Pointer | Structure


def is_integer(type: Type | None) -> bool:
    return isinstance(type, torch.dtype) and "int" in str(type)


def type_name(type: Type) -> str:
    if isinstance(type, Pointer):
        return f"{NAMES[type.dtype]}*"
    return type.name if isinstance(type, Structure) else NAMES[type]
