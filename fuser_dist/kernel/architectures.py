"""What each kind of GPU offers to kernels on the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fuser_dist.kernel.tiles.mma import Mma
from fuser_dist.kernel.tiles.warp_mma import WarpMma
from fuser_dist.kernel.tiles.warpgroup_mma import WarpgroupMma


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int]
    shared_memory: int
    """The most bytes that one block may use."""
    mma: type[Mma]
    copies: Literal["tma", "cp.async"]
    """How boxes come from global memory."""
    has_hbm: bool
    """Whether its flagship has HBM. Those also multiply bf16 twelve times as fast as float32."""

    def __post_init__(self) -> None:
        if (self.mma is WarpgroupMma) != (self.copies == "tma"):
            raise ValueError("only the pipeline of TMA has the proxy fences that wgmma needs")

    def has_instructions_of(self, other: Architecture) -> bool:
        if other.mma is WarpgroupMma:
            return self.mma is WarpgroupMma
        return self.has_stmatrix or not other.has_stmatrix

    @property
    def has_stmatrix(self) -> bool:
        return self.capability >= (9, 0)

    @property
    def name(self) -> str:
        return name_of(self.capability)


def name_of(capability: tuple[int, int]) -> str:
    major, minor = capability
    return f"sm_{major}{minor}"


ARCHITECTURES = {
    each.capability: each
    for each in (
        Architecture((8, 0), 163 << 10, WarpMma, "cp.async", has_hbm=True),
        Architecture((8, 6), 99 << 10, WarpMma, "cp.async", has_hbm=False),
        Architecture((8, 9), 99 << 10, WarpMma, "cp.async", has_hbm=False),
        Architecture((9, 0), 227 << 10, WarpgroupMma, "tma", has_hbm=True),
        Architecture((10, 0), 227 << 10, WarpMma, "cp.async", has_hbm=True),
        Architecture((10, 3), 227 << 10, WarpMma, "cp.async", has_hbm=True),
        Architecture((12, 0), 99 << 10, WarpMma, "cp.async", has_hbm=False),
        Architecture((12, 1), 99 << 10, WarpMma, "cp.async", has_hbm=False),
    )
}
BY_NAME = {each.name: each for each in ARCHITECTURES.values()}
