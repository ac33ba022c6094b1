"""Constants, ranges and random numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch

from fuser_dist.errors import FuserError
from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.ir.ops import philox
from fuser_dist.ir.term import Term
from fuser_dist.nvfuser.checks import torch_dtype
from fuser_dist.nvfuser.enums import DataType
from fuser_dist.nvfuser.ops.operands import (
    Operand,
    Size,
    as_tensor,
    computed_in,
    constant,
    scalar,
    sizes,
    type_of,
)
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

Draw = Callable[[], torch.Tensor]
"""Each call gives new numbers in [0, 1)."""

_UNIFORM_BITS = 24
_MOST_DRAWS = 4
"""For one element: a normal `Double` takes two numbers of two draws each."""

_LIBRARY = torch.library.Library("fuser_dist", "FRAGMENT")
_LIBRARY.define("philox(Tensor seed, Tensor offset, Tensor index) -> Tensor")
_LIBRARY.impl("philox", philox.uniform, "CompositeExplicitAutograd")
_LIBRARY.impl("philox", lambda seed, offset, index: torch.empty_like(index).float(), "Meta")


@translates("fuser_dist::philox")
def _philox(call: Call, seed: Term, offset: Term, index: Term) -> Term:
    return seed.apply("uniform", offset, index)


def seeded_uniform(
    shape: Sequence[int], seed: torch.Tensor, offset: torch.Tensor, draw: int = 0
) -> torch.Tensor:
    """`Float` in [0, 1) by global position, so that it is the same on any mesh."""
    index = torch.zeros((), dtype=torch.int64)
    for extent in shape:
        index = index[..., None] * extent + torch.arange(extent)
    return torch.ops.fuser_dist.philox(seed, offset, index + draw * math.prod(shape))


@op
def full(shape: Sequence[Size], fill_value: Operand, dtype: DataType) -> TensorView:
    type = torch_dtype(dtype)
    operands = as_tensor(fill_value, type), sizes(shape, least=0)
    return TensorView(type, len(shape), lambda x, shape: x.to(type).expand(shape), operands)


@op
def iota(
    length: Size,
    start: Operand | None = None,
    step: Operand | None = None,
    dtype: DataType = DataType.Int,
) -> TensorView:
    type = torch_dtype(dtype)
    start, step = 0 if start is None else scalar(start), 1 if step is None else scalar(step)
    if is_inexact(type_of(length)):
        raise FuserError("the length must be an integer")
    for x in (start, step):
        if not torch.can_cast(type_of(x), type) or not math.isfinite(abs(constant(x) or 0)):
            raise FuserError(f"the start and the step must be finite values of {dtype}")
    if constant(step) == 0:
        raise FuserError("the step must not be zero")
    wide = computed_in(type)

    def counted(length: int, start: torch.Tensor, step: torch.Tensor) -> torch.Tensor:
        return (torch.arange(length).to(wide) * step + start).to(type)

    operands = *sizes([length], least=0), as_tensor(start, wide), as_tensor(step, wide)
    return TensorView(type, 1, counted, operands)


@op
def uniform(
    minval: Operand,
    maxval: Operand,
    shape: Sequence[Size],
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> TensorView:
    def spread(draw: Draw, low: torch.Tensor, high: torch.Tensor) -> torch.Tensor:
        """What rounds up to the open end wraps round to the closed one."""
        x, low, high = (x.to(dtype.value) for x in (low + (high - low) * draw(), low, high))
        return torch.where(x == high, low, x)

    return _random(spread, (minval, maxval), shape, dtype, rng_seed, rng_offset)


@op
def normal(
    mean: Operand,
    std: Operand,
    shape: Sequence[Size],
    dtype: DataType = DataType.Float,
    *,
    rng_seed: Operand | None = None,
    rng_offset: Operand | None = None,
) -> TensorView:
    def box_muller(draw: Draw, mean: torch.Tensor, std: torch.Tensor) -> torch.Tensor:
        radius = torch.sqrt(-2 * torch.log(1 - draw()))
        return (mean + std * radius * torch.cos(math.tau * draw())).to(dtype.value)

    return _random(box_muller, (mean, std), shape, dtype, rng_seed, rng_offset)


@op
def rand_like(arg: TensorView) -> TensorView:
    return uniform(0.0, 1.0, arg.shape(), arg.dtype())


@op
def randn_like(arg: TensorView) -> TensorView:
    return normal(0.0, 1.0, arg.shape(), arg.dtype())


def _random(
    distribution: Callable[..., torch.Tensor],
    parameters: Sequence[Operand],
    shape: Sequence[Size],
    dtype: DataType,
    seed: Operand | None,
    offset: Operand | None,
) -> TensorView:
    type = torch_dtype(dtype)
    if not type.is_floating_point:
        raise FuserError(f"random numbers are of a real floating type, not {dtype.name}")
    if (seed is None) != (offset is None):
        raise FuserError("it takes both rng_seed and rng_offset, or neither")

    def drawn(
        shape: Sequence[int], state: Sequence[torch.Tensor], *parameters: torch.Tensor
    ) -> torch.Tensor:
        numbers = iter(range(_MOST_DRAWS))

        def single() -> torch.Tensor:
            if not state:
                return torch.rand(shape, dtype=torch.float32)
            return seeded_uniform(shape, state[0].long(), state[1].long(), next(numbers))

        def double() -> torch.Tensor:
            return single().double() + single().double() * 2.0**-_UNIFORM_BITS

        return distribution(double if type == torch.float64 else single, *parameters)

    state = [as_tensor(x, torch.int64) for x in (seed, offset) if x is not None]
    numbers = [as_tensor(scalar(x), computed_in(type)) for x in parameters]
    return TensorView(type, len(shape), drawn, (sizes(shape, least=0), state, *numbers))
