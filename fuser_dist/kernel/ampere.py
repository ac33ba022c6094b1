"""What every GPU has from sm_80 on: cp.async and mma.sync."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.expressions import Bounds, Expression, Location, Operand, buffer_of
from fuser_dist.kernel.primitive import Place, Primitive, require
from fuser_dist.kernel.types import Pointer


class _Ampere(Primitive):
    header = "ampere.cuh"


class FreshThread(_Ampere):
    """`threadIdx.x`, for addresses that are cheaper to work out again than to keep in registers."""

    function = "fresh_thread"
    type = torch.int32

    @property
    def bounds(self) -> Bounds:
        return 0, 1023


@dataclass(frozen=True)
class CopyAsync(_Ampere):
    """Starts to fill 16 aligned bytes of shared memory: `nbytes` from `memory`, and then zeros."""

    function = "copy_async"

    piece: Location
    memory: Location
    nbytes: Operand

    def check(self, place: Place) -> None:
        spaces = self.memory.type.space, self.piece.type.space
        require(spaces == ("global", "shared"), "cp.async goes from global to shared memory")


class CommitCopies(_Ampere):
    """Makes a group of this thread's copies since the last one, even if there are none."""

    function = "commit_copies"


@dataclass(frozen=True)
class WaitForCopies(_Ampere):
    """Until all but this thread's last `pending` groups have arrived. Other threads may read what
    they brought only after a barrier."""

    function = "wait_for_copies"

    pending: int

    def check(self, place: Place) -> None:
        is_open = isinstance(place.latest(CopyAsync, CommitCopies), CopyAsync)
        require(not is_open, "a cp.async is in no group")


@dataclass(frozen=True)
class StorePiece(_Ampere):
    """Moves 16 aligned bytes from shared to global memory, through registers."""

    function = "store_piece"

    memory: Location
    piece: Location

    def check(self, place: Place) -> None:
        require(buffer_of(self.memory).writable, f"{buffer_of(self.memory).name} is read-only")


@dataclass(frozen=True)
class RoundToTf32(_Ampere):
    function = "round_to_tf32"
    type = torch.uint32

    value: Expression


@dataclass(frozen=True)
class MmaSync(_Ampere):
    """A warp's `sums += a @ b`, 16 rows by 8 columns, over 16 terms of a half type or 8 of TF32.
    A thread gives four floats, four words and two words."""

    function = "mma_sync"

    dtype: torch.dtype
    sums: Location
    a: Location
    b: Location

    def check(self, place: Place) -> None:
        require(self.dtype in (*HALVES, torch.float32), "no such mma.sync")
        require(self.sums.type == Pointer(torch.float32, "register"), "sums are in registers")
        words = Pointer(torch.uint32, "register")
        require(self.a.type == self.b.type == words, "operands are words in registers")
