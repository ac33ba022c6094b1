"""Messages and tiles, from the first rank's host memory to the others and back."""

from __future__ import annotations

import pickle
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from fuser_dist.alphafold.folding.calls import Slot
from fuser_dist.alphafold.models.inputs import placements_for
from fuser_dist.runtime.launch import team_of
from fuser_dist.runtime.launch.job import network
from fuser_dist.sharding.placements import from_placements
from fuser_dist.sharding.sharding import span_of
from host_ir.integers import evaluate

_CPU = torch.device("cpu")


class Post:
    """Every rank calls each method in the same order. Only the first gives what is sent."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self._mesh, self._team = mesh, team_of(mesh)
        self._others = range(1, mesh.size())
        self._is_first = self._team.communicator.rank == 0
        self._store = dist.PrefixStore(
            "fuser_dist_fold", dist.distributed_c10d._get_default_store()
        )
        self._count = 0

    def message(self, content: Any = None) -> Any:
        """The others wait without a limit, since a search for an MSA can take hours."""
        self._count += 1
        if self._is_first:
            data = bytearray(pickle.dumps(content))
            self._store.set(str(self._count), str(len(data)))
        else:
            while not self._store.check([str(self._count)]):
                time.sleep(0.02)
            data = bytearray(int(self._store.get(str(self._count))))
        self._broadcast(torch.frombuffer(data, dtype=torch.uint8))
        return content if self._is_first else pickle.loads(data)

    def scatter(self, slot: Slot, whole: torch.Tensor | None) -> torch.Tensor:
        """On the rank's device: the tensor, or a DTensor if the slot is tiled."""
        device = slot.device(self._team.device)
        if slot.dims is None:
            if whole is None:
                return self._broadcast(torch.empty(slot.shape, dtype=slot.dtype)).to(device)
            if self._others:
                self._broadcast(whole.detach().cpu().contiguous())
            return _ordinary(whole.detach().to(device))
        placements = placements_for(slot.dims, self._mesh.ndim)
        box = self._box(slot.shape, placements, self._team.communicator.rank)
        if whole is None:
            tile = torch.empty([part.stop - part.start for part in box], dtype=slot.dtype)
            self._exchange({}, {0: tile})
        else:
            for rank in self._others:
                theirs = whole[self._box(slot.shape, placements, rank)]
                self._exchange({rank: theirs.cpu().contiguous()}, {})
            tile = whole[box].contiguous()
        blank = torch.empty(slot.shape, device="meta")
        return DTensor.from_local(
            tile.to(device), self._mesh, placements, shape=blank.shape, stride=blank.stride()
        )

    def gather(self, tiled: DTensor) -> torch.Tensor | None:
        """Into the first rank's host memory."""
        shape, tile = tuple(tiled.shape), tiled.to_local().cpu().contiguous()
        if not self._is_first:
            self._exchange({0: tile}, {})
            return None
        whole = torch.empty(shape, dtype=tiled.dtype)
        whole[self._box(shape, tiled.placements, 0)] = tile
        for rank in self._others:
            part = whole[self._box(shape, tiled.placements, rank)]
            self._exchange({}, {rank: (theirs := part.new_empty(part.shape))})
            part.copy_(theirs)
        return whole

    def _box(
        self, shape: tuple[int, ...], placements: Sequence[Placement], rank: int
    ) -> tuple[slice, ...]:
        grid = self._team.communicator.mesh
        spans = map(span_of, from_placements(shape, placements, grid).dimensions)
        ends = ((x.start, x.start + x.length) for x in spans)
        return tuple(slice(*(evaluate(n, grid.bindings(rank)) for n in pair)) for pair in ends)

    def _broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        if self._is_first:
            self._exchange(dict.fromkeys(self._others, tensor), {})
        else:
            self._exchange({}, {0: tensor})
        return tensor

    def _exchange(self, sends: dict[int, torch.Tensor], receives: dict[int, torch.Tensor]) -> None:
        sends, receives = (
            {rank: x.view(-1) for rank, x in each.items() if x.numel()}
            for each in (sends, receives)
        )
        if sends or receives:
            network().exchange(self._team.ranks, _CPU, sends, receives)


def _ordinary(tensor: torch.Tensor) -> torch.Tensor:
    """Lightning makes a model's weights, and its features, in inference mode."""
    return tensor.clone() if tensor.is_inference() else tensor
