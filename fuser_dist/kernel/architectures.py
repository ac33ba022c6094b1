"""What each kind of GPU offers to kernels on the tensor cores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from fuser_dist.kernel.tiles.mma import Mma
from fuser_dist.kernel.tiles.warpgroup_mma import WarpgroupMma


@dataclass(frozen=True)
class Architecture:
    capability: tuple[int, int]
    shared_memory: int
    """The most bytes that one block may use."""
    mma: type[Mma]
    copies: Literal["tma"]
    """How boxes move between global and shared memory."""

    @property
    def name(self) -> str:
        return name_of(self.capability)


def name_of(capability: tuple[int, int]) -> str:
    major, minor = capability
    return f"sm_{major}{minor}"


HOPPER = Architecture((9, 0), 227 << 10, WarpgroupMma, "tma")
ARCHITECTURES = {each.capability: each for each in (HOPPER,)}
