"""Evaluates attention and its gradients one chunk of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence

import torch

from fuser_dist.ops.attention_kernels import Chunk, Flex, Kernel, Labels, Softmax


def forward(
    operands: Sequence[torch.Tensor], labels: Sequence[Labels], scale: float
) -> torch.Tensor:
    query, key, value = operands[:3]
    result = _heads_inside((*query.shape[:-1], value.shape[-1]), query)
    if 0 in (result.numel(), key.shape[-2]):
        return result.zero_()
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        kernel = _kernel(operands, labels, scale)
        for chunk in _chunks(query.shape, *kernel.cut):
            target = result[_index(chunk, labels[0])]
            target.copy_(_crop(kernel(_pieces(kernel, chunk)), target.shape))
    return result


def backward(
    operands: Sequence[torch.Tensor],
    labels: Sequence[Labels],
    scale: float,
    cotangent: torch.Tensor,
    wanted: Mapping[int, torch.dtype],
) -> list[torch.Tensor]:
    """The gradients of the operands `wanted`, in those dtypes. Each chunk is computed again."""
    query, key = operands[:2]
    if 0 in (cotangent.numel(), key.shape[-2]):
        return [torch.zeros_like(operands[i], dtype=dtype) for i, dtype in wanted.items()]
    with torch.no_grad(), torch.autocast(query.device.type, enabled=False):
        kernel = _kernel(operands, labels, scale)
        chunks = _chunks(query.shape, *kernel.cut)
        # An operand that lacks a dimension which is cut gets a share from several chunks.
        sums = {
            i: query.new_zeros(operands[i].shape, dtype=torch.promote_types(dtype, torch.float32))
            for i, dtype in wanted.items()
            if i >= 3 or not chunks[0].keys() <= set(labels[i])
        }
        results = {
            i: sums[i] if i in sums else _heads_inside(operands[i].shape, query) for i in wanted
        }
        for chunk in chunks:
            pieces = _pieces(kernel, chunk)
            given = cotangent[_index(chunk, labels[0])]
            with torch.enable_grad():
                leaves = [pieces[i].requires_grad_() for i in wanted]
                gradients = torch.autograd.grad(_crop(kernel(pieces), given.shape), leaves, given)
            for i, gradient in zip(wanted, gradients, strict=True):
                target = results[i][_index(chunk, labels[i])]
                (target.add_ if i in sums else target.copy_)(_crop(gradient, target.shape))
    return [results[i].to(dtype) for i, dtype in wanted.items()]


def _kernel(operands: Sequence[torch.Tensor], labels: Sequence[Labels], scale: float) -> Kernel:
    return (Flex if Flex.takes(operands) else Softmax)(operands, labels, scale)


def _chunks(shape: Sequence[int], label: int, most: int) -> list[Chunk]:
    """Single indices outside the dimension `label`, and even runs of at `most` along it."""
    *outer, extent = shape[: len(shape) + label + 1]
    count = -(-extent // most)
    runs = [slice(extent * i // count, extent * (i + 1) // count) for i in range(count)]
    singles = [[slice(i, i + 1) for i in range(n)] for n in outer]
    return [dict(enumerate(cut, -len(shape))) for cut in itertools.product(*singles, runs)]


def _pieces(kernel: Kernel, chunk: Chunk) -> list[torch.Tensor]:
    pairs = zip(kernel.operands, kernel.labels, strict=True)
    return kernel.prepare([x[_index(chunk, labels)].detach() for x, labels in pairs])


def _index(chunk: Chunk, labels: Labels) -> tuple[slice, ...]:
    return tuple(chunk.get(label, slice(None)) for label in labels)


def _crop(padded: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return padded[tuple(map(slice, shape))]


def _heads_inside(shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """An empty [..., heads, sequence, width] tensor whose heads can be merged without a copy."""
    *batch, heads, length, width = shape
    return like.new_empty((*batch, length, heads, width)).transpose(-2, -3)
