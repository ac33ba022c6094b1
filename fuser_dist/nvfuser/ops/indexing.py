"""Lookups and scatters."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from fuser_dist.errors import FuserError
from fuser_dist.nvfuser.checks import dimension
from fuser_dist.nvfuser.ops.operands import Operand, Size, all_but, as_tensor, like, scalar, size
from fuser_dist.nvfuser.ops.table import op
from fuser_dist.nvfuser.tensor_view import TensorView

_RENORM_EPSILON = 1e-7
"""What torch's embedding adds to a norm before it divides by it."""


@op
def select(arg: TensorView, index: Size | TensorView, dim: int) -> TensorView:
    dim = dimension(dim, arg.ndim)
    if not isinstance(index, TensorView):
        result = TensorView(arg.type, arg.ndim - 1, torch.select, (arg, dim, size(index)))
    elif index.ndim:
        raise FuserError(f"an index that is a tensor has no dimensions, not {index.ndim}")
    else:
        row = index_select(arg, index, dim)
        result = TensorView(arg.type, arg.ndim - 1, torch.squeeze, (row, dim))
    return result.follows(arg, [each for each in range(arg.ndim) if each != dim])


@op
def index_select(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """nvFuser prints the index as broadcast to the tensor's other dimensions."""
    dim = dimension(dim, arg.ndim)
    if check_index(index).ndim not in (0, 1, arg.ndim):
        raise FuserError(f"the index has {index.ndim} dimensions, and the tensor {arg.ndim}")

    def selected(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        if index.ndim > 1 and index.numel() != index.shape[dim]:
            raise FuserError(f"the index has the extent 1 in all dimensions but {dim}")
        return x.index_select(dim, index.flatten())

    return like(arg, selected, index).follows(arg, all_but(arg.ndim, dim))


@op
def gather(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    """The tensor broadcasts, since nvFuser prints `take_along_axis` as this."""
    dim = _along(arg, index, dim)

    def gathered(x: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
        broadcasts = [each != dim and x.shape[each] == 1 for each in range(x.ndim)]
        shape = [extent if broadcasts[each] else -1 for each, extent in enumerate(index.shape)]
        return x.expand(shape).gather(dim, index.long())

    return like(arg, gathered, index)


@op
def take_along_axis(arg: TensorView, index: TensorView, dim: int) -> TensorView:
    dim = _along(arg, index, dim)
    return like(arg, lambda x, i: x.take_along_dim(i.long(), dim), index)


@op
def scatter(arg: TensorView, index: TensorView, src: Operand, dim: int) -> TensorView:
    dim = _along(arg, index, dim)

    def scattered(x: torch.Tensor, index: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        return x.scatter(dim, index.long(), items if items.ndim else items.expand(index.shape))

    return like(arg, scattered, index, as_tensor(src, arg.type))


@op
def index_put_accumulate(acc: TensorView, index: TensorView, value: TensorView) -> TensorView:
    def added(x: torch.Tensor, index: torch.Tensor, items: torch.Tensor) -> torch.Tensor:
        if items.shape != index.shape + x.shape[1:]:
            raise FuserError("the value must have one row of the accumulator for each index")
        return x.index_put((index,), items, accumulate=True)

    return like(acc, added, check_index(index), value)


@op
def embedding_fwd(
    input: TensorView,
    weight: TensorView,
    padding_idx: Operand | None = None,
    max_norm: Operand | None = None,
    norm_type: Operand | None = None,
    scale_grad_by_freq: Operand | None = None,
    sparse: Operand | None = None,
) -> TensorView:
    """`max_norm` scales the rows that are returned, and leaves the weight as it is. The other
    options concern only a gradient."""
    if weight.ndim != 2:
        raise FuserError(f"the weight has 2 dimensions, not {weight.ndim}")

    def embedded(
        index: torch.Tensor, table: torch.Tensor, most: float | None, order: float | None
    ) -> torch.Tensor:
        rows = F.embedding(index, table)
        if most is None:
            return rows
        wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
        norm = torch.linalg.vector_norm(wide, 2 if order is None else order, -1, keepdim=True)
        return torch.where(norm > most, wide * most / (norm + _RENORM_EPSILON), wide).to(rows.dtype)

    operands = check_index(input), weight, scalar(max_norm), scalar(norm_type)
    return TensorView(weight.type, input.ndim + 1, embedded, operands)


def check_index(index: TensorView) -> TensorView:
    if index.type not in (torch.int32, torch.int64):
        raise FuserError(f"indices are Int or Int32, not {index.dtype().name}")
    return index


def _along(arg: TensorView, index: TensorView, dim: int) -> int:
    """Thunder's cross entropy takes along labels that a `Float` zero in `where` has promoted."""
    if not (index.type in (torch.float32, torch.float64) and index.holds_integers):
        check_index(index)
    if index.ndim != arg.ndim:
        raise FuserError(f"the index has {index.ndim} dimensions, and the tensor {arg.ndim}")
    return dimension(dim, arg.ndim)
