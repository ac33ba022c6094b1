"""The two ways to attend within a chunk: `flex_attention` on a GPU, and a softmax by ATen."""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch.nn.attention.flex_attention import flex_attention

from fuser_dist.ir.dtypes import format_dtype, widened
from fuser_dist.ir.graph import Value

Labels = tuple[int, ...]
"""Names for a tensor's dimensions. Those of the logits are their positions from the end."""

ROW, HEAD, QUERY, KEY, KEY_WIDTH, VALUE_WIDTH = range(-4, 2)

Chunk = dict[int, slice]
"""A part of the logits, by label. The keys are never cut."""


class Kernel(ABC):
    """Holds the query, the key, the value and the biases, in the form in which it reads them."""

    def __init__(
        self, operands: Sequence[torch.Tensor], labels: Sequence[Labels], scale: float
    ) -> None:
        self.operands, self.labels, self.scale = list(operands), list(labels), scale

    @property
    @abstractmethod
    def cut(self) -> tuple[int, int]:
        """The innermost label to cut, and the most of it that a chunk may have."""

    def prepare(self, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
        """What to call the kernel on, from a chunk of each operand. Ends may be padded."""
        return pieces

    @abstractmethod
    def __call__(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor: ...


def chunk_logits(query_elements: int) -> int:
    """Several copies of a chunk's logits are alive at once. Together they match the query."""
    return min(max(query_elements // 8, 2**15), 2**24)


class Softmax(Kernel):
    """Stores a chunk's logits, in float32 or wider."""

    @property
    def cut(self) -> tuple[int, int]:
        query, key = self.operands[:2]
        queries = max(chunk_logits(query.numel()) // key.shape[-2], 1)
        for label in range(QUERY, -query.ndim, -1):
            if queries < query.shape[label]:
                return label, queries
            queries //= query.shape[label]
        return -query.ndim, queries

    def __call__(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        wide = widened(pieces[0].dtype)
        query, key, value = (x.to(wide) for x in pieces[:3])
        logits = (query * self.scale) @ key.mT
        for bias, labels in zip(pieces[3:], self.labels[3:], strict=True):
            dims = range(-logits.ndim, 0)
            logits += bias[tuple(slice(None) if dim in labels else None for dim in dims)]
        hidden = logits.detach().amax(-1, keepdim=True) == -math.inf
        attended = logits.masked_fill_(hidden, 0).softmax(-1) @ value
        return attended.masked_fill(hidden, 0).to(pieces[0].dtype)


FLEX_CHUNK = 2**27
"""The most elements of a query. The GPU takes about as long for them as the host for one call."""
BLOCK = 128
"""Sequences are padded to whole blocks, and the kernel is compiled for any number of those. Only
then can it do without bounds checks, and read the biases with wide loads."""


SHARED_MEMORY = 227 * 1024
"""What a block may have on an H100, which no GPU exceeds."""
_TUNED_WIDTHS = (64, 128, 256)
_USUAL_TILE, _USUAL_STAGES = 64, 3
"""Inductor fits its tiles to a GPU only at the tuned widths. At any other it takes these."""


def flex_refusal(operands: Sequence[torch.Tensor | Value]) -> str | None:
    """Why `flex_attention` cannot take a query, key and value with their biases on any GPU."""
    query, _, value, *biases = operands
    widths = query.shape[-1], value.shape[-1]
    if query.dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return f"flex_attention does not take {format_dtype(query.dtype)}"
    if not all(16 <= width <= 256 for width in widths):
        return "flex_attention takes heads of width 16 to 256"
    if widths[0] in _TUNED_WIDTHS:
        return None
    # Widths are rounded up to powers of two. A block holds its queries, and for each stage the
    # keys, the values and a tile of each bias.
    keys, values = (query.dtype.itemsize << (width - 1).bit_length() for width in widths)
    stage = keys + values + sum(_USUAL_TILE * bias.dtype.itemsize for bias in biases)
    needed = _USUAL_TILE * (keys + _USUAL_STAGES * stage)
    if needed <= SHARED_MEMORY:
        return None
    return (
        f"flex_attention would need about {needed // 1024} KiB of shared memory for heads of width "
        f"{widths[0]}{' with a bias' if biases else ''}, and an H100 has {SHARED_MEMORY // 1024}"
    )


class Flex(Kernel):
    """Never stores a logit. One compilation serves every number of rows and every length."""

    @staticmethod
    def takes(operands: Sequence[torch.Tensor]) -> bool:
        return operands[0].is_cuda and flex_refusal(operands) is None

    def __init__(
        self, operands: Sequence[torch.Tensor], labels: Sequence[Labels], scale: float
    ) -> None:
        super().__init__(operands, labels, scale)
        if not any(KEY in own for own in labels[3:]):
            # The padded keys need a bias to hide them.
            self.operands.append(operands[1].new_zeros(operands[1].shape[-2]))
            self.labels.append((KEY,))
        self.biases = range(3, len(self.operands))
        for i in self.biases:
            bias, own = self.operands[i], self.labels[i]
            self.operands[i] = bias = _padded(bias, own, [*range(bias.ndim)], -math.inf)
            peak = bias.amax(-1) if KEY in own else bias
            self.operands.append(peak.float().nan_to_num(neginf=0))
            self.labels.append(tuple(label for label in own if label != KEY))

    @property
    def cut(self) -> tuple[int, int]:
        # This bounds the copies that `prepare` makes, and keeps the kernel's offsets in 32 bits.
        row = max(x.shape[-3] * _round_up(x.shape[-2]) * x.shape[-1] for x in self.operands[:3])
        return ROW, max(FLEX_CHUNK // row, 1)

    def prepare(self, pieces: list[torch.Tensor]) -> list[torch.Tensor]:
        # Strides are compiled in, so every caller gets the layout that a projection leaves.
        ndim = pieces[0].ndim
        order = [*range(ndim - 3), ndim - 2, ndim - 3, ndim - 1]
        return [_padded(pieces[i], self.labels[i], order, 0) for i in range(3)] + pieces[3:]

    def __call__(self, pieces: Sequence[torch.Tensor]) -> torch.Tensor:
        # Dimensions outside the rows have extent 1 in a chunk.
        heads = [x.view(x.shape[-4:]).transpose(1, 2).unflatten(1, (-1, BLOCK)) for x in pieces[:3]]
        read = [[label for label in own if label >= ROW] for own in self.labels[3:]]
        terms = [x.view([-1] if own else []) for x, own in zip(pieces[3:], read, strict=True)]
        for x in (*heads, *terms):
            torch._dynamo.maybe_mark_dynamic(x, [*range(min(x.ndim, 2))])
        wide = any(x.numel() >= 2**31 for x in terms)
        blocks = [
            x.new_full((), x.shape[1], dtype=torch.int64 if wide else torch.int32)
            for x in heads[:2]
        ]
        # Past its limit of variants Dynamo would run eagerly, and store the logits.
        with torch._dynamo.config.patch(cache_size_limit=256):
            attended = _compiled()(heads, terms, read, blocks, self.scale)
        return attended[(None,) * (pieces[0].ndim - 4)]


@functools.cache
def _compiled() -> Callable[..., torch.Tensor]:
    return torch.compile(_flex, fullgraph=True, dynamic=False)


def _flex(
    heads: Sequence[torch.Tensor],
    terms: Sequence[torch.Tensor],
    read: Sequence[Sequence[int]],
    blocks: Sequence[torch.Tensor],
    scale: float,
) -> torch.Tensor:
    """`terms` are the biases and then each one's largest over keys. They are flat, because Inductor
    cannot differentiate a captured tensor whose extent is a product, such as blocks times BLOCK.

    Backward gets its probabilities from the log-sum-exp, and near -1e9 that has no digits left
    for the log of the sum. So a logit takes its biases, rounding as it does in eager PyTorch, and
    then gives back their peaks: a fully masked row is all zeros, and its gradient is eager's.
    """
    query, key, value = (x.flatten(1, 2).transpose(1, 2) for x in heads)
    count, head_count = len(terms) // 2, query.shape[1]

    def biased(
        logit: torch.Tensor, row: torch.Tensor, head: torch.Tensor, i: torch.Tensor, j: torch.Tensor
    ) -> torch.Tensor:
        position, found = (row, head, i, j), []
        for term, own in zip(terms, read, strict=True):
            if own:
                offset = position[own[0]]
                for label in own[1:]:
                    if label == HEAD:
                        offset = offset * head_count + head
                    else:
                        offset = offset * blocks[label] * BLOCK + position[label]
                term = term[offset]
            found.append(term)
        return sum(found[:count], logit) - sum(found[count + 1 :], found[count])

    return flex_attention(query, key, value, biased, scale=scale)


def _round_up(length: int) -> int:
    return -(-length // BLOCK) * BLOCK


def _padded(x: torch.Tensor, labels: Labels, order: list[int], fill: float) -> torch.Tensor:
    """`x`, dense with its dimensions in `order`, and its sequences padded with `fill`."""
    pairs = zip(x.shape, labels, strict=True)
    shape = tuple(_round_up(n) if label in (QUERY, KEY) else n for n, label in pairs)
    strides = tuple(
        math.prod(shape[d] for d in order[order.index(dim) + 1 :]) for dim in range(x.ndim)
    )
    if shape == x.shape and x.permute(order).is_contiguous():
        return x.as_strided(shape, strides).detach()
    padded = x.new_empty_strided(shape, strides)
    for dim, extent in enumerate(x.shape):
        padded.narrow(dim, extent, shape[dim] - extent).fill_(fill)
    padded[tuple(map(slice, x.shape))] = x
    return padded
