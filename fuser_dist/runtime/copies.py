"""Keeps the ranks' copies of a program's arguments and results the same.

Arguments are compared in every call, since a write through `.data` leaves no trace. Copies that
differ by more than rounding end the job. Once they have differed in their last bits, as after
atomics, the first rank's is used in every call, so that the difference cannot grow.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import numpy as np
import torch
from torch import nn

from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.ir.graph import Graph, Value
from fuser_dist.ir.ops import Accumulate
from fuser_dist.runtime.launch import Team
from fuser_dist.runtime.launch.fingerprint import Fingerprinter
from fuser_dist.runtime.launch.inspector import Inspection
from fuser_dist.runtime.launch.job import network
from fuser_dist.sharding.sharding import Sharding, mesh_axes
from fuser_dist.sharding.tiles import sharding_of
from host_ir import Mesh

_TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
_USUAL_TOLERANCE = 1e-4


class Copies:
    """Of one program's arguments. One with no sharding is never read, and so is not compared."""

    def __init__(
        self, team: Team, program: int, names: Sequence[str], shardings: Sequence[Sharding | None]
    ) -> None:
        self._team, self._program = team, program
        mesh = team.communicator.mesh
        axes = [copied_along(each, mesh) if each else () for each in shardings]
        self._places = [place for place, along in enumerate(axes) if along]
        self._axes = [axes[place] for place in self._places]
        self._names = [names[place] for place in self._places]
        self._fingerprinter: Fingerprinter | None = None

    def check(self, tiles: list[torch.Tensor], given: Sequence[torch.Tensor]) -> None:
        """`tiles` are the contiguous tiles of `given`. Those that drift are replaced."""
        if not self._places:
            return
        inspector, copies = self._team.inspector, [tiles[place] for place in self._places]
        fingerprinter = self._fingerprinter or self._prepare(copies, given)
        tolerances = list(map(max, self._tolerances, self._autocast_tolerances()))
        with torch.autocast(self._team.device.type, enabled=False):
            fingerprint = fingerprinter(copies)
        owners = fingerprinter.owners
        inspector.submit(
            Inspection(self._program, self._names, tolerances, fingerprint, owners, self._rows)
        )
        for index in sorted(inspector.drifting[self._program]):
            place = self._places[index]
            is_weight = isinstance(given[place], nn.Parameter)
            tiles[place] = tiles[place] if is_weight else tiles[place].clone()
            take_first(tiles[place], self._axes[index], self._team)

    def _prepare(
        self, copies: Sequence[torch.Tensor], given: Sequence[torch.Tensor]
    ) -> Fingerprinter:
        self._fingerprinter = fingerprinter = Fingerprinter(copies)
        self._tolerances = [_TOLERANCES.get(x.dtype, _USUAL_TOLERANCE) for x in copies]
        self._is_data = [not isinstance(given[place], nn.Parameter) for place in self._places]
        self._rows = {
            axis: np.array([axis in along for along in self._axes])[fingerprinter.owners]
            for axis in sorted({axis for along in self._axes for axis in along})
        }
        return fingerprinter

    def _autocast_tolerances(self) -> list[float]:
        """Under autocast, data in float32 may have been rounded to half on its way."""
        device = self._team.device.type
        dtype = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        tolerance = _TOLERANCES.get(dtype or torch.float32, 0)
        return [tolerance if is_data else 0 for is_data in self._is_data]


def copied_along(sharding: Sharding, mesh: Mesh) -> tuple[int, ...]:
    """The mesh axes along which ranks hold the same tile."""
    used = sharding.axes + sharding.partial
    return tuple(i for i, axis in enumerate(mesh_axes(mesh)) if axis.size > 1 and axis not in used)


def take_first(tile: torch.Tensor, axes: Collection[int], team: Team) -> None:
    """Overwrites a contiguous tile with the first copy along `axes`, unseen by autograd."""
    if tile.numel():
        group = network().group(team.inspector.holders(tuple(axes)), team.device)
        group.broadcast(tile.data.view(-1).view(torch.uint8), 0).wait()


def spread_by_atomics(planned: Graph, mesh: Mesh) -> tuple[tuple[int, ...], ...]:
    """For each output, the axes along which a GPU's atomics can make its copies differ."""
    spread: dict[Value, frozenset[int]] = dict.fromkeys(planned.inputs, frozenset())
    for node in planned.nodes:
        axes = frozenset[int]().union(*(spread[x] for x in node.operands))
        if isinstance(node.op, Accumulate) and is_inexact(node.result.dtype):
            axes = axes.union(copied_along(sharding_of(node.result), mesh))
        spread.update(dict.fromkeys(node.results, axes))
    return tuple(
        tuple(axis for axis in copied_along(sharding_of(x), mesh) if axis in spread[x])
        for x in planned.outputs
    )
