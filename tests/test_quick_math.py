"""The quick functions: where they are taken, and that a half type cannot tell."""

import math

import pytest
import torch

from fuser_dist.ir.ops import Elementwise
from fuser_dist.ir.ops.elementwise import TABLE
from tests.ranks import KERNELS, run

UNARY = [name for name, row in TABLE.items() if row.quick and row.arity == 1]
HALVES = [torch.bfloat16, torch.float16]


def every_number(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def quick_ops(result):
    ops = (node.op for node in result.explanation.compilation.sharded.layout.shardings.graph.nodes)
    return {op.name for op in ops if isinstance(op, Elementwise) and op.is_quick}


def assert_rounds_alike(actual, exact):
    """Within half a step of the type, and the 2^-16 by which a tie may fall either way. Results
    below float32's normal numbers may be flushed."""
    limits, nearest = torch.finfo(actual.dtype), exact.to(actual.dtype).double()
    is_finite = nearest.isfinite()
    torch.testing.assert_close(actual.double()[~is_finite], nearest[~is_finite], equal_nan=True)
    error, best = ((x - exact).abs()[is_finite] for x in (actual.double(), nearest))
    slack = 2**-15 * exact.abs()[is_finite].clamp(min=limits.tiny) + 2**-126
    assert (error <= best + slack).all()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", UNARY)
def test_every_number_of_a_half_type(name, dtype):
    x, function = every_number(dtype), getattr(torch, name)
    result = run(function, [x], backend=KERNELS)
    assert quick_ops(result) == {name}
    assert_rounds_alike(result.outputs[0], function(x.double()))


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_quotients(dtype):
    x = every_number(dtype)
    y = x[torch.randperm(len(x))]
    result = run(torch.div, [x, y], backend=KERNELS)
    assert quick_ops(result) == {"div"}
    assert_rounds_alike(result.outputs[0], x.double() / y.double())


STEPS = {
    "floor": lambda x, y: (x / y).floor(),
    "to an integer": lambda x, y: (x.float() / y).long(),
    "a comparison": lambda x, y: (x.float() / y >= 3).to(x.dtype),
    "later": lambda x, y: (x.float() / y * 2 + 1).trunc().to(x.dtype),
    "a remainder": lambda x, y: x / y % 1,
}


@pytest.mark.parametrize("name", STEPS)
def test_a_whole_quotient_stays_whole_before_a_step(name):
    y = torch.arange(1, 64).bfloat16()
    result = run(STEPS[name], [3 * y, y], backend=KERNELS)
    assert not quick_ops(result)
    assert torch.equal(result.outputs[0], STEPS[name](3 * y, y))


EDGES = {
    "a sign": lambda x: (x / x.abs() - 1).sign(),
    "a comparison near zero": lambda x: x / x.abs() - 1 >= 0,
    "the edge of a domain": lambda x: (x / x.abs()).acosh(),
    "a whole power": lambda x: (x * 0 - 2) ** (2 * x / x.abs()),
    "a root": lambda x: (x.square().sqrt() - x).sign() * (x < 16),
    "the sign of zero": lambda x: (-0.0 * x / x).reciprocal(),
    "functions at zero": lambda x: torch.stack(
        [(x * 0).sigmoid() - 0.5, (x * 0).exp() - 1, (x * 0 + 1).log(), (x * 0).erf()]
    ).sign(),
    "waves at zero": lambda x: torch.stack([1 / (-0.0 * x).sin(), ((x * 0).cos() - 1).sign()]),
    "waves at their crests": lambda x: (
        (x.float() / 1e5 + math.pi / 2).sin().acos().mul(0).to(x.dtype)
    ),
}


@pytest.mark.parametrize("name", EDGES)
def test_what_is_exact_in_eager_is_exact(name):
    x = torch.arange(1, 128).bfloat16()
    torch.testing.assert_close(run(EDGES[name], [x], backend=KERNELS).outputs[0], EDGES[name](x))


def test_a_large_angle_keeps_its_digits():
    def cosines(x):
        return (x.float().exp() * 1000).cos().bfloat16()

    assert quick_ops(run(cosines, [torch.rand(9).bfloat16()], backend=KERNELS)) == {"cos"}


def test_a_float32_result_keeps_its_digits():
    def function(x):
        shared = x.float().exp()
        return shared.sum(), shared.bfloat16(), x.tanh()

    x = torch.randn(100).bfloat16()
    result = run(function, [x], backend=KERNELS)
    assert quick_ops(result) == {"tanh"}
    torch.testing.assert_close(result.outputs, list(function(x)))
