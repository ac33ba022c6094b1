"""The cost model: H100s, with NVLink or PCIe within a host and 400 Gb/s a GPU between hosts.

Times are whole picoseconds, so that every rank compares the same numbers.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy
import torch

from fuser_dist.ir.op import Work
from fuser_dist.sharding.assignment import Assignment
from fuser_dist.sharding.reshard import Kind, Reshard, route
from fuser_dist.sharding.sharding import Sharding, size_of
from host_ir.program import Mesh

PICOSECONDS = 10**12
MEMORY_BYTES_PER_SECOND = 3 * 10**12
NVLINK_BYTES_PER_SECOND = 370 * 10**9
PCIE_BYTES_PER_SECOND = 12 * 10**9
"""While all the GPUs of a host send at once."""
NETWORK_BYTES_PER_SECOND = 45 * 10**9
"""Of one GPU's NIC."""
RINGS_BYTES_PER_SECOND = 200 * 10**9
"""The most that a gather gets of all the NICs of a host."""
HALF_OPERATIONS_PER_SECOND = 600 * 10**12
WIDE_OPERATIONS_PER_SECOND = 50 * 10**12
LOGITS_PER_SECOND = 3300 * 10**9
"""What is left of attention's measured time after its products."""
LATENCY = 20 * 10**6
"""Of one collective."""
COMMUNICATOR_BYTES = 500 * 10**6
COLLECTIVE_BYTES_PER_PEER = 160 * 10**6
MESSAGE_BYTES_PER_PEER = 240 * 10**6
"""NCCL allocates these outside torch's allocator, the last two for each peer on NVLink. Users
report 0.5 to 1.6 GB for a communicator, and 3.3 GB with an all-to-all on 8 H100s."""

Members = Sequence[tuple[int, int]]
"""The host and the island of each rank of a group."""


def memory_time(nbytes: int) -> int:
    return nbytes * PICOSECONDS // MEMORY_BYTES_PER_SECOND


def work_time(work: Work, dtype: torch.dtype) -> int:
    rate = HALF_OPERATIONS_PER_SECOND if dtype.itemsize <= 2 else WIDE_OPERATIONS_PER_SECOND
    products = 2 * work.multiplications * PICOSECONDS // rate
    return products + work.logits * PICOSECONDS // LOGITS_PER_SECOND


def compute_time(assignment: Assignment) -> int:
    """Of a node alone, on the largest tiles."""
    node, layouts = assignment.site.node, assignment.layouts
    moved = memory_time(sum(elements(sharding) * x.dtype.itemsize for x, sharding in layouts))
    if not node.op.expensive or not node.operands:
        return moved
    work = node.op.work([sharding.largest_tile for _, sharding in layouts[: len(node.operands)]])
    return max(moved, work_time(work, node.operands[0].dtype))


def packing_time(step: Reshard, itemsize: int) -> int:
    """Of the copy that packs or unpacks a step's messages."""
    larger = max(elements(step.source), elements(step.target))
    return 0 if step.kind is Kind.ALL_REDUCE else memory_time(2 * larger * itemsize)


def reshard_time(source: Sharding, target: Sharding, itemsize: int, topology: Topology) -> int:
    """With nothing beside it."""
    time = 0
    for step in route(source, target):
        if group := [axis.number for axis in step.group if axis.number is not None]:
            sent = elements_sent(step) * itemsize
            traffic = topology.traffic_time(sent, group, runs_on_rings(step))
            time += LATENCY + traffic + packing_time(step, itemsize)
    return time


def issue_time(step: Reshard) -> int:
    """The host's, to start a collective and the copy beside it. An AllToAll is posted by peer."""
    peers = size_of(step.group) - 1 if step.kind is Kind.ALL_TO_ALL else 1
    return (100 + 30 * peers) * 10**6


@dataclass(frozen=True)
class Topology:
    mesh: Mesh
    hosts: tuple[int, ...]
    """Each rank's host."""
    islands: tuple[int, ...] = ()
    """A number that ranks share if NVLink joins them. Without it each host is one island."""

    def traffic_time(self, nbytes: int, group: Sequence[int], on_rings: bool = False) -> int:
        """Of sending `nbytes` to the others along the mesh axes `group`."""
        return nbytes * PICOSECONDS // self.bandwidth(group, on_rings)

    def bandwidth(self, group: Sequence[int], on_rings: bool) -> int:
        """The bytes a second that a rank sends, in the slowest of the groups along these axes.

        It sends them round NCCL's rings, or else in equal parts straight to each of the others.
        """
        key = tuple(group), on_rings
        if key not in self._bandwidths:
            rate = _ring_bandwidth if on_rings else _direct_bandwidth
            self._bandwidths[key] = min(map(rate, self._groups(group)))
        return self._bandwidths[key]

    @cached_property
    def communicator_bytes(self) -> int:
        """Of one for each set of the mesh's axes. That of them all carries every message too."""
        axes = [axis for axis, extent in enumerate(self.mesh.shape) if extent > 1]
        total = 0
        for count in range(1, len(axes) + 1):
            per_peer = COLLECTIVE_BYTES_PER_PEER + (count == len(axes)) * MESSAGE_BYTES_PER_PEER
            for group in itertools.combinations(axes, count):
                island = max(max(Counter(members).values()) for members in self._groups(group))
                total += COMMUNICATOR_BYTES + (island - 1) * per_peer
        return total

    @cached_property
    def _bandwidths(self) -> dict[tuple[tuple[int, ...], bool], int]:
        return {}

    def _groups(self, axes: Sequence[int]) -> list[Members]:
        ranks = numpy.arange(self.mesh.size).reshape(self.mesh.shape)
        size = math.prod(self.mesh.shape[axis] for axis in axes)
        rows = numpy.moveaxis(ranks, axes, range(-len(axes), 0)).reshape(-1, size)
        islands = self.islands or self.hosts
        return [[(self.hosts[rank], islands[rank]) for rank in row] for row in rows.tolist()]


def _ring_bandwidth(members: Members) -> int:
    """A ring passes through every member, and enters and leaves each host once. NCCL runs one
    through each member's NIC, so 8 ranks on each of two hosts gather at 200 GB/s and not at 45."""
    on_host = Counter(host for host, _ in members)
    has_pcie = len(set(members)) > len(on_host)
    within = PCIE_BYTES_PER_SECOND if has_pcie else NVLINK_BYTES_PER_SECOND
    if len(on_host) == 1:
        return within
    return min(within, min(on_host.values()) * NETWORK_BYTES_PER_SECOND, RINGS_BYTES_PER_SECOND)


def _direct_bandwidth(members: Members) -> int:
    """Each kind of link carries the parts for the ranks behind it. The last to finish counts."""
    on_host, others = Counter(host for host, _ in members), len(members) - 1
    rates = [
        rate * others // peers
        for (host, _), on_island in Counter(members).items()
        for rate, peers in (
            (NVLINK_BYTES_PER_SECOND, on_island - 1),
            (PCIE_BYTES_PER_SECOND, on_host[host] - on_island),
            (NETWORK_BYTES_PER_SECOND, len(members) - on_host[host]),
        )
        if peers
    ]
    return min(rates, default=NVLINK_BYTES_PER_SECOND)


def runs_on_rings(step: Reshard) -> bool:
    """Whether it is one of NCCL's own collectives, which take only parts of equal size."""
    if step.kind not in (Kind.ALL_GATHER, Kind.REDUCE_SCATTER):
        return step.kind in (Kind.ALL_REDUCE, Kind.BROADCAST, Kind.REDUCE)
    parts = step.source if step.kind is Kind.ALL_GATHER else step.target
    pieces = (piece for tiling in parts.dimensions for piece in tiling)
    cut = (piece for piece in pieces if set(piece.axes) & set(step.group))
    return all(piece.is_even for piece in cut)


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
