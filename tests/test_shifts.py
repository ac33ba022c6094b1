"""Slices, pads, concatenations and diagonals of sharded dimensions."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ranks import ATEN, KERNELS, R, S, check


def written_diagonal(x):
    x = x.clone()
    x.diagonal(1).mul_(3)
    return x


SHIFTS = {
    "slice": lambda x: x[3:],
    "difference": lambda x: x[:, 1:] - x[:, :-1],
    "pad": lambda x: F.pad(x, (0, 0, 1, 2, 2, 0), value=1.5),
    "cat": lambda x: torch.cat([x[:2].sin(), x]),
    "roll": lambda x: x.roll(1, 0),
    "diagonal": lambda x: x.diagonal(),
    "written diagonal": written_diagonal,
}


@pytest.mark.parametrize("name", SHIFTS)
def test_nothing_is_gathered(name):
    x = torch.randn(48, 47, 2, dtype=torch.float64, requires_grad=True)
    result = check(SHIFTS[name], [x], [[S(0), S(1)]], (2, 3))
    assert max(result.bytes_sent) < 1.5 * x.nbytes / 6
    if name != "roll":
        assert max(result.bytes_sent) < 0.5 * x.nbytes / 6


def test_a_rank_with_nothing_to_exchange_holds_nobody_up():
    """NCCL matches empty messages too, so a rank must post none to one that makes no call."""
    check(SHIFTS["roll"], [torch.randn(3, 5)], [[S(0)]], (3,))


def test_in_generated_kernels():
    x = torch.randn(9, 7, 8, requires_grad=True)
    check(SHIFTS["pad"], [x], [[S(0), S(0)]], (2, 2), backend=KERNELS)


@settings(max_examples=40)
@given(st.data())
def test_any_range_in_any_sharding(data):
    shape = data.draw(st.lists(st.integers(1, 3), min_size=1, max_size=2).map(tuple))
    x, y = (torch.randn(data.draw(st.integers(1, 9)), 3, dtype=torch.float64) for _ in range(2))
    start, stop = sorted(data.draw(st.integers(0, len(x) + len(y))) for _ in range(2))
    placements = [[data.draw(st.sampled_from([S(0), S(1), R])) for _ in shape] for _ in range(2)]

    def function(x, y):
        return torch.cat([x.sin(), y])[start:stop] * 2

    check(function, [x.requires_grad_(), y], placements, shape, backend=ATEN)
