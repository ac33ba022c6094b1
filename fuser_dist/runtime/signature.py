"""What a call is compiled for: its tensors without their values, and torch's modes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fuser_dist.errors import FuserError


class TensorSignature(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    layout: tuple[int, ...] | tuple[Placement, ...] | None
    """A plain tensor's strides, or a DTensor's placements."""
    requires_grad: bool
    place: torch.device | DeviceMesh


def signature_of(tensor: torch.Tensor) -> TensorSignature:
    if isinstance(tensor, DTensor):
        layout, mesh = tensor.placements, tensor.device_mesh
        return TensorSignature(tensor.shape, tensor.dtype, layout, tensor.requires_grad, mesh)
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return TensorSignature(tensor.shape, tensor.dtype, strides, tensor.requires_grad, tensor.device)


def modes() -> tuple[object, ...]:
    """The state of torch on which a trace or its kernels depend."""
    return (
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        torch.are_deterministic_algorithms_enabled(),
        torch.get_default_dtype(),
    )


def common_mesh(tensors: Sequence[torch.Tensor]) -> DeviceMesh | None:
    meshes = list(dict.fromkeys(x.device_mesh for x in tensors if isinstance(x, DTensor)))
    if len(meshes) > 1:
        raise FuserError(f"a call's DTensors must share a mesh, not {meshes[0]} and {meshes[1]}")
    return meshes[0] if meshes else None


def common_device(tensors: Sequence[torch.Tensor]) -> torch.device:
    """That of the first tensor that is not a number on the CPU, which torch lets go anywhere."""
    found = (x.device for x in tensors if x.ndim or x.device.type != "cpu")
    return next(found, torch.device("cpu"))
