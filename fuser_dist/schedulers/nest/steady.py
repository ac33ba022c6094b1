"""Finds what a kernel should compute before a loop, because it is the same in every turn.

NVRTC would repeat a conversion or a quick function, which are assembly, and any function with a
branch in it, such as `pow` or a division.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from fuser_dist.schedulers.nest.domain import Use
from fuser_dist.schedulers.nest.ops import instructions_for
from fuser_dist.schedulers.nest.space import Space


def steady_parts(
    space: Space,
    roots: Sequence[Use],
    axes: Collection[int],
    known: Collection[Use],
    are_known_steady: bool = True,
) -> list[Use]:
    """The last values on the way to `roots` that do not move along the axes, if they follow from a
    slow op or, like a norm's scale, from totals.

    Totals and the `known` are steady, unless each lane of a vector has its own, as down columns.
    """
    domain, producers = space.domain, space.domain.graph.producers
    steady, costly, wanted = set[Use](), set[Use](), list[Use]()
    for use in domain.cone(roots, known):
        if domain.is_total(use.value) or use in known:
            if are_known_steady and not domain.is_scan(use.value):
                steady.add(use)
            continue
        operands = domain.operands(use)
        if _moves(space, use, axes) or not steady.issuperset(operands):
            wanted += filter(costly.__contains__, operands)
            continue
        steady.add(use)
        is_slow = use.value in producers and instructions_for(producers[use.value]) > 1
        if is_slow or any(x in costly or domain.is_total(x.value) for x in operands):
            costly.add(use)
    return list(dict.fromkeys([*wanted, *filter(costly.__contains__, roots)]))


def _moves(space: Space, use: Use, axes: Collection[int]) -> bool:
    """Whether it does so itself, whatever its operands do."""
    if access := space.reads.get(use):
        return any(axis in each.strides for each in (access, *access.ranges) for axis in axes)
    return space.domain.is_scan(use.value)
