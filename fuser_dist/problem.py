"""What a front end asks of the compiler, and the machine that it is for."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

from fuser_dist.errors import Unsupported
from fuser_dist.ir.graph import Graph
from fuser_dist.ir.ops.formats import order_by
from fuser_dist.lower.kernels import Backend
from fuser_dist.sharding.cost import Topology, elements
from fuser_dist.sharding.placements import from_placements, to_placements
from fuser_dist.sharding.sharding import Sharding, mesh_axes
from fuser_dist.transforms.tiling import Tiling
from host_ir import Mesh, Transport

AXIS_NAMES = {1: ("ranks",), 2: ("rows", "columns"), 3: ("data", "rows", "columns")}
MOST_RANKS = 4096
MOST_ELEMENTS = 1 << 48
RANKS_PER_HOST = 8
H100_MEMORY = 80 * 10**9
MEMORY_PERCENT = 90
"""Of a rank's memory, what a call and NCCL may fill by default."""


@dataclass(frozen=True)
class Problem:
    """The graph returns its results, and then the new contents of the inputs that are `mutated`."""

    graph: Graph
    shardings: tuple[Sharding, ...]
    strides: tuple[tuple[int, ...] | None, ...]
    """Of each input's tile; None if it is contiguous."""
    trained: tuple[int, ...] = ()
    """The inputs whose gradients are wanted."""
    mutated: tuple[int, ...] = ()
    strategy: str = "auto"
    memory_limit: int | None = None
    second_operand_wins: bool = False
    """Whether a contraction settles a tie between its operands' shardings as nvFuser does."""
    returns_dtensors: bool = True
    """Whether the outputs need shardings that a DTensor can have."""
    state: tuple[int, ...] = ()
    """The inputs, such as buffers, that may be updated in place between forward and backward."""
    tiling: Tiling | None = None
    long_dims: tuple[tuple[int, ...], ...] = ()
    """Of each input, for the `tiling`."""
    held: int = 0
    """The bytes that a rank holds beside the arguments, which the default limit leaves out."""
    idle: int = 0
    """More such bytes, which can move to the host if no plan fits beside them."""
    has_local_shards: bool = False
    """Whether a plain tensor is its rank's own: see `sharding.local_shards`."""
    may_overwrite: bool = True
    """Whether a mutated input's new contents may be stored in it, as no other shares its memory."""
    is_plain: bool = False
    """Whether no argument or result is a DTensor, so that one's gradient can be another's."""
    orders: tuple[tuple[int, ...], ...] = ()
    """Of the first outputs' dimensions in memory, outermost first. Any others are contiguous."""

    def __post_init__(self) -> None:
        for value in self.graph.values:
            if value.type.nbytes > MOST_ELEMENTS * value.dtype.itemsize:
                raise Unsupported(f"{value} is {value.type}, past the limit of 2^48 elements")

    @property
    def returned(self) -> int:
        return len(self.graph.outputs) - len(self.mutated)

    def input_order(self, index: int) -> tuple[int, ...]:
        strides = self.strides[index]
        return order_by(strides) if strides else tuple(range(self.graph.inputs[index].ndim))

    def output_order(self, index: int) -> tuple[int, ...]:
        is_given = index < len(self.orders)
        return self.orders[index] if is_given else tuple(range(self.graph.outputs[index].ndim))

    @property
    def argument_bytes(self) -> int:
        inputs = zip(self.graph.inputs, self.shardings, strict=True)
        return sum(elements(sharding) * value.dtype.itemsize for value, sharding in inputs)

    def moved(self, old: Mesh, new: Mesh) -> Problem:
        """This problem with the same placements on a mesh of other extents."""
        axes = mesh_axes(new)
        shardings = tuple(
            from_placements(each.shape, to_placements(each, old), new).with_partial(
                (axes[axis.number or 0] for axis in each.partial), each.operator
            )
            for each in self.shardings
        )
        return replace(self, shardings=shardings, strides=(None,) * len(shardings))


@dataclass(frozen=True)
class Machine:
    topology: Topology
    backend: Backend = field(default_factory=Backend)
    transport: Transport = "nccl"
    memory: int = H100_MEMORY
    """Of each rank."""
    shares_gpus: bool = False
    """Whether some ranks are on one GPU. NCCL joins those by sockets, with no memory of its own."""

    @property
    def room(self) -> int:
        """What a rank may fill by default."""
        uses_nccl = self.transport != "gloo" and not self.shares_gpus
        return self.memory * MEMORY_PERCENT // 100 - uses_nccl * self.topology.communicator_bytes

    @property
    def mesh(self) -> Mesh:
        return self.topology.mesh


def mesh_of(shape: tuple[int, ...]) -> Mesh:
    if len(shape) not in AXIS_NAMES or min(shape) < 1:
        raise ValueError(f"a mesh has one to three positive extents, not {shape}")
    mesh = Mesh(AXIS_NAMES[len(shape)], shape)
    if mesh.size > MOST_RANKS:
        raise Unsupported(f"a mesh of {mesh.size:,} ranks is past the limit of {MOST_RANKS:,}")
    return mesh


def squarest(ranks: int) -> tuple[int, int, int]:
    """Data, rows and columns."""
    rows = max(rows for rows in range(1, math.isqrt(ranks) + 1) if ranks % rows == 0)
    return 1, rows, ranks // rows


def cluster(shape: tuple[int, ...], ranks_per_host: int = RANKS_PER_HOST) -> Topology:
    """A mesh that is not at hand, filled host by host."""
    mesh = mesh_of(shape)
    return Topology(mesh, tuple(rank // ranks_per_host for rank in range(mesh.size)))
