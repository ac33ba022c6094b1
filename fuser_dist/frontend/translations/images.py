"""Ops on images that are reshapes at heart. Their other forms are left to ATen."""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.graph import Value
from fuser_dist.ir.term import Term


def is_whole_image(call: Call) -> bool:
    """Whether its image is of floats, and on one device.

    ATen's kernels gather a sharded side once, where each slice or lookup of a translation would
    send messages of its own.
    """
    x = call.tensors[0]
    return x.is_floating_point() and 0 not in (*x.shape, *call.shape) and not call.on_mesh


def has_whole_planes(call: Call) -> bool:
    """With one channel after the other. For channels last, ATen's lookups are quick."""
    return is_whole_image(call) and call.tensors[0].is_contiguous()


def _shuffled(call: Call, x: Term, parts: Sequence[int], order: Sequence[int]) -> Value:
    """With its last three dimensions split into `parts`, which are joined in another `order`."""
    build, batch = call.build, x.ndim - 3
    split = build.reshape(x.value, (*x.shape[:batch], *parts))
    moved = build.rearrange(split, [*range(batch), *(batch + part for part in order)])
    return build.reshape(moved, call.shape)


@translates("pixel_shuffle", computes=False)
def pixel_shuffle(call: Call, x: Term, factor: int) -> Value:
    parts = call.shape[-3], factor, factor, *x.shape[-2:]
    return _shuffled(call, x, parts, (0, 3, 1, 4, 2))


@translates("pixel_unshuffle", computes=False)
def pixel_unshuffle(call: Call, x: Term, factor: int) -> Value:
    parts = x.shape[-3], call.shape[-2], factor, call.shape[-1], factor
    return _shuffled(call, x, parts, (0, 2, 4, 1, 3))


@translates("channel_shuffle", computes=False)
def channel_shuffle(call: Call, x: Term, groups: int) -> Value | None:
    if x.ndim != 4:
        return None
    return _shuffled(call, x, (groups, x.shape[1] // groups, *x.shape[2:]), (1, 0, 2, 3))
