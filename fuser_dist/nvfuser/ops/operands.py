"""The types of operands, and the forms in which ops take them."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from numbers import Complex, Integral, Real
from typing import Any

import torch

from fuser_dist.errors import FuserError
from fuser_dist.ir.dtypes import is_inexact
from fuser_dist.nvfuser.checks import integer
from fuser_dist.nvfuser.tensor_view import Number, Scalar, ScalarTensor, TensorView, Val

Operand = Val | Number
Size = Scalar | int

_NUMBERS = {bool: torch.bool, Integral: torch.int64, Real: torch.float64, Complex: torch.complex128}


def type_of(x: Operand) -> torch.dtype:
    """A Python float is a `Double`."""
    if isinstance(x, Val):
        return x.type
    for kind, dtype in _NUMBERS.items():
        if isinstance(x, kind):
            return dtype
    raise TypeError(f"expected a tensor or a scalar, not {type(x).__name__}")


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def promoted(operands: Sequence[Operand], widens: bool = True) -> torch.dtype:
    """As in torch, a tensor of no dimensions counts only if it is of a higher kind than the other
    tensors, and so does a scalar beside any tensor."""

    def own(x: Operand) -> torch.dtype:
        return computed_in(type_of(x)) if widens else type_of(x)

    def example(dtype: torch.dtype, ndim: int) -> torch.Tensor:
        return torch.ones([1] * min(ndim, 1), dtype=dtype, device="cpu")

    tensors = sorted((x for x in operands if isinstance(x, TensorView)), key=lambda x: -x.ndim)
    if not tensors:
        return functools.reduce(torch.promote_types, map(own, operands))
    others: list[Any] = [example(own(x), x.ndim) for x in tensors[1:]]
    others += [example(own(x), 0).item() for x in operands if not isinstance(x, TensorView)]
    dtype = own(tensors[0])
    for other in others:
        if isinstance(other, float | complex) and not is_inexact(dtype):
            dtype = torch.float32  # Whatever torch's default is.
        dtype = torch.result_type(example(dtype, tensors[0].ndim), other)
    return dtype


def constant(x: Operand | None) -> Any:
    """Its number, if that is known when it is defined."""
    if isinstance(x, Val):
        return x.value if isinstance(x, Scalar) else None
    return x


def scalar(x: Any) -> Any:
    if isinstance(x, TensorView | list):
        raise TypeError(f"expected a scalar, not a {type(x).__name__}")
    return x


def as_tensor(x: Operand, dtype: torch.dtype) -> TensorView:
    """A scalar gets this type. A tensor stays as it is."""
    if isinstance(x, TensorView):
        return x
    if not isinstance(x, Scalar):
        return ScalarTensor(scalar(x), dtype)
    if dtype not in x.tensors:
        x.tensors[dtype] = ScalarTensor(x, dtype)
    return x.tensors[dtype]


def size(x: Size) -> Size:
    """One that is computed in floats is truncated."""
    if isinstance(x, Scalar) and x.is_symbolic():
        if x.type.is_complex:
            raise FuserError("a size cannot be complex")
        return Scalar(torch.int64, int, (x,))
    number = x.value if isinstance(x, Scalar) else x
    return integer(int(number) if isinstance(number, float) and number.is_integer() else number)


def sizes(items: Sequence[Size], least: int | None = None) -> list[Size]:
    if not isinstance(items, Sequence):
        raise TypeError(f"expected a list of sizes, not {type(items).__name__}")
    found = list(map(size, items))
    for x in found:
        if least is not None and isinstance(x, int) and x < least:
            raise FuserError(f"{x} is less than {least}, the least that is allowed here")
    return found


def like(arg: TensorView, function: Callable[..., torch.Tensor], *others: Any) -> TensorView:
    return TensorView(arg.type, arg.ndim, function, (arg, *others))


def all_but(ndim: int, *dims: int) -> list[int | None]:
    """For `follows`, from an op that works along `dims`."""
    return [None if dim in dims else dim for dim in range(ndim)]


def several(
    function: Callable[..., Sequence[torch.Tensor]],
    operands: tuple[Any, ...],
    *results: tuple[torch.dtype, int],
) -> tuple[TensorView, ...]:
    """The results of one function, each with its type and its number of dimensions."""
    together = Val(results[0][0], function, operands)
    return tuple(
        TensorView(dtype, ndim, operator.itemgetter(index), (together,))
        for index, (dtype, ndim) in enumerate(results)
    )
