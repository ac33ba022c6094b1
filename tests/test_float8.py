"""Floats of eight bits, which kernels convert and move."""

import math

import pytest
import torch

from fuser_dist.explain.dump import kernels
from fuser_dist.ir.dtypes import QUARTERS
from tests.ranks import DEVICE, KERNELS, run

pytestmark = pytest.mark.parametrize("dtype", QUARTERS, ids=str)


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def generated(function, *arguments):
    result = run(function, arguments, backend=KERNELS)
    assert len(result.kernels) == len([*kernels(result.explanation.compilation)]) == 1
    return result.outputs


def assert_same(ours, eagers):
    assert ours.dtype == eagers.dtype
    ours, eagers = ours.double(), eagers.cpu().double()
    torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True)
    assert torch.equal(ours.nan_to_num(1).signbit(), eagers.nan_to_num(1).signbit())


@pytest.mark.parametrize("wide", [torch.float32, torch.bfloat16, torch.float64])
def test_every_value_is_widened(dtype, wide):
    x = every_value(dtype)
    assert_same(*generated(lambda x: x.to(wide), x), x.to(wide))


def test_ties_their_neighbours_and_overflows_round_as_in_eager(dtype):
    ties = torch.arange(2**15, dtype=torch.int32).bitwise_left_shift(17)
    x = torch.cat([ties - 1, ties, ties + 1]).view(torch.float32)
    assert x.isnan().any() and math.inf in x and -math.inf in x
    assert_same(*generated(lambda x: x.to(dtype), x), x.to(DEVICE).to(dtype))


@pytest.mark.parametrize("width", [256, 77])
def test_rows_are_scaled_and_narrowed_by_one_kernel(dtype, width):
    def quantize(x):
        scale = x.abs().amax(-1, keepdim=True).float().log2().ceil().exp2() / 256
        return (x.float() / scale).to(dtype), scale

    x = torch.randn(9, width).bfloat16()
    for pair in zip(generated(quantize, x), quantize(x), strict=True):
        assert_same(*pair)


MOVES = {
    "blocks with scales": lambda x, s: x.float().view(4, 16, 2, 32) * s[:4, None, :2, None],
    "a transpose": lambda x, s: (x.float() * s).to(x.dtype).T.contiguous(),
    "a lookup": lambda x, s: x[s[0].long()].float() * s,
    "a concatenation": lambda x, s: torch.cat([x[:, 5:], x[:, :5]], 1).float() * s,
    "there and back": lambda x, s: (s * 1.3).to(x.dtype).float() + x.float(),
}


@pytest.mark.parametrize("name", MOVES)
def test_moves_fuse_with_casts(dtype, name):
    given = torch.randn(64, 64).to(dtype), torch.randint(1, 9, (64, 64)).float()
    assert_same(*generated(MOVES[name], *given), MOVES[name](*given))


def test_a_layer_with_narrow_weights(dtype):
    def layer(x, weight):
        return (x @ weight.to(x.dtype)).relu().to(dtype)

    given = torch.randint(-1, 2, (200, 64)).bfloat16(), torch.randint(-2, 3, (64, 64)).to(dtype)
    assert_same(*run(layer, given, backend=KERNELS).outputs, layer(*given))
