"""nvFuser's `multidevice` module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from fuser_dist.nvfuser.domain import sharding_of
from fuser_dist.nvfuser.enums import CommunicatorBackend
from fuser_dist.nvfuser.executor import FusionExecutorCache, Sharding
from fuser_dist.nvfuser.fusion import Fusion
from fuser_dist.nvfuser.mesh import Communicator, DeviceMesh
from fuser_dist.nvfuser.tensor_view import TensorView
from fuser_dist.sharding.whole import tile_of

__all__ = [
    "Communicator",
    "DeviceMesh",
    "MultiDeviceExecutor",
    "MultiDeviceExecutorParams",
    "Sharding",
    "shard_tensor",
]


@dataclass(slots=True)
class MultiDeviceExecutorParams:
    """Only `backend_type` is read. The others tune nvFuser's runtime, and change no result."""

    backend_type: CommunicatorBackend = CommunicatorBackend.nccl
    use_allocation_cache: bool = False
    number_of_streams: int = 4
    offset_stream_indexing_by_rank: bool = False
    inter_stream_synchronization: bool = False


class MultiDeviceExecutor:
    def __init__(self, fusion: Fusion, params: MultiDeviceExecutorParams | None = None) -> None:
        backend = CommunicatorBackend(params.backend_type) if params else None
        self._executor = FusionExecutorCache(fusion, backend=backend)

    def run(self, inputs: Sequence[Any]) -> list[torch.Tensor]:
        return self._executor.execute(inputs)


def shard_tensor(tensor: torch.Tensor, tv: TensorView) -> torch.Tensor:
    """This rank's part of a whole tensor, as `tv` is annotated."""
    if tv.mesh is None:
        return tensor
    sharding = sharding_of(tv.dimensions, tuple(tensor.shape), tv.mesh.grid).outside_loops()
    return tile_of(tensor, sharding, tv.mesh.grid, tv.mesh.position)
