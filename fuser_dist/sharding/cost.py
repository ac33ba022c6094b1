"""The cost model: H100s, with NVLink within a host and 400 Gb/s a GPU between hosts.

Times are whole picoseconds, so that every rank compares the same numbers.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from fuser_dist.sharding.reshard import Kind, Reshard
from fuser_dist.sharding.sharding import Sharding, size_of
from host_ir.program import Mesh

PICOSECONDS = 10**12
MEMORY_BYTES_PER_SECOND = 3 * 10**12
HOST_LINK_BYTES_PER_SECOND = 370 * 10**9
NETWORK_BYTES_PER_SECOND = 45 * 10**9
HALF_OPERATIONS_PER_SECOND = 600 * 10**12
WIDE_OPERATIONS_PER_SECOND = 50 * 10**12
LATENCY = 20 * 10**6
"""Of one collective."""


def memory_time(nbytes: int) -> int:
    return nbytes * PICOSECONDS // MEMORY_BYTES_PER_SECOND


def product_time(extents: Sequence[int], dtype: torch.dtype) -> int:
    """Of a multiply and an add for each point of a box."""
    rate = HALF_OPERATIONS_PER_SECOND if dtype.itemsize <= 2 else WIDE_OPERATIONS_PER_SECOND
    return 2 * math.prod(extents) * PICOSECONDS // rate


def issue_time(step: Reshard) -> int:
    """The host's, to start a collective and the copy beside it. An AllToAll is posted by peer."""
    peers = size_of(step.group) - 1 if step.kind is Kind.ALL_TO_ALL else 1
    return (100 + 30 * peers) * 10**6


@dataclass(frozen=True)
class Topology:
    mesh: Mesh
    hosts: tuple[int, ...]
    """Each rank's host."""

    def traffic_time(self, nbytes: int, group: Sequence[int]) -> int:
        """Of sending `nbytes` in equal parts to the others along the mesh axes `group`."""
        shape = self.mesh.shape
        steps = [[i * math.prod(shape[axis + 1 :]) for i in range(shape[axis])] for axis in group]
        hosts = [self.hosts[sum(offsets)] for offsets in itertools.product(*steps)]
        far = nbytes * (len(hosts) - hosts.count(hosts[0])) // max(len(hosts) - 1, 1)
        return max(
            far * PICOSECONDS // NETWORK_BYTES_PER_SECOND,
            (nbytes - far) * PICOSECONDS // HOST_LINK_BYTES_PER_SECOND,
        )


def elements(sharding: Sharding) -> int:
    return math.prod(sharding.largest_tile)


def elements_sent(step: Reshard) -> int:
    """By the busiest rank, in a step outside any loop; exact where the split is even."""
    source, target, members = elements(step.source), elements(step.target), size_of(step.group)
    match step.kind:
        case Kind.ALL_GATHER:
            return min(source, target) * (members - 1)
        case Kind.REDUCE_SCATTER:
            return max(source * (members - 1) // members, target * (members - 1))
        case Kind.ALL_REDUCE:
            return 2 * source * (members - 1) // members
        case Kind.ALL_TO_ALL:
            # Where a side is cut both ways, some rank keeps nothing of what it has.
            keeps = not any(side.cuts_source and side.cuts_target for side in step.sides)
            most = max(source, target)
            return most - most // members if keeps else most
    return 0
