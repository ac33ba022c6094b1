"""What the ranks learn of their GPUs and links, and what the cost model makes of it."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from fuser_dist.problem import cluster, mesh_of
from fuser_dist.runtime.launch import nvlink, seats
from fuser_dist.runtime.launch.seats import Seat
from fuser_dist.runtime.launch.team import symmetric_refusal
from fuser_dist.schedulers.scheduler import Target
from fuser_dist.sharding.cost import Topology
from host_ir import Network

H100, A100, B200 = Target(), Target((8, 0), 108, 163 << 10), Target((10, 0), 148)
GB = 10**9

# The GPUs GPU-0 to GPU-3, with a bridge between 0 and 1 and another between 2 and 3.
NVML = """
#include <cstring>
extern "C" {
int nvmlInit_v2() { return 0; }
int nvmlShutdown() { return 0; }
int nvmlDeviceGetHandleByUUID(const char* uuid, const char** device) {
  static const char* gpus[] = {"GPU-0", "GPU-1", "GPU-2", "GPU-3"};
  for (const char* gpu : gpus)
    if (!strcmp(gpu, uuid)) return *device = gpu, 0;
  return 6;
}
int nvmlDeviceGetP2PStatus(const char* a, const char* b, int capability, int* status) {
  *status = capability == 2 && a[4] / 2 != b[4] / 2 ? 5 : 0;
  return 0;
}
}
"""


@pytest.fixture
def bridged(tmp_path, monkeypatch):
    library = str(tmp_path / "nvml.so")
    build = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", library]
    subprocess.run(build, input=NVML, text=True, check=True)
    monkeypatch.setattr(nvlink, "LIBRARY", library)


def test_nvml_names_the_peers(bridged, monkeypatch):
    assert nvlink.peers("2", ["0", "1", "3", "unknown"]) == ["3"]
    monkeypatch.setattr(nvlink, "LIBRARY", "libabsent.so")
    assert nvlink.peers("2", ["3"]) == []


def test_all_ranks_come_to_one_machine(bridged, monkeypatch):
    """Each rank is a thread, and the last has an older and smaller GPU."""
    monkeypatch.setattr(seats, "name_of", lambda device: str(device.index))
    monkeypatch.setattr(seats, "memory_of", lambda device: (80 - device.index // 3 * 40) * GB)
    monkeypatch.setattr(seats, "current_target", lambda device: [H100, A100][device.index // 3])
    store = dist.HashStore()

    def seen_by(rank):
        return seats.seats_of(Network(store, rank, 60), range(4), torch.device("cuda", rank))

    with ThreadPoolExecutor(4) as pool:
        (found,) = set(pool.map(seen_by, range(4)))
    assert seats.islands(found) == (0, 0, 2, 2)
    assert seats.common_target(found) == A100
    assert seats.least_memory(found) == 40 * GB


def seat(device, host=0, index=0, target=H100, peers=""):
    return Seat(host, device, index, 80 * GB, target, tuple(peers))


def test_an_island_holds_all_that_a_path_of_links_reaches():
    chain = [seat("a", peers="b"), seat("d"), seat("b", peers="ac"), seat("c", peers="b")]
    assert seats.islands(chain) == (0, 1, 0, 0)
    assert seats.islands([seat("cpu"), seat("cpu"), seat("cpu", host=2)]) == (0, 0, 2)


def test_hoppers_own_kernels_need_hopper_on_every_rank():
    assert seats.common_target([seat("a"), seat("b")]) == H100
    assert seats.common_target([seat("a"), seat("b", target=B200)]) == Target((8, 0))


def test_what_the_symmetric_transport_needs():
    assert symmetric_refusal([seat("a"), seat("b", index=1)]) is None
    assert symmetric_refusal([seat("a"), seat("a")]) is None
    assert "one host" in symmetric_refusal([seat("a"), seat("b", host=1)])
    assert "--gpus-per-node" in symmetric_refusal([seat("a"), seat("b")])


BRIDGES = Topology(mesh_of((2, 2)), (0,) * 4, (0, 0, 2, 2))


@pytest.mark.parametrize(
    ("topology", "group", "direct", "on_rings"),
    [
        (cluster((2, 4)), [0, 1], 370, 370),
        (BRIDGES, [1], 370, 370),
        (BRIDGES, [0], 12, 12),
        (BRIDGES, [0, 1], 18, 12),
        (cluster((2, 8)), [0], 45, 45),
        (cluster((2, 8)), [0, 1], 84, 200),
        (cluster((4, 4)), [0], 67, 90),
        # The first row lies within a host, and the second does not.
        (cluster((2, 6)), [1], 56, 90),
    ],
)
def test_bandwidths(topology, group, direct, on_rings):
    assert [topology.bandwidth(group, each) // GB for each in (False, True)] == [direct, on_rings]
