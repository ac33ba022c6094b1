"""Running sums, in generated kernels."""

import math

import pytest
import torch
import torch.nn.functional as F

from tests.ranks import KERNELS, S, check, run

SHAPES = {
    "short rows": ((37, 6), 1),
    "rows of a warp": ((5, 200), 1),
    "rows of several warps": ((3, 1032), 1),
    "rows of many spans": ((2, 26000), 1),
    "odd rows": ((3, 777), 1),
    "columns": ((70, 24), 0),
    "few odd columns": ((1100, 3), 0),
    "long columns": ((900, 40), 0),
    "a middle dimension": ((3, 19, 300), 1),
}


@pytest.mark.parametrize("name", SHAPES)
def test_one_kernel_each_way(either_tiling, name):
    shape, dim = SHAPES[name]
    x = torch.randn(shape, requires_grad=True)
    result = check(lambda x: x.sin().cumsum(dim) * 2, [x], backend=KERNELS, tolerance=1e-4)
    for each in result.explanation.passes:
        assert [kernel.name.startswith("aten") for kernel in each.kernels] == [False]


def nucleus(x):
    powers = x.softmax(-1)
    return powers * (powers.cumsum(-1) - powers).sin()


PROGRAMS = {
    "after a softmax": nucleus,
    "before a sum": lambda x: x.cumsum(1).square().sum(1),
    "twice": lambda x: x.cumsum(1).cumsum(1),
    "along both": lambda x: x.cumsum(0).cumsum(1),
    "beside a sum of columns": lambda x: x.cumsum(1) + x.sum(0),
    "of a transpose": lambda x: x.T.cumsum(1) + 1,
    "plus its transpose": lambda x: (y := x[:, :12].cumsum(1)) + y.T,
    "shifted": lambda x: F.pad(x.cumsum(1)[:, :-1], (1, 0)) * x,
    "of a concatenation": lambda x: torch.cat([x, x.sin()], 1).cumsum(1),
    "of split rows": lambda x: x.view(12, 4, 10).cos().view(12, 40).cumsum(1).view(12, 4, 10) * 2,
    "of a constant": lambda x: torch.ones_like(x).cumsum(1) * x.softmax(1),
    "of a broadcast": lambda x: x[:, :1].expand(12, 40).cumsum(0) * x,
    "as positions": lambda x: x[0][(x > 0).cumsum(1) % 40] * x,
    "as rows of a table": lambda x: x[(x[:, 0] > 0).cumsum(0) % 12],
    "from the end": lambda x: x.flip(1).cumsum(1).flip(1),
    "of one element": lambda x: x[:, :1].cumsum(1) + x[0, 0].cumsum(0),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_among_other_ops(name):
    check(PROGRAMS[name], [torch.randn(12, 40, requires_grad=True)], backend=KERNELS)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, torch.float64, torch.int64, torch.uint8], ids=str
)
def test_types(dtype):
    x = (torch.rand(4, 600) * 9).to(dtype)
    check(lambda x: x.cumsum(1, dtype=x.dtype), [x], backend=KERNELS)


def test_an_infinity_reaches_only_what_follows_it():
    x = torch.ones(2, 1000)
    x[0, 500], x[0, 900], x[1, 7] = math.inf, -math.inf, math.nan
    (output,) = run(lambda x: x.cumsum(1), [x], backend=KERNELS).outputs
    torch.testing.assert_close(output.cpu(), x.cumsum(1), equal_nan=True)


def test_one_long_row_is_left_to_aten():
    result = check(lambda x: x.cumsum(0), [torch.randint(9, (40000,))], backend=KERNELS)
    assert "one long scan" in str(result.explanation)


@pytest.mark.parametrize("dim", [0, 1])
def test_only_a_scan_along_a_tiled_dimension_sends_anything(dim):
    x = torch.randn(7, 9, dtype=torch.float64, requires_grad=True)
    result = check(lambda x: x.cumsum(dim), [x], [[S(0)]], (3,))
    assert bool(result.explanation.forward.collectives) == (dim == 0)
