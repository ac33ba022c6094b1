"""Values at the edges of their types: infinities, overflow and rounding, against eager's."""

import math

import pytest
import torch
import torch.nn.functional as F

import fuser_dist
from fuser_dist import DataType, FusionDefinition, ParallelType
from tests.ranks import ATEN, DEVICE, KERNELS, S, assert_near, check, run

INF = math.inf
BACKENDS = pytest.mark.parametrize("backend", [ATEN, KERNELS], ids=["aten", "kernels"])


def trained(values):
    return torch.tensor(values, requires_grad=True)


@pytest.mark.parametrize("streamed", [(0, 0), (0, 1), (1, 0), (1, 1), (2, 0), (2, 1)], ids=str)
def test_two_products_with_a_streamed_operand(streamed):
    wholes = [torch.randn(4, 4, device=DEVICE) for _ in range(3)]
    with FusionDefinition() as fd:
        x, a, b = given = [fd.define_tensor([4, 4]) for _ in wholes]
        fd.add_output(fd.ops.matmul(fd.ops.matmul(x, a), b))
        operand, dim = streamed
        given[operand].outer_split(dim, 2).axis(dim).parallelize(ParallelType.stream)
    assert_near(fd.execute(wholes)[0], torch.linalg.multi_dot(wholes))


def test_a_streamed_value_beside_its_own_sum():
    whole = torch.rand(8, device=DEVICE)
    with FusionDefinition() as fd:
        x = fd.define_tensor([8])
        y = fd.ops.mul(x, 2.0)
        fd.add_output(fd.ops.div(y, fd.ops.sum(y, [0])))
        x.outer_split(0, 4).axis(0).parallelize(ParallelType.stream)
    assert_near(fd.execute([whole])[0], whole / whole.sum())


@pytest.mark.parametrize("length", [9, 20_000])
@pytest.mark.parametrize(
    "function", [torch.logsumexp, torch.softmax, torch.log_softmax], ids=lambda f: f.__name__
)
def test_rows_with_infinities(function, length):
    x = torch.randn(5, length)
    x[0, 3], x[1], x[2, :-1], x[3, 2:4] = INF, -INF, -INF, INF
    check(lambda x: function(x, -1), [x], backend=KERNELS, tolerance=1e-4)


HALF_SUMS = {
    "product": lambda a, b: a.T @ b,
    "sum": lambda a, b: (a * b).sum(0),
    "linear": lambda a, b: F.linear(a.T, b.T, b[0] * 0),
}


@pytest.mark.parametrize("strategy", ["auto", "gather", "ring"])
@pytest.mark.parametrize("name", HALF_SUMS)
def test_shares_of_a_half_sum_do_not_overflow(name, strategy):
    a = torch.tensor([200, 200, -200, -200]).half()[:, None].repeat(1, 3)
    b = torch.full((4, 3), 200).half()
    (output,) = run(HALF_SUMS[name], [a, b], [[S(0)], [S(0)]], (2,), strategy=strategy).outputs
    assert output.dtype == torch.float16
    assert not output.any()


@BACKENDS
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_is_added_before_the_product_is_rounded(dtype, backend):
    x, weight = torch.rand(40, 24).to(dtype), torch.rand(16, 24).to(dtype)
    arguments = [x, weight, -(x.float() @ weight.float().T).mean(0).to(dtype)]
    exact = F.linear(*(each.double() for each in arguments))
    (output,) = run(F.linear, arguments, backend=backend).outputs
    eager = F.linear(*(each.to(DEVICE) for each in arguments)).cpu()
    assert (output - exact).norm() <= 1.05 * (eager - exact).norm()


EDGES = {
    "smooth_l1": (
        lambda x: F.smooth_l1_loss(x, x.new_zeros(3), reduction="none"),
        [INF, -INF, 0.5],
    ),
    "huber": (lambda x: F.huber_loss(x, x.new_zeros(3), reduction="none"), [INF, -INF, 0.5]),
    "max": (lambda x: x.max(1).values, [[-INF, -INF], [INF, INF], [1.0, 1.0]]),
    "min": (lambda x: x.min(1).values, [[-INF, -INF], [INF, INF], [1.0, 1.0]]),
    "clamp": (lambda x: x.clamp(0, 1), [math.nan, 0.0, 1.0, INF]),
    **{
        function.__name__: (function, [-800.0, -30.0, -3.5, -2.5, 0.0, 2.5, 3.5, 30.0, 800.0])
        for function in (F.hardswish, F.hardsigmoid, F.mish, F.logsigmoid)
    },
    "logits": (
        lambda x: F.binary_cross_entropy_with_logits(x, (x < 1).to(x.dtype), reduction="none"),
        [-800.0, 0.0, 0.5, 800.0],
    ),
    "logaddexp": (lambda x: torch.logaddexp(x, x.detach().flip(0)), [-INF, 1.0, 2.0, 1.0, 800.0]),
}


@BACKENDS
@pytest.mark.parametrize("name", EDGES)
def test_gradients_at_the_edges(name, backend):
    function, values = EDGES[name]
    check(function, [trained(values)], backend=backend)


@BACKENDS
@pytest.mark.parametrize("weight", [1.0, 0.0, torch.tensor(1.0)], ids=repr)
def test_both_ends_of_an_interpolation_are_exact(weight, backend):
    start, end = torch.tensor([1e8, 1.0]), torch.tensor([1.0, 1e8])
    (output,) = run(torch.lerp, [start, end, weight], backend=backend).outputs
    assert torch.equal(output, torch.lerp(start, end, weight))


def test_an_assertion_runs_though_nothing_reads_it():
    @fuser_dist.compile
    def root(x):
        torch._assert_async((x >= 0).all(), "a negative number")
        return x.sqrt()

    assert root(torch.tensor([4.0])).item() == 2
    with pytest.raises(RuntimeError, match="a negative number"):
        root(torch.tensor([-4.0]))


def test_a_choice_between_two_doubles():
    condition = torch.tensor([True, False], device=DEVICE)
    with FusionDefinition() as fd:
        mask = fd.define_tensor([2], dtype=DataType.Bool)
        chosen, otherwise = (fd.define_scalar(dtype=DataType.Double) for _ in range(2))
        fd.add_output(fd.ops.where(mask, chosen, otherwise))
    (output,) = fd.execute([condition, 0.1, 0.2])
    assert (output.dtype, output.tolist()) == (torch.float64, [0.1, 0.2])


def test_wide_heads_with_a_bias_are_generated():
    heads = [torch.randn(1, 2, 9, 192).bfloat16().requires_grad_() for _ in range(3)]
    bias = torch.randn(1, 2, 9, 9).bfloat16()
    result = check(F.scaled_dot_product_attention, [*heads, bias], backend=KERNELS)
    assert "attention" in result.runs_as() and "ExprEval" not in result.runs_as()
