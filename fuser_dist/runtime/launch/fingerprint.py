"""A few numbers by which ranks can tell how far their copies of some tensors are apart.

The tensors are cut into rows. Each row gives two sums with fixed random weights, and its norm. Two
rows that differ by d give sums that differ by about the norm of d, wherever the differences lie.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache

import numpy as np
import torch

_NARROW, _WIDE = 512, 1 << 16
"""Elements of a row. Wide rows keep the fingerprint of a large tensor short."""
_BATCH = 1 << 21
"""The elements that are summed at once, which bounds the memory."""
_LARGEST = 1e15
"""Stands for infinity, so that a mask's rows still have finite norms."""
_PRIME = (1 << 24) - 3
"""float32 holds every remainder by it."""


@dataclass
class _Batch:
    width: int
    spans: list[tuple[int, slice | None, torch.Tensor | None]] = field(default_factory=list)
    """Which tensor, which of its elements if not all, and the zeros that fill their last row."""
    owners: list[int] = field(default_factory=list)
    """The tensor of each row."""


class Fingerprinter:
    """For contiguous tensors like those that it is made with. Small ones share their kernels."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self._batches: list[_Batch] = []
        unfilled: dict[tuple[torch.dtype, int], _Batch] = {}
        for index, tensor in enumerate(tensors):
            for start, stop, width in _spans(size := tensor.numel()):
                batch = unfilled.get((tensor.dtype, width))
                if batch is None or len(batch.owners) * width + stop - start > _BATCH:
                    batch = unfilled[tensor.dtype, width] = _Batch(width)
                    self._batches.append(batch)
                missing = (start - stop) % width
                span = None if stop - start == size else slice(start, stop)
                batch.spans.append((index, span, tensor.new_zeros(missing) if missing else None))
                batch.owners += [index] * ((stop - start + missing) // width)
        owners = np.array([owner for batch in self._batches for owner in batch.owners], int)
        self._order = owners.argsort(kind="stable")
        self.owners = owners[self._order]
        """The tensor of each row of a fingerprint."""

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Callable[[], np.ndarray]:
        """Starts the work. Only the function that is returned waits for the device."""
        if not self._batches:
            return lambda: np.zeros((0, 3), np.float32)
        sums = torch.cat([_sums(_rows(batch, tensors)) for batch in self._batches])
        on_host, copied = sums.to("cpu", non_blocking=True), None
        if sums.is_cuda:
            copied = torch.cuda.Event(blocking=True)
            copied.record()

        def result() -> np.ndarray:
            if copied:
                # On a new thread the first GPU is current, and a wait would open a context there.
                torch.cuda.set_device(copied.device)
                copied.synchronize()
            return on_host.numpy()[self._order]

        return result


def distances(ours: np.ndarray, theirs: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` tensors, the largest difference of a row, relative to its norm.

    A row that is smaller than its tensor's usual one may have cancelled, and is judged as that.
    """
    norms = np.maximum(ours[:, 2], theirs[:, 2]).astype(np.float64)
    usual = np.bincount(owners, norms, count) / np.bincount(owners, minlength=count).clip(1)
    scales = np.maximum(norms, usual[owners]).clip(np.finfo(np.float32).tiny)
    largest = np.zeros(count)
    np.maximum.at(largest, owners, np.abs(ours - theirs).max(1) / scales)
    return largest


def _spans(size: int) -> list[tuple[int, int, int]]:
    """The start, the stop and the rows' width."""
    wide = size - size % _WIDE if size >= _BATCH else 0
    spans = [(start, min(start + _BATCH, wide), _WIDE) for start in range(0, wide, _BATCH)]
    return [*spans, (wide, size, _NARROW)] if size > wide else spans


def _rows(batch: _Batch, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    parts = []
    for index, span, zeros in batch.spans:
        parts.append(tensors[index].view(-1)[span] if span else tensors[index])
        if zeros is not None:
            parts.append(zeros)
    rows: torch.Tensor = torch._utils._flatten_dense_tensors(parts).view(-1, batch.width)
    return torch.view_as_real(rows).flatten(1) if rows.is_complex() else rows


def _sums(rows: torch.Tensor) -> torch.Tensor:
    """Whole numbers give exact remainders and no norm, so that any difference is a large one."""
    if rows.is_floating_point():
        rows = rows.float().nan_to_num(_LARGEST / 3).clamp_(-_LARGEST, _LARGEST)
        sums = (rows[:, None] * _weights(rows.shape[1], rows.dtype, rows.device)).sum(2)
        return torch.cat([sums, torch.linalg.vector_norm(rows, dim=1, keepdim=True)], 1)
    sums = (rows.long()[:, None] * _weights(rows.shape[1], torch.int64, rows.device)).sum(2)
    return torch.nn.functional.pad((sums % _PRIME).float(), (0, 1))


@cache
def _weights(width: int, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """From NumPy's frozen stream, which is the same on every host."""
    generator = np.random.RandomState(0)
    signed = generator.uniform(0.5, 1.5, (2, width)) * generator.choice([-1, 1], (2, width))
    return torch.from_numpy(signed if dtype.is_floating_point else signed * 2**30).to(device, dtype)
