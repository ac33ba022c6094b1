import math

import pytest
import torch

from fuser_dist.cli.benchmarks.sources import Random, grid, normal
from fuser_dist.cli.benchmarks.tiles import tile_region

CPU = torch.device("cpu")


@pytest.mark.parametrize("mesh", [(2, 2, 2), (1, 4, 3), (3, 1, 8)])
def test_random_tiles_make_up_the_same_tensor_on_any_mesh(mesh):
    source = Random((2, 5, 5, 3), torch.float32, 7, 0, normal)
    pieces = torch.full(source.shape, math.nan)
    for rank in range(math.prod(mesh)):
        region = tile_region(source.shape, mesh, rank)
        pieces[grid(region)] = source.read(region, CPU)
    assert torch.equal(pieces, source.read((), CPU))


def test_random_values_are_normal_and_independent():
    keys = [(0, 0), (0, 1), (1, 0)]
    draws = torch.stack([Random((10**5,), torch.float64, *k, normal).read((), CPU) for k in keys])
    shifted = torch.cat([draws, draws.roll(1, 1)])
    assert draws.mean(1).abs().max() < 0.02
    assert (shifted.cov() - torch.eye(6)).abs().max() < 0.02


def test_a_corner_of_a_huge_tensor_is_read_alone():
    source = Random((1, 10**6, 10**6, 128), torch.bfloat16, 0, 0, normal)
    ends = torch.tensor([0, 10**6 - 1])
    corners = source.read((torch.arange(1), ends, ends), CPU).flatten(0, 2)
    assert len(corners.unique(dim=0)) == 4
