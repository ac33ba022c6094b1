"""Gives buffers their offsets in one allocation, where those that never live together overlap."""

from __future__ import annotations

from collections.abc import Sequence

_ALIGNMENT = 512
"""That of torch's own allocations."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def packed(lives: Sequence[tuple[int, int, int]]) -> tuple[dict[int, int], int]:
    """Each life is a first step, a last step and bytes. The largest take the lowest room first.

    It returns the offsets by first step, and the bytes of all.
    """
    offsets: dict[int, int] = {}
    taken: dict[int, list[tuple[int, int]]] = {}
    total = 0
    for first, last, nbytes in sorted(lives, key=lambda life: -life[2]):
        offset, nbytes = 0, aligned(nbytes)
        others = {span for position in range(first, last) for span in taken.get(position, ())}
        for low, high in sorted(others):
            if offset + nbytes <= low:
                break
            offset = max(offset, high)
        for position in range(first, last):
            taken.setdefault(position, []).append((offset, offset + nbytes))
        offsets[first], total = offset, max(total, offset + nbytes)
    return offsets, total
