"""Each sample against PyTorch: alone, sharded, and in generated kernels."""

import random

import pytest
import torch
from torch.utils import _pytree as pytree

import fuser_dist
from tests.memory import garbage_of
from tests.ranks import DEVICE, KERNELS, R, S, check
from tests.samples import SAMPLES, arguments_for


@pytest.mark.parametrize("name", SAMPLES)
def test_on_one_rank(name):
    function, kinds = SAMPLES[name]
    check(function, arguments_for(kinds))


@pytest.mark.parametrize("shape", [(4,), (2, 3)], ids=str)
@pytest.mark.parametrize("name", SAMPLES)
def test_sharded(name, shape):
    function, kinds = SAMPLES[name]
    arguments, chance = arguments_for(kinds), random.Random(f"{name}{shape}")
    placements = [
        [chance.choice([R, *map(S, range(x.ndim)), *map(S, range(x.ndim))]) for _ in shape]
        for x in arguments
    ]
    check(function, arguments, placements, shape)


@pytest.mark.parametrize("name", SAMPLES)
def test_in_generated_kernels(name):
    function, kinds = SAMPLES[name]
    check(function, arguments_for(kinds, torch.float32), backend=KERNELS)


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("name", SAMPLES)
def test_a_warm_call_leaves_no_tensor_to_the_collector(name):
    """It would hold memory that the plan has freed, and move the addresses that a graph needs."""
    function, kinds = SAMPLES[name]
    given = [x.to(DEVICE) for x in arguments_for(kinds, torch.float32)]
    compiled = fuser_dist.compile(function)

    def step():
        results = pytree.tree_leaves(compiled(*given))
        if trained := [x for x in results if x.requires_grad and x.is_floating_point()]:
            torch.autograd.backward(trained, list(map(torch.ones_like, trained)), retain_graph=True)

    step()
    assert not [x for x in garbage_of(step) if isinstance(x, torch.Tensor)]
