"""Small inputs for kinds of fault that other systems have shipped."""

import pytest
import torch
import torch.nn.functional as F

import fuser_dist
from tests.ranks import ATEN, DEVICE, KERNELS, S, assert_near, check, pairs, run
from tests.test_triangle import update


def only(function, arguments, placements=None, shape=(1,), **options):
    (output,) = run(function, arguments, placements, shape, **options).outputs
    return output


@pytest.mark.parametrize("offset", [0, 1])
def test_a_misaligned_permuted_input(offset):
    x, y = (
        torch.randn(2049).as_strided((1, 64, 32), (2048, 1, 64), offset),
        torch.randn(1, 4, 64, 32),
    )
    assert torch.equal(only(torch.mul, [x, y], backend=KERNELS), x * y)


def test_a_strided_input_to_a_collective():
    x = torch.arange(24).view(4, 6)
    assert torch.equal(only(lambda x: x.T.flip(0).flip(0), [x], [[S(0)]], (2,)), x.T)


def test_a_sharded_dimension_of_size_one():
    given = [torch.tensor([1, 2, 3, 4]), torch.tensor([10])]
    assert only(torch.add, given, [None, [S(0)]], (4,)).tolist() == [11, 12, 13, 14]


def test_a_gather_with_a_smaller_index_is_generated():
    given = [torch.arange(24).view(2, 3, 4), torch.tensor([2, 0]).view(2, 1, 1)]
    result = run(lambda x, i: x.gather(1, i), given, backend=KERNELS)
    assert result.outputs[0].tolist() == [[[8]], [[12]]]
    assert result.runs_as() == {"pointwise"}


@pytest.mark.parametrize(("rows", "mean"), [(3, 5.5), (1, 1.5)])
def test_the_mean_of_uneven_or_empty_shards(rows, mean):
    assert only(torch.mean, [torch.arange(4.0 * rows).view(rows, 4)], [[S(0)]], (2,)) == mean


def test_a_flatten_with_an_empty_shard():
    x = torch.arange(1536).view(6, 256)
    assert torch.equal(only(lambda x: x.view(-1), [x], [[S(0)]], (4,)), x.view(-1))


def test_a_scalar_is_added_once():
    assert only(lambda x: x.sum() + 10, [torch.arange(10)], [[S(0)]], (2,)) == 55


@pytest.mark.parametrize("shape", [(1,), (2,)], ids=str)
@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (2**60 + 1, torch.int64),
        (2**60 + 1, torch.uint64),
        (1 + 2j, torch.complex64),
        (0.1, torch.float64),
    ],
)
def test_an_assignment_scatter_is_exact(value, dtype, shape):
    given = [
        torch.zeros(4, dtype=dtype),
        torch.tensor([2, 2]),
        torch.tensor([value] * 2, dtype=dtype),
    ]
    result = run(lambda x, i, y: x.scatter(0, i, y), given, [[S(0)], None, None], shape, KERNELS)
    assert result.outputs[0].tolist() == [0, 0, value, 0]
    assert result.runs_as() == {"pointwise"}


def test_items_of_the_wrong_shape_are_eagers_error():
    put = fuser_dist.compile(lambda x, rows, items: x.index_put((rows,), items, accumulate=True))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        put(torch.ones(3, 4), torch.zeros(5, 1, dtype=torch.long), torch.ones(5, 4))


@pytest.mark.parametrize("index", [5, -6])
def test_an_index_out_of_range_is_an_error(index):
    given = [torch.randn(5, 3), torch.tensor([0, index])]
    with pytest.raises(IndexError, match="out of range"):
        run(lambda x, i: x[i], given, [[S(0)], None], (2,), ATEN)
    if DEVICE.type == "cpu":  # On a GPU it ends the process, as torch's own does.
        with pytest.raises(AssertionError, match="index out of range"):
            run(lambda x, i: x[i], given, backend=KERNELS)


def test_deterministic_algorithms_rule_out_atomics():
    x, index = torch.randn(50, 4, device=DEVICE), torch.randint(0, 5, (50,), device=DEVICE)
    compiled = fuser_dist.compile(lambda x, i: x.new_zeros(5, 4).index_add(0, i, x))
    assert "ExprEval" not in str(compiled.explain(x, index))
    torch.use_deterministic_algorithms(True)
    try:
        assert "use_deterministic_algorithms" in str(compiled.explain(x, index))
        assert_near(compiled(x, index), x.new_zeros(5, 4).index_add(0, index, x))
    finally:
        torch.use_deterministic_algorithms(False)


def test_one_key_gives_one_dropout_mask_in_kernels_and_on_any_mesh():
    x = [torch.ones(9, 40)]
    alone = only(F.dropout, x, backend=ATEN)
    assert torch.equal(only(F.dropout, x, [[S(0), S(1)]], (2, 3), backend=KERNELS), alone)


LONG = {
    "variance": lambda x: (x + 1e3).var(),
    "softmax": lambda x: x.softmax(-1),
    "norm": lambda x: F.layer_norm(x, x.shape[-1:]),
    "columns": lambda x: (x.view(-1, 8).sum(0), x.view(-1, 8).square().mean(0)),
    "argmax": lambda x: (x.argmax(-1), x.argmin()),
}


@pytest.mark.parametrize("name", LONG)
def test_long_rows_in_generated_kernels(name):
    result = check(LONG[name], [torch.randn(2, 40_000)], backend=KERNELS, tolerance=1e-4)
    assert "ExprEval" not in result.runs_as()
    assert name == "argmax" or len(result.kernels) == 1


@pytest.mark.parametrize("name", LONG)
def test_long_rows_across_ranks(name):
    x = torch.randn(2, 80_000, dtype=torch.float64, requires_grad=True)
    forward = check(LONG[name], [x], [[S(1)]], (3,), tolerance=1e-8).explanation.forward
    assert sum(op in ("welford", "softmax") for each in forward.kernels for op in each.ops) <= 1


@pytest.mark.gpu
def test_the_index_width_follows_the_largest_tensor():
    add = fuser_dist.compile(torch.add)
    for rows in (4, 65536):
        ones = [
            torch.ones(shape, dtype=torch.bfloat16, device=DEVICE)
            for shape in ((rows, 1), (1, 32769))
        ]
        out = add(*ones)
        assert out[-1, -1] == 2 == out.min()


@pytest.mark.gpu
def test_an_update_of_more_than_2_to_the_31_elements():
    module, tokens = update(128, dtype=torch.bfloat16).to(DEVICE), 4104
    z = torch.randn(1, tokens, tokens, 128, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    out = fuser_dist.compile(module)(z)[:, -4:, -4:]
    out.sum().backward()
    # The last rows' products with each other need only the last rows.
    rows = z[:, -4:].detach().double().requires_grad_()
    module.double().g_out.register_forward_pre_hook(lambda _, x: x[0][:, :, -4:])
    expected = module(rows)
    expected.sum().backward()
    assert_near(out.detach(), expected.detach())
    assert_near(z.grad[:, -4:], rows.grad)


@pytest.mark.gpu
def test_a_step_in_a_cuda_graph_draws_new_dropout():
    module = update(64, dtype=torch.bfloat16).to(DEVICE)
    z, mask = (x.detach().to(DEVICE) for x in pairs(40, 64, dtype=torch.bfloat16))
    compiled = fuser_dist.compile(lambda z: F.dropout(module(z, mask), 0.5))

    def step():
        out = compiled(z)
        return out.detach(), torch.autograd.grad(out.sum(), module.p_in.weight)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out, gradient = step()
    masks = []
    for _ in range(2):
        graph.replay()
        masks.append(out != 0)
        (expected,) = torch.autograd.grad(
            (2 * module(z, mask) * masks[-1]).sum(), module.p_in.weight
        )
        assert_near(gradient, expected, 5e-2)
    assert not torch.equal(*masks)


@pytest.mark.gpu
def test_a_thousand_steps_give_the_same_bits():
    module = update(128, dtype=torch.bfloat16).to(DEVICE)
    z, mask = (x.detach().to(DEVICE) for x in pairs(251, 128, dtype=torch.bfloat16))
    compiled, leaves = fuser_dist.compile(module), [z.requires_grad_(), *module.parameters()]

    def step():
        out = compiled(z, mask)
        return out, *torch.autograd.grad(out, leaves, z)

    first = step()
    assert all(all(map(torch.equal, step(), first)) for _ in range(1000))
