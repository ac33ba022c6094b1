"""Evaluates attention and its gradients one chunk of rows at a time."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch

from fuser_dist.ir.dtypes import widened
from fuser_dist.ir.graph import Value
from fuser_dist.ir.modes import outside_function_modes
from fuser_dist.ir.ops.attention_kernels import (
    FLEX_CHUNK,
    Chunk,
    Flex,
    Kernel,
    Labels,
    Softmax,
    chunk_logits,
    flex_refusal,
)

SLOW_PATH = "the logits are stored a chunk at a time, which is slower"

_too_large: set[Hashable] = set()
"""The calls for which `flex_attention` has wanted more shared memory than their GPU has."""


def forward(
    operands: Sequence[torch.Tensor], labels: Sequence[Labels], scale: float, result: torch.Tensor
) -> None:
    query, key = operands[:2]
    if 0 in (result.numel(), key.shape[-2]):
        result.zero_()
        return

    def attend(kernel: Kernel) -> None:
        for chunk in chunks_of(query.shape, *kernel.cut):
            target = result[index_of(chunk, labels[0])]
            target.copy_(_crop(kernel(_pieces(kernel, chunk)), target.shape))

    _run(attend, operands, labels, scale, wanted=())


def backward(
    operands: Sequence[torch.Tensor],
    labels: Sequence[Labels],
    scale: float,
    cotangent: torch.Tensor,
    results: Mapping[int, torch.Tensor],
) -> None:
    """Fills in the gradients of some operands, by index. Each chunk is computed again."""
    query, key = operands[:2]
    if 0 in (cotangent.numel(), key.shape[-2]):
        for result in results.values():
            result.zero_()
        return

    def differentiate(kernel: Kernel) -> None:
        chunks = chunks_of(query.shape, *kernel.cut)
        # An operand that lacks a dimension which is cut gets a share from several chunks.
        sums = {
            i: x.zero_().to(widened(x.dtype))
            for i, x in results.items()
            if i >= 3 or not chunks[0].keys() <= set(labels[i])
        }
        for chunk in chunks:
            pieces = _pieces(kernel, chunk)
            given = cotangent[index_of(chunk, labels[0])]
            with torch.enable_grad():
                leaves = [pieces[i].requires_grad_() for i in results]
                gradients = torch.autograd.grad(_crop(kernel(pieces), given.shape), leaves, given)
            for i, gradient in zip(results, gradients, strict=True):
                target = sums.get(i, results[i])[index_of(chunk, labels[i])]
                (target.add_ if i in sums else target.copy_)(_crop(gradient, target.shape))
        for i, total in sums.items():
            results[i].copy_(total)

    _run(differentiate, operands, labels, scale, wanted=tuple(results))


def workspace(heads: Sequence[Value], biases: Sequence[Value], gpu: bool) -> int:
    """About the bytes that `forward` takes for a query, key and value, and their biases."""
    query = heads[0]
    if gpu and flex_refusal([*heads, *biases]) is None:
        chunk = min(query.type.nbytes, FLEX_CHUNK * query.dtype.itemsize)
        return 4 * chunk + sum(x.type.nbytes for x in biases)
    return 4 * chunk_logits(math.prod(query.shape)) * max(query.dtype.itemsize, 4)


def caveat(operands: Sequence[Value]) -> str:
    refusal = flex_refusal(operands)
    return f"{refusal}: {SLOW_PATH}" if refusal else ""


def _run(
    work: Callable[[Kernel], None],
    operands: Sequence[torch.Tensor],
    labels: Sequence[Labels],
    scale: float,
    wanted: tuple[int, ...],
) -> None:
    """Only Triton knows for sure whether its kernel fits a GPU, and says so by failing."""
    query, _, value = operands[:3]
    dtypes, widths = tuple(x.dtype for x in operands), (query.shape[-1], value.shape[-1])
    call = query.device, dtypes, widths, tuple(labels), wanted
    without_autocast = torch.autocast(query.device.type, enabled=False)
    with torch.no_grad(), without_autocast, outside_function_modes():
        if Flex.takes(operands) and call not in _too_large:
            try:
                work(Flex(operands, labels, scale))
                return
            except Exception as error:
                # Inductor wraps Triton's OutOfResources, in a class that depends on its version.
                if "out of resource" not in str(error):
                    raise
            _too_large.add(call)
            warnings.warn(
                f"flex_attention needs more shared memory than {query.device} has, for "
                f"{query.dtype} heads of width {widths[0]}: {SLOW_PATH}",
                stacklevel=1,
            )
        work(Softmax(operands, labels, scale))


def chunks_of(shape: Sequence[int], label: int, most: int) -> list[Chunk]:
    """Single indices outside the dimension `label`, and even runs of at `most` along it."""
    *outer, extent = shape[: len(shape) + label + 1]
    count = -(-extent // most)
    runs = [slice(extent * i // count, extent * (i + 1) // count) for i in range(count)]
    singles = [[slice(i, i + 1) for i in range(n)] for n in outer]
    return [dict(enumerate(cut, -len(shape))) for cut in itertools.product(*singles, runs)]


def _pieces(kernel: Kernel, chunk: Chunk) -> list[torch.Tensor]:
    pairs = zip(kernel.operands, kernel.labels, strict=True)
    return kernel.prepare([x[index_of(chunk, labels)].detach() for x, labels in pairs])


def index_of(chunk: Chunk, labels: Labels) -> tuple[slice, ...]:
    return tuple(chunk.get(label, slice(None)) for label in labels)


def _crop(padded: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    return padded[tuple(map(slice, shape))]
