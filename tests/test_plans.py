"""Traffic and memory of the plans, and the resharding beneath them."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fuser_dist
from fuser_dist.alphafold import Transition, TriangleMultiplication
from fuser_dist.explain import Explanation
from fuser_dist.ir.builder import Builder
from fuser_dist.ir.graph import TensorType
from fuser_dist.problem import Machine, Problem, cluster
from fuser_dist.runtime import fitting
from fuser_dist.runtime.projection import project
from fuser_dist.runtime.tracing import Options
from fuser_dist.sharding.constrain import Constrain
from fuser_dist.sharding.placements import from_placements
from host_ir import simulate
from tests.memory import measured_peak
from tests.ranks import (
    ATEN,
    DEVICE,
    TILES,
    R,
    S,
    assert_near,
    check,
    join,
    pairs,
    randomized,
    split,
)
from tests.test_triangle import update


def planned(shape, tokens, channels=128, step=False, ranks_per_host=1024, **options):
    """The explanation of an update too large to run here, and the bytes of its tile."""
    machine = Machine(cluster(shape, ranks_per_host))
    z = torch.empty(
        1, tokens, tokens, channels, dtype=torch.bfloat16, device="meta", requires_grad=step
    )
    module = TriangleMultiplication(channels).bfloat16().requires_grad_(step)
    traced, _ = project(
        module, [z, z.detach()[..., 0]], [TILES] * 2, machine.mesh, Options(**options)
    )
    return Explanation(fitting.fit(traced.problem, machine)), z.nbytes / machine.mesh.size


def reshard(x, source, target, shape):
    machine, build = Machine(cluster(shape), ATEN, "gloo"), Builder()
    before, after = (
        from_placements(tuple(x.shape), each, machine.mesh) for each in (source, target)
    )
    value = build.input("x", TensorType(tuple(x.shape), x.dtype))
    graph = build.finish([build.emit(Constrain(after), [value], value.type)])
    compilation = fitting.fit(Problem(graph, (before,), (None,)), machine)
    tiles = [[tile] for tile in split(x, before, machine.mesh)]
    results = simulate(compilation.forward.program, tiles).results
    assert torch.equal(join([tile for (tile,) in results], after, machine.mesh), x)
    return Explanation(compilation).forward.collectives


@settings(max_examples=150)
@given(st.data())
def test_any_sharding_becomes_any_other(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=3).map(tuple))
    extents = data.draw(st.lists(st.integers(0, 9), min_size=1, max_size=3))
    choices = st.sampled_from([R, *map(S, range(len(extents)))])
    source, target = ([data.draw(choices) for _ in shape] for _ in range(2))
    reshard(torch.randn(extents), source, target, shape)


def test_named_collectives_where_one_fits():
    assert reshard(torch.arange(24).view(4, 6), [S(0), S(1)], [S(0), R], (2, 3)) == ["AllGather"]
    assert reshard(torch.randn(5, 7), [S(0), S(1)], [S(1), S(0)], (2, 3)) == ["AllToAll"]


@pytest.mark.parametrize("shape", [(1, 2, 2), (1, 2, 4), (1, 4, 4), (1, 8, 8)], ids=str)
def test_the_default_sends_under_three_tiles_and_a_step_under_six(shape):
    explanation, tile = planned(shape, 4096, step=True)
    assert explanation.forward.bytes_sent < 3 * tile
    assert explanation.bytes_sent < 6 * tile
    assert planned(shape, 4096)[0].bytes_sent <= 3 * tile * (1 - 1 / (shape[1] * shape[2]))


@pytest.mark.parametrize("tokens", [1000, 12_000, 16_384])
def test_saving_memory_that_is_not_short_costs_no_traffic(tokens):
    explanation, tile = planned((1, 2, 4), tokens, step=tokens < 16_000)
    assert explanation.forward.bytes_sent < 3 * tile
    assert explanation.bytes_sent < 6 * tile


def test_memory_falls_with_the_number_of_ranks():
    few, many = (planned((1, side, side), 256, 32)[0].peak_memory for side in (2, 4))
    assert 3 < few / many < 5


def test_slow_links_between_hosts_change_the_plan():
    """Between two hosts each row of the mesh keeps its rows of the result."""
    near, far = (planned((1, 2, 8), 8192, 16, ranks_per_host=n)[0].plans[0][1] for n in (16, 8))
    assert str(near.choice.assignment.result()) == "[1, 8192, 8192, 16/rows/columns]"
    assert str(far.choice.assignment.result()) == "[1, 8192/rows, 8192, 16/columns]"


def test_a_step_keeps_three_pair_tensors():
    explanation, size = planned((1, 1, 1), 1024, step=True)
    assert explanation.forward.first.memory[-1] - size <= 3.1 * size
    assert explanation.peak_memory <= 9 * size


def test_when_nothing_fits_the_error_names_a_mesh_that_does():
    with pytest.raises(fuser_dist.DoesNotFit, match=r"needs .* GB") as caught:
        planned((1, 1, 2), 4096, memory_limit=3 * 10**9)
    advised = tuple(map(int, str(caught.value).split()[-1].rstrip(".").split("x")))
    assert planned(advised, 4096, memory_limit=3 * 10**9)[0].peak_memory <= 3 * 10**9


def test_a_limit_makes_a_leaner_plan_with_the_same_values():
    call = update(8), pairs(24, 8), [TILES] * 2, (1, 2, 2)
    limit = int(0.8 * check(*call).explanation.peak_memory)
    assert check(*call, memory_limit=limit).explanation.peak_memory <= limit


@torch.no_grad()
def test_rows_stream_in_chunks_to_keep_a_limit():
    module = randomized(Transition(32), torch.float32).to(DEVICE)
    z = torch.randn(1, 128, 128, 32, device=DEVICE)
    compiled = fuser_dist.compile(module, memory_limit=3 * z.nbytes)
    assert_near(compiled(z), module(z))
    assert measured_peak(lambda: compiled(z)) <= 3 * z.nbytes < measured_peak(lambda: module(z))


def test_a_lookup_in_a_sharded_table_sends_only_its_result():
    table, rows = torch.randn(10_000, 8, dtype=torch.float64), torch.randint(0, 10_000, (12,))
    result = check(F.embedding, [rows, table.requires_grad_()], [None, [S(0)]], (4,))
    assert sum(result.bytes_sent) <= 2 * result.outputs[0].nbytes
