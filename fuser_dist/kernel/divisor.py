"""Division by a launch argument in three instructions, where the GPU's own takes twenty."""

from __future__ import annotations

import torch

from fuser_dist.kernel.builder import KernelBuilder
from fuser_dist.kernel.expressions import Expression, Formula


class Divisor:
    """The host finds its reciprocal, which is exact for all dividends in [0, 2^31)."""

    def __init__(self, build: KernelBuilder, name: str, number: int) -> None:
        self._build, self.value = build, build.scalar(name, number)
        number = max(number, 1)
        shift = (number - 1).bit_length()
        reciprocal = -(-(1 << 31 + shift) // number)
        self._reciprocal = build.scalar(f"{name}_reciprocal", reciprocal, torch.uint32)
        self._shift = build.scalar(f"{name}_shift", shift)

    def divide(self, dividend: Expression) -> tuple[Expression, Expression]:
        """The quotient and the remainder."""
        arguments = dividend, self._reciprocal, self._shift
        rest = self._build.let("rest", Formula("quotient({0}, {1}, {2})", arguments, torch.int32))
        return rest, dividend - rest * self.value
