"""The programs that the command runs: plain PyTorch, which the compiler has never heard of."""

from fuser_dist.cli.benchmarks.workloads.general import CrossEntropy, EdgeUpdate, Variance
from fuser_dist.cli.benchmarks.workloads.pairs import Attention, GatedTriangle, SwiGLU, Triangle
from fuser_dist.cli.benchmarks.workloads.stacks import Boltz, Pairformer
from fuser_dist.cli.benchmarks.workloads.workload import Workload

PAIR_WORKLOADS: dict[str, type[Workload]] = {
    workload.name: workload for workload in (Triangle, GatedTriangle, SwiGLU, Pairformer)
}
WORKLOADS = PAIR_WORKLOADS | {
    workload.name: workload for workload in (Attention, Boltz, CrossEntropy, EdgeUpdate, Variance)
}
