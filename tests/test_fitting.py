"""The advice of `DoesNotFit`: true, and found with few plans."""

import math
import re

import pytest
import torch

from fuser_dist import DoesNotFit
from fuser_dist.pipeline import Compilation
from fuser_dist.runtime import fitting
from tests.llama import LlamaLayer
from tests.ranks import ATEN, S, compile_for

ROWS = torch.exp, [torch.ones(4096, 8)], [(S(0),)]


@pytest.fixture
def planned(monkeypatch):
    """The mesh of each plan that is made."""
    meshes = []

    def counted(sharded, scratch):
        meshes.append(sharded.machine.mesh.shape)
        return Compilation(sharded, scratch)

    monkeypatch.setattr(fitting, "Compilation", counted)
    return meshes


def refusal(*call, **options):
    with pytest.raises(DoesNotFit) as caught:
        compile_for(*call, backend=ATEN, **options)
    return str(caught.value)


def peak_of_rows(ranks):
    return compile_for(*ROWS, (ranks,), ATEN)[0].peak_memory


def advised(message):
    return tuple(map(int, message.split()[-1].rstrip(".").split("x")))


def test_a_limit_that_no_mesh_can_keep_takes_few_plans_of_small_meshes(planned):
    """The gradients of the weights alone are 4 MB on every rank."""
    arguments = [torch.randn(4, 512, 256), torch.randn(512, 32), torch.randn(512, 32)]
    placements = [(S(0), S(1)), None, None]
    message = refusal(LlamaLayer(256), arguments, placements, (2, 2), memory_limit=1_000_000)
    assert len(planned) <= 16 and max(map(math.prod, planned)) <= 128
    assert re.search(r"tried, 2x\d+, is still [\d.]+ MB short: raise memory_limit", message)


@pytest.mark.parametrize("ranks", [3, 4, 5, 13, 32])
def test_the_smallest_mesh_is_named(ranks, planned):
    message = refusal(*ROWS, (2,), memory_limit=peak_of_rows(ranks))
    assert message.endswith(f"The smallest mesh that would do is {ranks}.")
    assert len(planned) <= 24


def test_a_long_axis_is_only_doubled(planned):
    limit = peak_of_rows(400)
    planned.clear()
    message = refusal(*ROWS, (2,), memory_limit=limit)
    assert message.endswith("256 is too small; a mesh that would do is 512.")
    assert {ranks for (ranks,) in planned} == {2**power for power in range(1, 10)}
    compile_for(*ROWS, advised(message), ATEN, memory_limit=limit)


def test_a_tiled_argument_gives_advice_beside_a_larger_replicated_one():
    call = torch.matmul, [torch.ones(64, 128), torch.ones(128, 128)], [(S(0),), None]
    message = refusal(*call, (2,), memory_limit=5000)
    compile_for(*call, advised(message), ATEN, memory_limit=5000)


def test_with_nothing_tiled_no_other_mesh_is_planned(planned):
    assert "Tile the arguments" in refusal(torch.exp, [torch.ones(64)], memory_limit=1)
    assert len(planned) == 2
