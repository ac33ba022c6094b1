"""Each sample against PyTorch: alone, sharded, and in generated kernels."""

import random

import pytest
import torch

from tests.ranks import KERNELS, R, S, check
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
