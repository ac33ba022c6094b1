"""Loop nests in the tilings of small tensors, and in those of large ones."""

import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fuser_dist.explain.dump import kernels
from fuser_dist.ir.ops import Elementwise
from tests.ranks import ATEN, KERNELS, check, compile_for

BF16 = torch.bfloat16


def normed_columns(x, weight):
    return F.silu(F.batch_norm(x, None, None, weight, training=True))


def launchables(function, *shapes):
    given = [torch.empty(shape, dtype=BF16, device="meta") for shape in shapes]
    return [x.launchable for x in kernels(compile_for(function, given, backend=KERNELS)[0])]


@pytest.mark.parametrize("shape", [(3, 70), (33, 40), (196, 26), (784, 7), (700, 40), (2500, 24)])
def test_columns(either_tiling, shape):
    given = [torch.randn(x, requires_grad=True) for x in (shape, shape[1:])]
    check(normed_columns, given, backend=KERNELS)
    check(lambda x: x.log_softmax(0), given[:1], backend=KERNELS)


@pytest.mark.parametrize("shape", [(2, 85, 200), (2, 200, 81), (3, 20, 24)])
def test_tiles_that_do_not_divide_a_matrix(either_tiling, shape):
    x = torch.randn(shape).to(BF16).requires_grad_()
    check(lambda x: x.sigmoid().mT.contiguous(), [x], backend=KERNELS)


@pytest.mark.parametrize("start", [0, 1, 2])
@pytest.mark.parametrize("side", [2, 4])
def test_patches_of_pixels(either_tiling, side, start):
    def patches(x):
        x = (x[..., start : start + 24] * 3).unflatten(3, (-1, side)).unflatten(2, (-1, side))
        return x.permute(0, 2, 4, 1, 3, 5).flatten(3) + 1

    check(patches, [torch.randn(2, 6, 8, 28).to(BF16).requires_grad_()], backend=KERNELS)


def test_a_patchs_pair_of_pixels_is_one_load():
    def patches(x):
        return (x * 3).view(64, 16, 64, 2, 64, 2).permute(0, 2, 4, 1, 3, 5).flatten(3)

    (kernel,) = launchables(patches, (64, 16, 128, 128))
    assert "load<2>" in kernel.source


def test_the_blocks_of_a_small_batch_norm_never_meet():
    (kernel,) = launchables(normed_columns, (784, 256), (256,))
    assert not kernel.cooperative and kernel.grid[0] >= 64


def test_a_value_is_stored_before_it_is_widened():
    def resampled(x):
        return F.interpolate(x, scale_factor=4.0, mode="bilinear").log_softmax(1)

    x = torch.randn(2, 19, 8, 16).to(BF16)
    segments = check(resampled, [x], backend=ATEN).explanation.compilation.forward.segments
    last = segments.nodes[-1].op.graph
    assert [x.dtype for x in last.inputs] == [BF16] and last.nodes[0].op == Elementwise("cast")


def joined(a, b, c):
    return torch.cat([a * c, -b, c], -1).sigmoid()


@pytest.mark.parametrize("widths", [(16, 8), (8, 12), (6, 5)])
def test_the_parts_of_a_concatenation(either_tiling, widths):
    given = [torch.randn(5, n).to(BF16).requires_grad_() for n in (*widths, widths[0])]
    check(joined, given, backend=KERNELS)


def test_the_parts_of_a_concatenation_are_one_load():
    (kernel,) = launchables(lambda *x: torch.cat(x, -1).sigmoid(), *[(4096, 512)] * 3)
    assert kernel.source.count("load<8>") == 1


def test_one_part_of_a_concatenation_is_no_index_for_another(either_tiling):
    def parts(table, indices, divisors, numbers):
        return torch.cat([table[indices], 1000 // divisors, numbers], -1) + 1

    table, indices = torch.arange(7) * 3, torch.randint(7, (5, 8))
    numbers = torch.tensor([0, 10**9, -(10**9), -1]).repeat(5, 2)
    check(parts, [table, indices, indices + 1, numbers], backend=KERNELS)


@pytest.mark.parametrize("shape", [(9000, 12), (9000, 30), (3, 40000)])
def test_a_long_variance_is_exact_far_from_zero(large_tilings, shape):
    """One of its lines is constant, and one ends in an infinity."""
    dim = shape.index(max(shape))
    x = torch.randn(shape) + 1000
    x.select(1 - dim, 0).fill_(1024)
    x.select(1 - dim, 1)[-1] = torch.inf

    def standardized(x):
        variance, mean = torch.var_mean(x, dim, keepdim=True)
        return variance, mean, (x - mean) / (variance + 1e-5).sqrt()

    variance, *_ = check(standardized, [x], tolerance=1e-4, backend=KERNELS).outputs
    assert variance.flatten()[0] == 0


@pytest.mark.parametrize("shape", [(9000, 12), (9000, 30), (3, 40000)])
def test_a_long_mean_that_starts_infinite_stays_so(large_tilings, shape):
    """Torch's own `var_mean` would give NaN for it, and its `mean` does not."""
    dim = shape.index(max(shape))
    x = torch.randn(shape) + 1000
    x.select(1 - dim, 0)[0] = -torch.inf
    check(lambda x: (x.var(dim), x.mean(dim)), [x], tolerance=1e-4, backend=KERNELS)


ALONG_SHORT_ROWS = {
    "outer product": lambda x, row: (x[..., :1] * row).tanh(),
    "scale and bias": lambda x, row: x * x[..., :1].detach() + row,
    "repeats": lambda x, row: x[..., 0].repeat_interleave(len(row), -1),
    "mask": lambda x, row: x * (torch.arange(len(row), device=x.device) - 2 < x[..., :1]),
    "concatenation": lambda x, row: torch.cat([x[..., :1], x[..., :1] * row[1:]], -1).sin(),
    "planes": lambda x, row: (x.mT.contiguous().cumsum(-1).mT * row).contiguous(),
}


@pytest.mark.parametrize("name", ALONG_SHORT_ROWS)
@pytest.mark.parametrize(("length", "dtype"), [(3, BF16), (7, torch.float32), (33, BF16)], ids=str)
def test_vectors_run_across_the_ends_of_odd_rows(either_tiling, name, length, dtype):
    given = [torch.randn(x).to(dtype).requires_grad_() for x in ((3, 37, length), (length,))]
    check(ALONG_SHORT_ROWS[name], given, backend=KERNELS)


def test_points_are_stored_in_vectors():
    (kernel,) = launchables(lambda x, scale: x * scale, (1 << 20, 3), (1 << 20, 1))
    assert "store<1>" not in kernel.source and "store<" in kernel.source


@pytest.mark.parametrize("length", [16, 50, 136, 1100])
def test_an_outer_product_leaves_few_threads_idle(length):
    rows = 1 << 18
    (kernel,) = launchables(torch.mul, (rows, 1), (length,))
    steps, width = map(int, re.search(r"(\d+) steps of (\d+)", kernel.source).groups())
    assert kernel.grid[0] * kernel.threads * steps * width <= 1.15 * rows * length


@pytest.mark.parametrize("length", [2, 3, 4, 16])
@pytest.mark.parametrize("rows", [5, 1500])
def test_a_thread_takes_several_short_rows(large_tilings, rows, length):
    given = [torch.randn(x).to(BF16).requires_grad_() for x in ((rows, length), (length,))]
    check(lambda x, w: F.normalize(x, dim=-1) * w, given, backend=KERNELS)
    check(lambda x: (x.softmax(-1), x.cumsum(-1), x.amax(-1)), given[:1], backend=KERNELS)


@pytest.mark.parametrize("function", [partial(torch.sum, dim=1), partial(torch.softmax, dim=1)])
def test_long_rows_are_dealt_evenly(large_tilings, function):
    (kernel,) = launchables(function, (150, 1 << 18))
    assert kernel.threads == 256 and kernel.grid[0] > 3 * 132
    x = torch.randn(5, 140_000, requires_grad=True)
    few_multiprocessors = replace(KERNELS, target=replace(KERNELS.target, multiprocessors=4))
    check(function, [x], backend=few_multiprocessors)


def test_a_tiny_sum_of_products_is_no_matrix_product():
    def mixed(x, weights):
        return (weights[:, :, None] * x[:, None]).sum(2)

    given = [torch.randn(x, requires_grad=True) for x in ((9, 4, 40), (4, 4))]
    result = check(mixed, given, backend=KERNELS)
    assert not any("contract" in op for kernel in result.kernels for op in kernel.ops)
