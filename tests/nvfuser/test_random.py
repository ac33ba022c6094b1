"""`uniform` and `normal`, with and without a seed."""

import pytest
import torch
from fuser_dist.multidevice import DeviceMesh

from fuser_dist import DataType, FusionDefinition
from tests.nvfuser.definitions import define, execute, on_ranks, results_of, shard, tensors_for
from tests.ranks import KERNELS

SEEDS = [{}, {"rng_seed": 2**62 + 5, "rng_offset": 3}]


@pytest.mark.parametrize("seed", SEEDS, ids=["drawn", "seeded"])
@pytest.mark.parametrize("dtype", [DataType.BFloat16, DataType.Double])
def test_the_distributions(dtype, seed):
    flat, bell = results_of(
        lambda o: [
            o.uniform(2.0, 4.0, [100, 100], dtype, **seed),
            o.normal(1.0, 3.0, [100, 100], dtype=dtype, **seed),
        ]
    )
    assert 2 <= flat.min() < flat.max() < 4
    moments = [torch.std_mean(x.double()) for x in (flat, bell)]
    assert [x.item() for pair in moments for x in pair] == [
        pytest.approx(3**-0.5, abs=0.02),
        pytest.approx(3, abs=0.03),
        pytest.approx(3, abs=0.1),
        pytest.approx(1, abs=0.1),
    ]


def test_a_seed_and_an_offset_decide_the_numbers_and_are_not_compiled_for(compilations):
    with FusionDefinition() as fd:
        seed, offset = fd.define_vector(2)
        fd.add_output(fd.ops.normal(0.0, 1.0, [5, 9], rng_seed=seed, rng_offset=offset))
    first, again, *others = (fd.execute(state)[0] for state in ([1, 0], [1, 0], [1, 1], [2, 0]))
    assert torch.equal(first, again)
    assert not any((first == other).any() for other in others)
    assert len(compilations) == 1
    assert torch.equal(execute(fd, [1, 0])[0], first)
    fd.validate([1, 0])


def test_without_a_seed_each_call_draws_anew():
    tensors = tensors_for("f9")
    fd = define(lambda o, x: [o.rand_like(x), o.rand_like(x)], tensors)
    assert len(torch.cat(fd.execute(tensors) + fd.execute(tensors)).unique()) == 36


def test_seeded_numbers_are_the_same_on_any_mesh_and_in_a_kernel():
    def noisy(o, x, seed, offset):
        return o.add(x, o.uniform(0.0, 1.0, x.shape(), rng_seed=seed, rng_offset=offset))

    tensors = tensors_for("f5x6", "n", "i")
    (alone,), fd = results_of(noisy, *tensors), define(noisy, tensors)
    shard(fd.fusion.inputs()[0], DeviceMesh(range(3)), mesh_x=1)
    run = on_ranks(fd, tensors, (3,), KERNELS)
    torch.testing.assert_close(run.outputs, [alone])
    assert (run.tiles, run.collectives) == ([[5, 2]], [])
