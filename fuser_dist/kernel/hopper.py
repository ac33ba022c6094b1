"""Hopper's asynchronous machinery: warp roles, mbarriers, TMA and wgmma."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from fuser_dist.ir.dtypes import HALVES
from fuser_dist.kernel.expressions import Expression, Location, Operand, buffer_of
from fuser_dist.kernel.fragments import PackFragment, StoreFragment
from fuser_dist.kernel.primitive import Place, Primitive, require
from fuser_dist.kernel.tensor_map import TensorMapType


class _Hopper(Primitive):
    header = "hopper.cuh"


class ElectOne(_Hopper):
    """True in one thread of a warp."""

    function = "elect_one"
    type = torch.bool


REGISTER_SHARES = {1: (240, 56), 2: (240, 24), 3: (160, 32)}
"""Of a consumer's thread and a producer's, by the number of consumers."""


@dataclass(frozen=True)
class SetRegisters(_Hopper):
    """A warpgroup gives up registers, or waits for those that another gave up."""

    function = "set_registers"

    count: int
    more: bool

    def check(self, place: Place) -> None:
        require(self.count in range(24, 257, 8), "a thread has 24 to 256 registers, in eights")
        require(place.kernel.resident_blocks == 1, "ptxas must know the registers at entry")


@dataclass(frozen=True)
class MbarrierInit(_Hopper):
    function = "mbarrier_init"

    arrivals: int
    barrier: Location

    def check(self, place: Place) -> None:
        buffer = buffer_of(self.barrier)
        require((buffer.space, buffer.dtype) == ("shared", torch.uint64), "it is a shared uint64")
        require(place.divergent, "one thread initialises an mbarrier")


class _OnBarrier(_Hopper):
    barrier: Location

    def check(self, place: Place) -> None:
        ready = (each.barrier for each in place.before if isinstance(each, MbarrierInit))
        buffer = buffer_of(self.barrier)
        require(buffer in map(buffer_of, ready), f"{buffer.name} is used before it is initialised")


@dataclass(frozen=True)
class MbarrierInvalidate(_OnBarrier):
    function = "mbarrier_invalidate"

    barrier: Location


@dataclass(frozen=True)
class MbarrierArrive(_OnBarrier):
    function = "mbarrier_arrive"

    barrier: Location


@dataclass(frozen=True)
class MbarrierExpect(_OnBarrier):
    """Arrives, and holds the phase open until TMA has delivered `nbytes`."""

    function = "mbarrier_arrive_expecting"

    nbytes: int
    barrier: Location


@dataclass(frozen=True)
class MbarrierWait(_OnBarrier):
    """Until the phase of this `parity` is over."""

    function = "mbarrier_wait"

    barrier: Location
    parity: Operand


class FenceProxy(_Hopper):
    """Orders this thread's own accesses to shared memory with those of TMA and wgmma."""

    function = "fence_async_proxy"


@dataclass(frozen=True)
class TmaLoad(_OnBarrier):
    function = "tma_load"

    box: Location
    map: Expression
    barrier: Location
    coordinates: tuple[Expression, ...]

    def check(self, place: Place) -> None:
        super().check(place)
        _check_copy(place, self.map, self.box, self.coordinates)
        expecting = place.latest(MbarrierExpect)
        is_expected = isinstance(expecting, MbarrierExpect) and expecting.barrier == self.barrier
        require(is_expected, "a load's barrier must expect its bytes")


@dataclass(frozen=True)
class TmaStore(_Hopper):
    function = "tma_store"

    map: Expression
    box: Location
    coordinates: tuple[Expression, ...]

    def check(self, place: Place) -> None:
        _check_copy(place, self.map, self.box, self.coordinates)
        is_fenced = isinstance(place.latest(FenceProxy, StoreFragment), FenceProxy)
        require(is_fenced, "TMA reads what no proxy fence has published")


def _check_copy(
    place: Place, map: Expression, box: Location, coordinates: tuple[Expression, ...]
) -> None:
    require(place.divergent, "one thread starts a copy")
    memory = buffer_of(box)
    is_aligned = isinstance(map.type, TensorMapType) and memory.offset % map.type.box_alignment == 0
    require(memory.space == "shared" and is_aligned, "a box is aligned as its tensor map needs")
    require(2 <= len(coordinates) <= 5, "a tensor map has two to five dimensions")
    require(all(each.type == torch.int32 for each in coordinates), "coordinates are int32")


class TmaCommit(_Hopper):
    function = "tma_commit"


@dataclass(frozen=True)
class TmaWait(_Hopper):
    """Until all but this thread's last `pending` groups of stores have read their boxes."""

    function = "tma_wait"

    pending: int


@dataclass(frozen=True)
class MatrixDescriptor(_Hopper):
    """How wgmma finds the box at an offset in shared memory. Both count in 16 bytes."""

    function = "matrix_descriptor"
    type = torch.int32

    offset: Operand


class WgmmaFence(_Hopper):
    function = "wgmma_fence"


class WgmmaCommit(_Hopper):
    function = "wgmma_commit"


@dataclass(frozen=True)
class WgmmaWait(_Hopper):
    function = "wgmma_wait"

    pending: int

    def check(self, place: Place) -> None:
        latest = place.latest(Wgmma, WideWgmma, WgmmaCommit)
        require(not isinstance(latest, Wgmma | WideWgmma), "a wgmma is in no group")


@dataclass(frozen=True)
class Wgmma(_Hopper):
    """`sums (+)= a @ b`, 64 rows by `columns` over 16 terms. `a` is registers or a descriptor.

    A transposed operand has one term in each line of its box.
    """

    function = "wgmma"

    dtype: torch.dtype
    columns: int
    transpose_a: bool
    transpose_b: bool
    sums: Location
    a: Expression
    b: Expression
    accumulate: Operand
    line_bytes: int = 128

    def check(self, place: Place) -> None:
        require(self.columns in (16, 32, 48, 64), "no such wgmma")
        _check_product(place, self.dtype, self.sums)


@dataclass(frozen=True)
class WideWgmma(_Hopper):
    """Two `Wgmma` of 64 columns as one instruction, which reads `a` once. The second one's box is
    so many boxes `apart` from `b`."""

    function = "wide_wgmma"

    dtype: torch.dtype
    transpose_a: bool
    transpose_b: bool
    apart: int
    sums: Location
    second_sums: Location
    a: Expression
    b: Expression
    accumulate: Operand

    def check(self, place: Place) -> None:
        require(self.reaches(self.apart, self.transpose_b), "its boxes make no matrix")
        _check_product(place, self.dtype, self.sums, self.second_sums)

    @staticmethod
    def reaches(apart: int, transposed: bool) -> bool:
        """A descriptor has a distance between boxes only where the columns run along the lines."""
        return apart == 1 or (transposed and apart > 0)


def _check_product(place: Place, dtype: torch.dtype, *all_sums: Location) -> None:
    require(dtype in HALVES, "no such wgmma")
    for sums in map(buffer_of, all_sums):
        require((sums.space, sums.dtype) == ("register", torch.float32), "sums are in registers")
    opened = place.latest(WgmmaFence, PackFragment, Pin)
    require(isinstance(opened, WgmmaFence), "a wgmma follows a fence")


@dataclass(frozen=True)
class Pin(_Hopper):
    """Keeps the compiler from moving a use of these registers past a wgmma's fence or wait."""

    function = "pin_registers"

    count: int
    registers: Location
