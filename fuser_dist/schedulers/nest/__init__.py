"""The schedulers of loop nests. All write the same nest, each with its own way to tile it.

ops       what a nest can compute
domain    the axes of the loops, which of them are reduced, and each value's `affine` indices
loops     finds that domain
space     with strides known: axes merged and ordered, and the one that vectors run along
tilings   threads, steps and blocks for each kind of nest
emit      the kernel, from `indexer`, `values`, `lookups`, `steady`, `bounds`, `draws`, `reducers`,
          `scans`, `combine`, `staging` and `sums`
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Sequence

from fuser_dist.ir.graph import Value
from fuser_dist.ir.ops import Put, Take
from fuser_dist.kernel.schedule import Schedule
from fuser_dist.schedulers.nest import tilings
from fuser_dist.schedulers.nest.domain import Domain
from fuser_dist.schedulers.nest.emit import emit
from fuser_dist.schedulers.nest.loops import domain_of
from fuser_dist.schedulers.nest.ops import Scatter
from fuser_dist.schedulers.nest.space import Space, space_of
from fuser_dist.schedulers.nest.tilings.resident import check_column_sums
from fuser_dist.schedulers.scheduler import Refused, Scheduler, Segment, Target


class _Nest(Scheduler):
    def check(self, segment: Segment, target: Target) -> None:
        domain = domain_of(segment.graph, target.deterministic)
        if domain.summed:
            check_column_sums(domain, target)
        self._check(domain, space_of(domain, segment) if segment.placements else None)

    def schedule(self, segment: Segment, target: Target) -> Schedule:
        space = space_of(domain_of(segment.graph, target.deterministic), segment)
        return emit(self.name, space, tilings.choose(space, target))

    def addressed(self, segment: Segment) -> Sequence[Value]:
        nodes = segment.graph.nodes
        tables = [node.operands[0] for node in nodes if isinstance(node.op, Take | Put)]
        return tables + [node.result for node in nodes if isinstance(node.op, Scatter)]

    @abstractmethod
    def _check(self, domain: Domain, space: Space | None) -> None: ...


class Pointwise(_Nest):
    """Elementwise ops, lookups and scatters."""

    name = "pointwise"

    def _check(self, domain: Domain, space: Space | None) -> None:
        if domain.reduced:
            raise Refused("it reduces")


class Transpose(Pointwise):
    """The same, through a tile of shared memory, where tensors lie in two orders."""

    name = "transpose"

    def _check(self, domain: Domain, space: Space | None) -> None:
        super()._check(domain, space)
        if space is None or space.across is None:
            raise Refused("its tensors lie in one order")


class Normalization(_Nest):
    """Reductions and scans of rows of any length, transposed or not, and what follows from them."""

    name = "normalization"

    def _check(self, domain: Domain, space: Space | None) -> None:
        if not domain.reduced:
            raise Refused("it reduces nothing")


class Columns(Normalization):
    """The same down columns: neighbours in memory go to different results."""

    name = "outer_reduction"

    def _check(self, domain: Domain, space: Space | None) -> None:
        super()._check(domain, space)
        if space is None or space.along in space.reduced:
            raise Refused("it reduces rows")
