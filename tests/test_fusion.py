"""What ordinary programs fuse to: their values in generated kernels, and their counts."""

import math
import re
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from fuser_dist.cli.benchmarks.wide import PROGRAMS, counts
from fuser_dist.cli.benchmarks.wide.program import Case
from fuser_dist.codegen import nvrtc
from fuser_dist.explain.dump import kernels
from fuser_dist.ir.ops import Accumulate, Contract
from fuser_dist.transforms import skewing, sparse_sums
from fuser_dist.transforms.crowding import CROWD
from tests.ranks import ATEN, DEVICE, KERNELS, S, check, compile_for, run

pytestmark = pytest.mark.usefixtures("large_tilings")

BF16 = torch.bfloat16
COUNTS = {
    "add_layer_norm": (2, 1343),
    "rms_norm": (2, 672),
    "rotary": (4, 340),
    "feed_forward": (11, 2064),
    "gated_mlp": (11, 2104),
    "self_attention": (15, 1642),
    "next_token_loss": (7, 1049),
    "patch_embedding": (9, 1084),
    "shifted_windows": (4, 694),
    "patch_merging": (6, 966),
    "group_norm_silu": (4, 672),
    "adaptive_norm": (2, 757),
    "geglu": (10, 2760),
    "normed_rotary": (2, 338),
    "pixel_shuffle": (2, 336),
    "wide_head": (8, 2081),
    "fd_rms_norm_backward": (1, 403),
    "fd_rotary": (1, 136),
}
"""The most launches and MB of a large step, or of forward where there is no step."""


def large(name, size="large"):
    return counts.explain(Case(PROGRAMS[name], size, PROGRAMS[name].has_step, BF16))


@pytest.mark.parametrize("name", COUNTS)
def test_launches_and_bytes(name):
    found, (launches, megabytes) = counts.count(large(name)), COUNTS[name]
    assert found.launches <= launches and found.moved <= megabytes * 1e6


@pytest.mark.parametrize("name", ["rotary", "normed_rotary", "group_norm_silu", "patch_merging"])
def test_inlined_views_keep_the_widest_vectors(name):
    sources = [kernel.source for kernel in kernels(large(name).compilation)]
    assert sources and all("load<8>" in source for source in sources)


@pytest.mark.sampled(every=7)
@pytest.mark.parametrize("name", [name for name in PROGRAMS if PROGRAMS[name].has_step])
def test_each_program_in_generated_kernels(monkeypatch, name):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    module, inputs = Case(PROGRAMS[name], "tiny", True, torch.float32).build(torch.device("cpu"))
    check(module, inputs, backend=KERNELS)


def swap_pairs(x):
    even, odd = x.unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([-odd, even], -1).flatten(-2)


def rotated(x, cut):
    return torch.cat([-x[..., cut:], x[..., :cut]], -1)


def joined_norm(x, y):
    return F.group_norm(torch.cat([x, y], 1), 4).sigmoid()


def windows(x):
    return x.sin().view(2, 3, 2, 2, 8).permute(0, 1, 3, 2, 4).reshape(12, 16)


INLINED = {
    "halves": (lambda x, y: x + rotated(x, 16) * y, (3, 5, 32), (5, 32)),
    "unaligned parts": (lambda x, y: x + rotated(x.exp(), 3) * y, (3, 5, 32), (32,)),
    "pairs": (lambda x, y: x + swap_pairs(x.softmax(-1)) * y, (3, 5, 32), (5, 32)),
    "stacked": (lambda x, y: torch.stack([x, y], -1).flatten(-2).exp(), (5, 8), (5, 8)),
    "a part that is broadcast": (
        lambda x, y: torch.cat([y.expand(6, 3), x], 1).softmax(1),
        (6, 13),
        (6, 1),
    ),
    "a transposed part": (lambda x, y: torch.cat([x.T, y]).exp(), (40, 24), (16, 40)),
    "rolled": (lambda x, y: x.roll((1, 8), (0, 1)) * y, (5, 32), (32,)),
    "the same part twice": (lambda x, y: torch.cat([x, x[1:], x]) * y, (3, 16), (16,)),
    "padded": (lambda x, y: F.pad(x, (8, 8, 1, 0), value=2) * y, (4, 16), (32,)),
    "groups across parts": (joined_norm, (2, 7, 8), (2, 5, 8)),
    "a slice of what is computed": (lambda x, y: (x * y).softmax(1)[:, 2::3].sum(), (4, 9), (9,)),
    "a flip as a part": (lambda x: torch.cat([x, x.flip(-1), x.flip(0)]).exp(), (5, 16)),
    "a flip within the rows": (lambda x: torch.cat([x.flip(0), x.flip(1)], 1).exp(), (5, 11)),
    "neighbours": (lambda x: F.avg_pool2d(x * x, 3, 1, 1), (2, 5, 16)),
    "shifted both ways": (lambda x: F.pad(x, (3, -3)) * F.pad(x, (-9, 9), value=2), (5, 24)),
    "patches": (
        lambda x: x.view(4, 8, 2, 2, 16).permute(4, 0, 2, 1, 3).reshape(16, 8, 16) * 2,
        (32, 64),
    ),
    "windows": (windows, (2, 6, 16)),
    "a transpose of other rows": (lambda x: x.sin().view(2, 2, 6).permute(2, 1, 0), (6, 4)),
    "reshapes that share no loops": (lambda x, y: (x * y).view(4, 6) * y.sum(), (6, 4), (4,)),
}
APART = ("a transpose of other rows", "a slice of what is computed", "reshapes that share no loops")


@pytest.mark.parametrize("name", INLINED)
def test_views_within_a_kernel(name):
    function, *shapes = INLINED[name]
    result = check(function, [torch.randn(shape) for shape in shapes], backend=KERNELS)
    assert len(result.kernels) == 1 or name in APART
    assert "ExprEval" not in result.runs_as()


@pytest.mark.parametrize("name", INLINED)
def test_their_gradients_on_uneven_tiles(name):
    function, *shapes = INLINED[name]
    arguments = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    check(function, arguments, [[S(0)], None][: len(shapes)], (4,))


@pytest.mark.parametrize("start, stop, step", [(0, 12, 2), (1, 12, 3), (5, 10, 4), (1, 11, 5)])
def test_the_gradient_of_a_slice_with_a_step(start, stop, step):
    x = torch.randn(3, 12, dtype=torch.float64, requires_grad=True)
    check(lambda x: x[:, start:stop:step].exp(), [x])


@pytest.mark.parametrize("shape, tiled", [((6, 64), 0), ((3, 48), 1), ((3, 56), 1), ((5, 6), 0)])
def test_lanes_that_share_a_counter_draw_what_they_would_alone(shape, tiled):
    def dropped(x):
        return F.dropout(x) + F.dropout(x.T).T

    x = torch.randn(shape)
    (alone,) = run(dropped, [x], backend=ATEN).outputs
    assert torch.equal(run(dropped, [x], [[S(tiled)]], (4,), backend=KERNELS).outputs[0], alone)


def overlaps(boxes):
    sides = (boxes[:, 1] - boxes[:, 0]).abs()
    return sides[:, None] / (sides[:, None] + sides)


def with_a_band_assigned(x):
    x = x.clone()
    x[:, 2:4] = x[:, 2:4].exp()
    return x


def turned_grid(x):
    places = (torch.arange(9) / 4).sin()
    return x * places[:, None] + places


@pytest.mark.parametrize("function", [overlaps, turned_grid, with_a_band_assigned])
def test_what_is_cheap_to_repeat_takes_no_kernel_of_its_own(function):
    assert len(check(function, [torch.randn(9, 9)], backend=KERNELS).kernels) == 1


def test_strided_loads_narrow_the_vector():
    def pooled(x):
        return F.max_pool2d(x, 3, 2, 1)

    compilation, *_ = compile_for(
        pooled, [torch.empty(8, 64, 128, 128, dtype=BF16)], backend=KERNELS
    )
    (kernel,) = kernels(compilation)
    assert "store<2>" in kernel.source


@pytest.mark.parametrize("fill", [-math.inf, math.nan, 0.0])
@pytest.mark.parametrize("window", [(3, 2, 1), (5, 1, 2), ((4, 7), 3, (2, 1))], ids=str)
def test_a_max_pool_chooses_atens_pixel_among_equals(window, fill):
    x = torch.randn(2, 3, 7, 8).masked_fill(torch.rand(2, 3, 7, 8) < 0.7, fill).requires_grad_()
    result = check(lambda x: F.max_pool2d(x, *window, return_indices=True), [x], backend=KERNELS)
    assert "ExprEval" not in result.runs_as()


SLIDING = {
    "a pool": lambda x: F.max_pool2d(x, 3, 1, 1),
    "a pad": lambda x: F.pad(x, (1, 1, 1, 1), "reflect"),
    "interpolation": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
}


@pytest.mark.parametrize("name", SLIDING)
def test_a_sharded_side_of_an_image_is_sent_once(name):
    x = torch.randn(1, 2, 16, 16)
    result = check(SLIDING[name], [x], [[S(3)]], (4,))
    assert result.bytes_sent[0] <= x.nbytes and len(result.kernels) <= 4


@pytest.mark.parametrize("ranks", [1, 4])
def test_the_gradient_of_a_crowded_table_goes_through_copies_that_are_never_sent(ranks):
    table, rows = torch.randn(3, 2, requires_grad=True), torch.randint(3, (5, 3 * CROWD // 4))
    result = check(F.embedding, [rows, table], [[S(0)], None], (ranks,), backend=KERNELS)
    nodes = result.explanation.compilation.sharded.layout.shardings.graph.nodes
    (sums,) = (x.result for x in nodes if isinstance(x.op, Accumulate))
    assert sums.ndim == table.ndim + (ranks == 1) and sum(result.bytes_sent) <= 2 * table.nbytes


def test_a_causal_mask_is_one_kernel():
    def mask(x):
        places = torch.arange(9)
        return torch.where(places[:, None] >= places, x, -1e9)

    assert len(check(mask, [torch.randn(9, 9)], backend=KERNELS).kernels) == 1


@pytest.mark.parametrize("rows", [1, 7])
def test_cublas_adds_up_products_in_place(rows):
    def total(x, y, *weights):
        return x @ weights[0] + y @ weights[1] + (x @ weights[2].T)

    arguments = [torch.randn(rows, 5), torch.randn(rows, 5), *torch.randn(3, 5, 5).unbind()]
    assert [each.runs_as for each in check(total, arguments).kernels] == ["cuBLAS"] * 3


def spelled_gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3))))


@pytest.mark.parametrize(
    ("activation", "width", "is_folded"),
    [
        (partial(F.gelu, approximate="tanh"), 1024, True),
        (spelled_gelu, 1024, True),
        (lambda x: spelled_gelu(x.view(4, 100, 800)), 1024, True),
        (spelled_gelu, 1025, False),
        (F.gelu, 1024, False),
        (lambda x: spelled_gelu(x) + x, 1024, False),
        (lambda x: spelled_gelu(1.01 * x), 1024, False),
    ],
)
def test_cublas_applies_the_tanh_gelu_and_no_other(activation, width, is_folded):
    shapes = (400, width), (800, width), (800,)
    arguments = [(torch.randn(shape) / 4).to(BF16) for shape in shapes]
    result = check(lambda *linear: activation(F.linear(*linear)), arguments)
    assert ([each.runs_as for each in result.kernels] == ["cuBLAS"]) == is_folded


@pytest.mark.parametrize("columns", [1027, 1028, 1029])
def test_float32_sums_of_bfloat16_parts_at_unaligned_widths(columns):
    """Four floats fill a wide load, where the operands' rows run on to a multiple of eight."""
    arguments = [torch.randn(1030, 1024), torch.randn(1024, columns)]
    check(lambda x, w: (x @ w).relu(), arguments, tolerance=1e-5)


def test_two_gradients_share_one_copy_for_cublas():
    def mix(x, weight):
        return F.linear(x, weight).transpose(1, 2)

    arguments = [torch.randn(shape, requires_grad=True) for shape in ((3, 4, 5), (6, 5))]
    steps = [each.runs_as for each in check(mix, arguments).explanation.backward.kernels]
    assert steps[1:] == ["cuBLAS", "cuBLAS"]


def test_a_large_weight_is_multiplied_whole():
    def gated(x, weight, bias):
        hidden, gate = F.linear(x, weight, bias).chunk(2, -1)
        return hidden * gate.sigmoid()

    shapes = (6, 400), (800, 400), (800,)
    result = check(gated, [(torch.randn(x) / 20).double().requires_grad_() for x in shapes])
    assert [each.runs_as for each in result.kernels].count("cuBLAS") == 3


def test_large_products_are_repeated_only_to_keep_a_limit():
    module, inputs = Case(PROGRAMS["gated_mlp"], "large", True, BF16).build(torch.device("meta"))
    fast = compile_for(module, inputs)[0]
    lean = compile_for(module, inputs, memory_limit=int(0.8 * fast.peak_memory))[0]
    hidden = 3 * inputs[0].nbytes
    saved = [sum(x.type.nbytes == hidden for x in each.halves.saved) for each in (fast, lean)]
    assert saved == [3, 1]


ODD_ROWS = {
    "softmax": (lambda x, y: x.log_softmax(-1) * y, (5, 1023), (5, 1), BF16),
    "a scale for each row": (lambda x, y: x * y, (3, 3, 515), (3, 1), BF16),
    "several rows in a sum": (lambda x, y: x - x.amax((0, 2), True) * y, (3, 2, 517), (), BF16),
    "one long row": (lambda x, y: (x * y).var(), (70_001,), (), torch.float32),
    "a long softmax": (lambda x, y: (x * y).logsumexp(-1), (3, 30_011), (), torch.float32),
    "a shift": (lambda x, y: F.pad(x, (0, 0, 1, -1)) * y + x, (2, 4, 515), (4, 1), BF16),
    "positions": (lambda x, y: x.argmax(-1) + y, (9, 513), (), torch.float32),
}


@pytest.mark.parametrize("name", ODD_ROWS)
def test_rows_of_odd_length_move_in_vectors(name):
    function, *shapes, dtype = ODD_ROWS[name]
    arguments = [torch.randn(shape).to(dtype) for shape in shapes]
    result = check(function, arguments, backend=KERNELS)
    first = next(kernels(result.explanation.compilation))
    assert f"load<{16 // dtype.itemsize}>" in first.source


def test_a_group_of_80_kilobytes_is_read_once():
    case = Case(PROGRAMS["group_norm_silu"], "large", False, BF16)
    (kernel,) = kernels(counts.explain(case).compilation)
    assert kernel.source.count("load<8>") == 1


def twice_rotated(x, angles):
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    x = F.softmax(x * cos + rotated(x, 4) * sin, -2)
    return x * cos + rotated(x, 4) * sin


@pytest.mark.parametrize("factor", [2, 4])
@pytest.mark.parametrize("width", [8, 7])
def test_an_image_is_enlarged_in_whole_vectors(factor, width):
    x = torch.randn(2, 3, 5, width, dtype=BF16, requires_grad=True)
    result = check(partial(F.interpolate, scale_factor=factor), [x], backend=KERNELS)
    forward, *_ = kernels(result.explanation.compilation)
    assert "store<8>" in forward.source or width % 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"scale_factor": factor} for factor in (3, (5, 1), 7, 41, 1.5, 1.05, 2.04, 0.5)]
    + [{"size": size} for size in ((7, 13), (2, 3), (4, 26), (82, 94), (1, 1))],
    ids=str,
)
def test_nearest_pixels_are_atens(options, dtype):
    x = torch.randn(1, 2, 4, 14, dtype=dtype)
    (resized,) = run(partial(F.interpolate, **options), [x], backend=KERNELS).outputs
    assert torch.equal(resized, F.interpolate(x.to(DEVICE), **options).cpu())


@pytest.mark.parametrize("size", [(12, 21), (7, 13)])
def test_nearest_pixels_fuse_with_what_follows(size):
    given = [torch.randn(x, requires_grad=True) for x in ((2, 3, 4, 7), (2, 3, *size))]
    result = check(lambda x, y: F.interpolate(x, size) + y, given, backend=KERNELS)
    assert len(result.explanation.passes[0].kernels) == 1


def kernels_with(op, explanation):
    return [[x for x in each.kernels if op in x.ops] for each in explanation.passes]


def test_a_table_of_cosines_is_computed_once_for_all_its_copies(monkeypatch):
    monkeypatch.setattr("fuser_dist.segment.broadcasts._LAUNCH", 0)
    arguments = [torch.randn(3, 4, 5, 8, requires_grad=True), torch.randn(5, 8)]
    result = check(twice_rotated, arguments, backend=KERNELS)
    for (kernel,) in kernels_with("cos", result.explanation):
        assert set(kernel.ops) == {"cos", "sin"}


def test_a_small_table_is_not_worth_a_launch():
    result = check(lambda x, angles: x * angles.cos(), [torch.randn(30, 8), torch.randn(8)])
    assert len(result.kernels) == 1


def test_a_response_norms_roots_are_not_taken_for_each_pixel():
    explanation = large("response_norm")
    assert counts.count(explanation).launches == 6
    last_kernels = (each.kernels[-1] for each in explanation.passes)
    assert all({"sqrt", "div"}.isdisjoint(kernel.ops) for kernel in last_kernels)


def test_a_rotation_in_complex_numbers_is_one_pass():
    def rotate(x, turns):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * turns[:, None]).flatten(-2).type_as(x)

    arguments = [torch.randn(2, 5, 3, 8).to(BF16), torch.randn(5, 4, dtype=torch.complex64)]
    result = check(rotate, arguments, wide=False, backend=KERNELS)
    assert [x.runs_as for x in result.kernels] == ["ExprEval", "pointwise"]


def test_a_group_norm_takes_in_a_projection_that_is_added_to_every_pixel():
    def block(x, embedding, weight):
        return F.silu(F.group_norm(x + F.linear(embedding, weight)[..., None, None], 4))

    arguments = [torch.randn(x).to(BF16) for x in [(3, 64, 5, 6), (3, 32), (64, 32)]]
    result = check(block, arguments, backend=KERNELS)
    assert [x.runs_as for x in result.kernels] == ["row_tile", "normalization"]


def test_a_few_tokens_through_a_large_layer_go_to_cublas():
    arguments = [torch.randn(x).to(BF16) / 8 for x in [(2, 1024), (2048, 1024)]]
    assert check(F.linear, arguments).runs_as() == {"cuBLAS"}


@pytest.mark.parametrize("ranks", [1, 2])
def test_torchs_attention_layer_copies_no_heads(ranks):
    class Attending(torch.nn.MultiheadAttention):
        def forward(self, x):
            return super().forward(x, x, x, need_weights=False)[0]

    x = torch.randn(7, 3, 32, requires_grad=True)
    result = check(Attending(32, 4), [x], [[S(1)]], (ranks,))
    assert not any(x.ops == ("copy",) for x in result.explanation.forward.kernels)


def test_an_image_is_rolled_in_one_pass_between_products():
    def shifted(x, weight):
        return F.linear(F.linear(x, weight).view(2, 6, 7, 64).roll((-2, -3), (1, 2)), weight)

    arguments = [torch.randn(x).to(BF16) / 4 for x in [(2, 42, 64), (64, 64)]]
    result = check(shifted, arguments, backend=KERNELS)
    assert [x.runs_as for x in result.kernels] == ["row_tile", "pointwise", "row_tile"]


def rolled_rows(x, weight):
    return (F.layer_norm(x, x.shape[-1:], weight) * x[:, :, :1, :1]).roll((-2, 3), (1, 2))


def symmetric(x):
    return x + x.mT


ROLLS = {
    "of a norm's rows": (lambda x, w: F.layer_norm(x, w.shape, w).roll((-2, 3), (1, 2)), 1),
    "of rows with scales of their own": (rolled_rows, None),
    "along the norm": (lambda x, w: F.layer_norm(x, w.shape, w).roll(5, -1), None),
    "of a sum down columns": (lambda x, w: (x - x.mean(1, keepdim=True)).roll(2, 1) * w, None),
    "of what is returned too": (lambda x, w: ((y := (x * w).softmax(-1)), y.roll(1, 1)), None),
    "of attention's weights": (lambda x, w: (x @ x.mT).softmax(-1).roll(2, 2) @ x, None),
    "of two orders": (lambda x, w: symmetric(x[..., :7].sin()).softmax(1).roll(3, 2), None),
    "of an outer sum": (lambda x, w: (x[0, 0, :6, :6] + x[0, :, 0, :6].T).sum(1).roll(2, 0), None),
}


@pytest.mark.parametrize("name", ROLLS)
def test_a_roll(name):
    function, launches = ROLLS[name]
    result = check(function, [torch.randn(2, 6, 7, 24), torch.randn(24)], backend=KERNELS)
    assert launches in (None, len(result.kernels))


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("shifts", [{1: 2, 2: -1}, {2: 5}, {0: 1, 1: 7}, {1: 1, 3: 2}], ids=str)
def test_windows_are_merged_as_they_are_rolled(batch, shifts):
    def merged(windows, x):
        image = windows.permute(0, 1, 3, 2, 4, 5).reshape(x.shape)
        return x.sin() + image.roll(tuple(shifts.values()), tuple(shifts))

    shapes = (batch, 2, 3, 4, 3, 16), (batch, 8, 9, 16)
    result = check(merged, [torch.randn(x, requires_grad=True) for x in shapes], backend=KERNELS)
    assert len(result.explanation.forward.kernels) == 1 or 3 in shifts


def relative_shift(x):
    batch, heads, length, width = x.shape
    padded = F.pad(x, (1, 0)).view(batch, heads, width + 1, length)
    return padded[:, :, 1:].reshape(x.shape)[..., :length]


def skewed(x):
    """Some of the padding is kept."""
    return F.pad(x, (2, 3)).reshape(2, 4, 7, 10)[:, :, 1::2]


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
@pytest.mark.parametrize("shift", [relative_shift, skewed])
def test_a_skewed_batch_is_never_stored_padded(monkeypatch, shift, dtype):
    monkeypatch.setattr(skewing, "_FEWEST_ELEMENTS", 0)
    x = torch.randn(2, 4, 5, 9).to(dtype).requires_grad_()
    result = check(lambda x: shift(x).softmax(-1), [x], backend=KERNELS)
    values = result.explanation.compilation.planned.graph.values
    padded = (2, 4, 5, 10 if shift is relative_shift else 14)
    assert padded not in [x.shape for x in values]


def test_a_roll_of_no_windows():
    def turned(windows):
        image = windows.permute(0, 1, 3, 2, 4, 5).reshape(0, 8, 9, 4)
        return torch.cat([image[:, 2:], image[:, :2]], 1)

    check(turned, [torch.randn(0, 2, 3, 4, 3, 4)])


def test_a_slice_that_is_rolled_keeps_its_rows():
    def part(x):
        y = x.softmax(-1)
        return torch.cat([y[2:5], y[:2]])

    check(part, [torch.randn(7, 9)])


def test_backward_reads_no_argument_only_to_sum_it_again():
    x = torch.randn(3, 200, 40, requires_grad=True)
    backward = check(lambda x: x.mean(1).tanh(), [x]).explanation.compilation.halves.backward
    assert x.shape not in [value.shape for value in backward.inputs]


def modulated(x, scale, shift):
    return F.layer_norm(x, x.shape[-1:]) * scale + shift


FEW_BLOCKS = replace(KERNELS, target=replace(KERNELS.target, multiprocessors=6))
NORMS = {
    "several teams in a warp": ((700, 24), (24,), torch.float32),
    "a batch": ((3, 50, 1152), (3, 1, 1152), BF16),
    "an odd width": ((37, 131), (131,), torch.float32),
    "one vector": ((900, 8), (8,), BF16),
    "a block for a row": ((30, 4104), (4104,), BF16),
    "doubles": ((2, 41, 66), (66,), torch.float64),
}


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("name", NORMS)
def test_a_norms_backward_is_one_kernel(name):
    rows, weights, dtype = NORMS[name]
    arguments = [torch.randn(x).to(dtype).requires_grad_() for x in (rows, weights, weights)]
    result = check(modulated, arguments, backend=FEW_BLOCKS)
    assert len(result.explanation.backward.kernels) == 1


@pytest.mark.parametrize("width", [40, 520])
def test_column_sums_of_rows_that_lie_transposed(width):
    x = torch.randn(width, 900 if width == 40 else 50).T
    arguments = [each.requires_grad_() for each in (x, *torch.randn(2, width).unbind())]
    result = check(modulated, arguments, backend=FEW_BLOCKS)
    assert len(result.explanation.backward.kernels) == 1


def test_rows_that_wait_for_a_column_sum_get_another_kernel():
    result = check(lambda x: x * x.sum(0) * x.sum(1, keepdim=True), [torch.randn(9, 8)])
    assert len(result.kernels) == 2


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize("size", ["large", "odd"])
@pytest.mark.parametrize("name", COUNTS)
def test_nvrtc_spills_next_to_nothing(name, size):
    options = ["--std=c++17", "--gpu-architecture=sm_90a", "--ptxas-options=-v"]
    for source in {kernel.source for kernel in kernels(large(name, size).compilation)}:
        _, log = nvrtc.compile_source(source, options)
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 32


LOOKUPS = {
    "one_hot of argmax": lambda x, table: F.one_hot(x.argmax(-1), x.shape[-1]) * x,
    "gather at argmax": lambda x, table: x - x.gather(1, x.argmax(1, keepdim=True)),
    "nearest code": lambda x, table: x - F.embedding(x.argmin(1), table),
    "last token": lambda x, table: x - x.gather(1, (x > -9).sum(1, keepdim=True) - 1),
    "down the columns": lambda x, table: x - x.gather(0, x.argmax(0, keepdim=True)),
    "flipped": lambda x, table: x.flip(1).softmax(1),
    "by shifted indices": lambda x, table: x.gather(1, (x.abs() + 1).long().clamp(max=3) - 1) * 2,
}


@pytest.mark.parametrize("shape", [(4, 6), (100, 8), (37, 515)], ids=str)
@pytest.mark.parametrize("name", LOOKUPS)
def test_threads_past_the_end_look_nothing_up(name, shape):
    x, table = torch.randn(shape), torch.randn(shape[1], shape[1])
    check(LOOKUPS[name], [x, table], backend=KERNELS)


@pytest.mark.parametrize("ranks", [1, 3])
def test_a_contrastive_loss_sums_no_row_of_one_item(ranks):
    def loss(logits, classes):
        return F.cross_entropy(logits, classes) + F.cross_entropy(logits.T, classes)

    classes = torch.randperm(20).index_fill(0, torch.tensor([3]), -100)
    given = [torch.randn(20, 20, requires_grad=True), classes]
    result = check(loss, given, [[S(1)], None], (ranks,), backend=KERNELS if ranks == 1 else ATEN)
    joint = result.explanation.compilation.planned.graph
    sums = (node for node in joint.nodes if str(node.op) == "sum[1]")
    summed = {str(joint.producers[node.operands[0]].op) for node in sums}
    assert "exp" in summed and "where" not in summed


def test_rows_that_are_looked_up_and_scattered_move_as_vectors():
    def gather_neighbours(x, edges):
        return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])

    given = [torch.randn(300, 64), torch.randint(300, (2, 900))]
    result = check(gather_neighbours, given, backend=KERNELS)
    assert all("of 4 elements" in x.source for x in kernels(result.explanation.compilation))


@pytest.mark.parametrize("name", ["amax", "amin"])
def test_a_scatter_of_extremes_is_generated(name):
    def extremes(x, index):
        return x.new_zeros(9, 8).scatter_reduce(0, index.expand_as(x), x, name, include_self=False)

    x, index = torch.randn(40, 8), torch.randint(8, (40, 1))
    result = check(extremes, [x.clone().requires_grad_(), index], backend=KERNELS)
    assert "ExprEval" not in result.runs_as()
    x[:, 0], x[:, 1], x[3, 2], x[4, 3] = x[:, 0].abs(), -x[:, 1].abs(), math.inf, -math.inf
    x[5, 4], x[6, 5], x[:, 6] = math.nan, -math.nan, -0.0
    (output,) = run(extremes, [x, index], backend=KERNELS).outputs
    torch.testing.assert_close(output.cpu(), extremes(x, index), equal_nan=True)


def test_the_gradient_of_a_flip_is_a_flip():
    x = torch.randn(3, 5, 8, requires_grad=True)
    result = check(lambda x: x.sin().flip(0, -1) * x, [x], backend=KERNELS)
    assert not any("atomic" in each.source for each in kernels(result.explanation.compilation))


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
def test_many_tiny_matrices_are_multiplied_in_one_kernel(dtype):
    given = [torch.randn(64, 70, 3, n, dtype=dtype, requires_grad=True) for n in (3, 2)]
    result = check(lambda a, b: (a.mT @ b).sin(), given, [[S(1)], None], (2,))
    assert "cuBLAS" not in result.runs_as() and len(result.explanation.forward.kernels) == 1


def sources_of(result):
    return [each.source for each in kernels(result.explanation.compilation)]


@pytest.mark.parametrize("dtype", [torch.float32, BF16], ids=str)
@pytest.mark.parametrize("width", [8, 20, 22, 23])
def test_a_pixels_neighbours_come_from_whole_vectors(width, dtype):
    x = torch.randn(2, 3, 5, width, dtype=dtype, requires_grad=True)
    result = check(lambda x: F.avg_pool2d(x, 3, 1, 1) - x, [x], backend=KERNELS)
    assert ("around" in sources_of(result)[0]) == (width % 2 == 0)


def test_a_shifted_row_of_an_odd_stride_is_not_read_past_its_end():
    x, y = torch.randn(98, dtype=BF16).as_strided((3, 32), (33, 1)), torch.randn(40, 24, dtype=BF16)
    result = check(lambda x, y: x[:, 7:-1][2] * y, [x, y], backend=KERNELS)
    assert "around" not in sources_of(result)[0]


def test_a_rows_slope_is_computed_once_and_its_positions_in_32_bits():
    def alibi(x):
        slopes = 2 ** -torch.arange(1.0, 5)[:, None, None]
        distances = torch.arange(40) - torch.arange(40)[:, None]
        return (x + slopes * distances).masked_fill(distances > 0, -1e9).softmax(-1)

    (source,) = sources_of(check(alibi, [torch.randn(4, 40, 40)], backend=KERNELS))
    assert source.count("power(") + source.count("exp2(") == 1
    assert "const int sub" in source and "const int64 sub" not in source


POSITIONS = {
    "past 32 bits": lambda i: i * 2**28 + i,
    "only in between": lambda i: (i * 2**29) // 2**28,
    "at the edge": lambda i: (i - 2**31).abs(),
    "wrapped": lambda i: (i * 30).to(torch.int8).long() * 2**25,
    "negative": lambda i: (5 - i) // 3 + (5 - i) % 4,
    "chosen": lambda i: torch.where(i > 3, i, -(2**40)).clamp(min=-7),
    "shifted": lambda i: i << 33,
}


@pytest.mark.parametrize("name", POSITIONS)
def test_positions_keep_their_values(name):
    def function(x):
        return x + POSITIONS[name](torch.arange(12))

    x = torch.randint(9, (3, 12))
    assert torch.equal(run(function, [x], backend=KERNELS).outputs[0].cpu(), function(x))


@pytest.mark.parametrize(("shift", "is_checked"), [(0, False), (1, True)])
def test_an_index_is_checked_unless_it_must_be_in_range(shift, is_checked):
    def function(x):
        return x.gather(1, (torch.arange(6) + shift).expand(3, 6))

    compilation, *_ = compile_for(function, [torch.randn(3, 6)], backend=KERNELS)
    assert any("check_index" in each.source for each in kernels(compilation)) == is_checked


@pytest.mark.parametrize(
    "widths", [(1, 1), (3, 0, 1, 2), (2, 2, 0, 0, 1, 1), (5, 4, 1, 1)], ids=str
)
def test_the_gradient_of_a_reflecting_pad_is_one_kernel(widths):
    x = torch.randn(2, *(4, 5, 8)[-len(widths) // 2 :], requires_grad=True)
    result = check(lambda x: F.pad(x.relu(), widths, "reflect"), [x], backend=KERNELS)
    is_mirrored_twice = sum(widths[:2]) > 6
    assert any("atomic" in source for source in sources_of(result)) == is_mirrored_twice
    assert len(result.kernels) == (2 if widths == (1, 1) else 3) or is_mirrored_twice


SPARSE = {
    "an embedding": lambda table, i: F.embedding(i, table.flatten(0, 1)),
    "tokens of each image": lambda table, i: table.gather(1, i[..., None].expand(-1, -1, 16)),
    "two indices": lambda table, i: table[i % 3, i],
    "columns": lambda table, i: table.mT[..., i[0]],
    "a sum": lambda table, i: table.index_add(1, i[0], table[:, :4].sin()),
}


@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_sum_takes_a_table_as_small_as_its_rows(monkeypatch, name):
    monkeypatch.setattr(sparse_sums, "_FEWEST_ENTRIES", 0)
    table = torch.randn(3, 40, 16, dtype=BF16, requires_grad=True)
    index = torch.tensor([[39, 2, 39, 0], [7, 7, 7, 7], [2, 5, 0, 39]])
    result = check(SPARSE[name], [table, index], backend=KERNELS)
    nodes = result.explanation.compilation.planned.graph.nodes
    sums = [x.result for x in nodes if isinstance(x.op, Accumulate) and x.op.operator == "sum"]
    assert sums and all(math.prod(x.shape) <= 12 * 16 for x in sums)


@pytest.mark.parametrize("backend", [ATEN, KERNELS], ids=["ATen", "kernels"])
@pytest.mark.parametrize(
    "rows", [[3, 0, 2, 1, 4], [1, 1, 1, 1, 1], [4, 0, 4, 2, 0, 4], [2]], ids=str
)
def test_only_rows_that_are_taken_twice_need_their_atomics(monkeypatch, rows, backend):
    monkeypatch.setattr(sparse_sums, "_FEWEST_ENTRIES", 0)
    x = torch.randn(5, 3, 16, dtype=BF16, requires_grad=True)
    result = check(lambda x, i: x.sum(0) + x[i] * 0.75, [x, torch.tensor(rows)], backend=backend)
    nodes = result.explanation.compilation.planned.graph.nodes
    sums = [x for x in nodes if isinstance(x.op, Accumulate) and x.op.operator == "sum"]
    assert not any(x.op.lookup.covers(x.result.shape) for x in sums)


def test_a_scattered_mean_counts_each_row_once():
    def means(x, index):
        return x.new_zeros(9, 8).scatter_reduce(
            0, index.expand_as(x), x, "mean", include_self=False
        )

    given = [torch.randn(40, 8, requires_grad=True), torch.randint(8, (40, 1))]
    result = check(means, given, backend=KERNELS)
    nodes = result.explanation.compilation.planned.graph.nodes
    assert {x.result.shape for x in nodes if isinstance(x.op, Accumulate)} == {(9, 8), (9,)}


def test_a_lookup_among_equal_entries_still_checks_its_index():
    def function(x, index):
        return (x.expand(3, 5) * 2).gather(1, index)

    with pytest.raises(IndexError):
        run(function, [torch.randn(3, 1), torch.full((3, 2), 5)], backend=ATEN)


def test_tiny_kernels_of_one_shape_share_a_launch():
    def function(a, b, c):
        return a.sin(), b.softmax(1), c.sum(1)

    given = list(torch.randn(3, 6, 8))
    assert len(check(function, given, backend=KERNELS).kernels) == 1


def test_interleaved_parts_are_stored_by_one_kernel():
    def function(x):
        return torch.stack([x[:, ::2].sin(), x[:, 1::2] * 2], -1)

    result = check(function, [torch.randn(512, 256)], backend=KERNELS)
    assert "concat" in result.kernels[0].name and len(result.kernels) == 1


def test_a_class_token_and_the_others_share_their_products():
    def function(x, weight):
        y = x + F.linear(x, weight)
        return y[:, 0], y[:, 1:].mean(1)

    result = check(function, [torch.randn(2, 5, 8), torch.randn(8, 8)])
    nodes = result.explanation.compilation.planned.graph.nodes
    assert sum(isinstance(node.op, Contract) for node in nodes) == 1


def test_a_kernel_stores_nothing_that_only_it_reads():
    def function(x):
        return F.interpolate(x, scale_factor=4.0, mode="bilinear").log_softmax(1)

    result = check(function, [torch.randn(2, 19, 4, 8, dtype=BF16)], backend=KERNELS)
    segments = result.explanation.compilation.forward.segments
    made = (x for node in segments.nodes for x in node.results)
    assert all(segments.users[x] or x in segments.outputs for x in made)
