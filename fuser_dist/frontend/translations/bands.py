"""A band of a large mask that is made from nothing, without the mask.

Local attention often fills a mask of all atoms by all atoms, and takes its windows by `unfold`.
Each element of a window can be worked out from its position instead.
"""

from __future__ import annotations

from collections.abc import Sequence

from fuser_dist.frontend.call import Call
from fuser_dist.frontend.translations.table import translates
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import TensorType, Value
from fuser_dist.ir.ops import Concat, Detach, Elementwise, Full, Iota, Rearrange, Reshape, Slice
from fuser_dist.ir.term import Term

_KNOWN = Concat | Detach | Elementwise | Full | Iota | Rearrange | Reshape | Slice
_MOST_VISITS = 256
"""Of nodes, each of which is visited once for every path that leads to it."""


@translates("unfold", computes=False)
def unfold(call: Call, x: Term, dim: int, size: int, step: int) -> Value | None:
    build, shape = call.build, call.shape
    if step <= size or not x.ndim or 0 in shape or not _is_generated(build, x.value):
        return None
    *position, within = (call.term(build.iota(shape, each)) for each in range(len(shape)))
    position[dim] = position[dim] * step + within
    return _Elements(build, position[0] * 0).of(x.value, position).value


def _is_generated(build: Builder, x: Value) -> bool:
    pending = [x]
    for _ in range(_MOST_VISITS):
        if not pending:
            return True
        node = build.producers.get(pending.pop())
        if node is None or not isinstance(node.op, _KNOWN) or 0 in node.result.shape:
            return False
        pending += node.operands
    return False


class _Elements:
    def __init__(self, build: Builder, zeros: Term) -> None:
        self._build, self._zeros = build, zeros

    def of(self, x: Value, position: Sequence[Term]) -> Term:
        """The elements of `x` at a position that has an index for each of its dimensions."""
        build, node, moved = self._build, self._build.producers[x], list(position)
        match node.op:
            case Full(number):
                return Term(build, build.full(number, x.dtype, self._zeros.shape))
            case Iota():
                return position[0] + node.op.start
            case Elementwise():
                operands = [self.of(y, position).value for y in node.operands]
                return Term(build, build.emit(node.op, operands, self._type_like(x)))
            case Concat(dim):
                found = None
                for y, (start, _) in zip(node.operands, node.op.spans(node), strict=True):
                    moved[dim] = position[dim] - start
                    part = self.of(y, moved)
                    found = part if found is None else (position[dim] >= start).where(part, found)
                assert found is not None
                return found
            case Rearrange(dims):
                kept = dict(zip(dims, position, strict=True))
                moved = [kept.get(dim, self._zeros) for dim in range(node.operands[0].ndim)]
            case Slice(dim, start, _, step):
                moved[dim] = position[dim] * step + start
            case Reshape():
                moved = self._reshaped(position, x.shape, node.operands[0].shape)
        return self.of(node.operands[0], moved)

    def _type_like(self, x: Value) -> TensorType:
        return TensorType(self._zeros.shape, x.dtype)

    def _reshaped(
        self, position: Sequence[Term], shape: Sequence[int], other: Sequence[int]
    ) -> list[Term]:
        offset = self._zeros
        for index, extent in zip(position, shape, strict=True):
            offset = offset * extent + index
        return offset.digits(other)
