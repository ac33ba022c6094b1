"""Where a vector's random numbers share their rounds of Philox, which gives four at a time."""

from __future__ import annotations

from fuser_dist.ir.ops import Elementwise, Full, Iota, Rearrange, Reshape
from fuser_dist.schedulers.access import Access
from fuser_dist.schedulers.nest.affine import Index
from fuser_dist.schedulers.nest.domain import Use
from fuser_dist.schedulers.nest.indexer import Vectors
from fuser_dist.schedulers.nest.space import Space

WORDS = 4


def shared_draws(space: Space, vectors: Vectors) -> dict[Use, Access]:
    """The draws whose positions count up along each vector from a multiple of four. The access's
    offsets are those positions."""
    domain, found = space.domain, {}
    if vectors.width % WORDS or space.skew:
        return {}
    for use in domain.uses:
        maker = domain.graph.producers.get(use.value)
        if not maker or maker.op != Elementwise("uniform"):
            continue
        if (position := _as_index(space, domain.operands(use)[-1])) is None:
            continue
        others = [stride for axis, stride in position.terms if axis != vectors.axis]
        is_aligned = not any(step % WORDS for step in (*others, position.offset))
        if is_aligned and (vectors.axis, 1) in position.terms:
            found[use] = Access(None, dict(position.terms), start=position.offset)
    return found


def _as_index(space: Space, use: Use) -> Index | None:
    """An integer as a linear function of the axes, if it is one."""
    maker, access = space.domain.graph.producers.get(use.value), space.reads.get(use)
    operands = [_as_index(space, each) for each in space.domain.operands(use)]
    match maker and maker.op, operands:
        case Full(int(value)), _:
            return Index(offset=value)
        case Iota(start), _ if access and not access.groups:
            return Index(tuple(sorted(access.strides.items())), access.start + start)
        case Rearrange() | Reshape(), [same]:
            return same
        case Elementwise("add"), [Index() as a, Index() as b]:
            return Index.sum([a, b], [1, 1])
        case Elementwise("mul"), [Index() as a, Index((), factor)] if factor > 0:
            return Index.sum([a], [factor])
    return None
