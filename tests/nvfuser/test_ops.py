"""`fd.ops` against PyTorch, on one device."""

import math
import re

import pytest
import torch
import torch.nn.functional as F

from fuser_dist import DataType, FuserError, FusionDefinition, Unsupported
from tests.docs import ROOT
from tests.nvfuser.definitions import define, execute, results_of, tensors_for
from tests.ranks import DEVICE, assert_near

CASES = {
    "arithmetic": (
        lambda o, x, y: o.div(o.sub(2.0, o.mul(x, y)), o.exp(y)),
        lambda x, y: (2 - x * y) / y.exp(),
        "f3x4",
        "f4",
    ),
    "integers": (
        lambda o, a, b: o.div(a, b),
        lambda a, b: a.div(b, rounding_mode="trunc"),
        "n9",
        "n9",
    ),
    "where": (lambda o, x: o.where(o.gt(x, 0), x, 0.5), lambda x: x.where(x > 0, 0.5), "f9"),
    "cast": (
        lambda o, x: o.cast(o.maximum(x, 1.0), DataType.Int32),
        lambda x: x.clamp(min=1).int(),
        "f9",
    ),
    "sizes": (
        lambda o, x: o.reshape(x, [o.mul(o.size(x, 0), 2), -1]),
        lambda x: x.reshape(6, 2),
        "f3x4",
    ),
    "slice": (
        lambda o, x: o.slice(x, [1, 0], [3, o.size(x, 0)], [1, 2]),
        lambda x: x[1:3, :5:2],
        "f5x7",
    ),
    "cat": (
        lambda o, x: o.cat([x, o.permute(x, [1, 0])], 1),
        lambda x: torch.cat([x, x.T], 1),
        "f3x3",
    ),
    "squeeze": (
        lambda o, x: o.squeeze(o.broadcast(x, [True, False, True]), [-1]),
        lambda x: x[None],
        "f3",
    ),
    "expanded": (
        lambda o, x: o.neg(o.broadcast_in_dim(x, [2, 3], [-1])),
        lambda x: -x.expand(2, 3),
        "f3",
    ),
    "sum": (
        lambda o, x: o.add(o.sum(x, [0], keepdim=True), o.max(x)),
        lambda x: x.sum(0, True) + x.max(),
        "f3x4",
    ),
    "var_mean": (
        lambda o, x: o.add(*o.var_mean(x, [-1], correction=0)),
        lambda x: x.var(1, correction=0) + x.mean(1),
        "f3x4",
    ),
    "argmax": (lambda o, x: o.argmax(x, 1), lambda x: x.argmax(1), "f3x4"),
    "linear": (lambda o, *given: o.linear(*given), F.linear, "f2x3x4", "f5x4", "f5"),
    "stacked": (
        lambda o, *given: o.linear(*given),
        lambda x, w, b: torch.stack([F.linear(x, *each) for each in zip(w, b, strict=True)]),
        "f3x4",
        "f2x5x4",
        "f2x5",
    ),
    "gather": (lambda o, x, i: o.gather(x, i, 1), lambda x, i: x.gather(1, i), "f3x5", "i2x7"),
    "take": (
        lambda o, x, i: o.take_along_axis(x, i, 1),
        lambda x, i: x.take_along_dim(i, 1),
        "f3x5",
        "i3x2",
    ),
    "select": (lambda o, x, i: o.index_select(x, i, 0), lambda x, i: x[i], "f5x3", "i7"),
    "broadcast_index": (
        lambda o, x, i: o.index_select(x, o.broadcast(i, [True, False, True]), 1),
        lambda x, i: x[:, i],
        "f2x5x3",
        "i7",
    ),
    "row_by_tensor": (lambda o, x, i: o.select(x, i, 1), lambda x, i: x[:, i], "f3x5", "i"),
    "gather_broadcasts": (
        lambda o, x, i: o.gather(x, i, 1),
        lambda x, i: x.take_along_dim(i, 1),
        "f1x5",
        "i3x2",
    ),
    "set_scalar": (lambda o, x: o.mul(x, o.set(x.size(0))), lambda x: x * 3, "f3"),
    "more_dimensions": (lambda o, x: o.expand(x, [-1, 2, -1]), lambda x: x.expand(1, 2, 3), "f3"),
    "reduce_one": (
        lambda o, x: [o.sum(x, [0]), o.max(x, -1, True)],
        lambda x: [x.sum(0), x.amax(-1, True)],
        "f",
    ),
    "integers_as_floats": (
        lambda o, a, b: [o.gelu(a), o.silu(a), o.nextafter(a, b), o.lerp(a, b, 2)],
        lambda a, b: [
            F.gelu(a.float()),
            F.silu(a.float()),
            a.float().nextafter(b.float()),
            a.float().lerp(b.float(), 2),
        ],
        "n9",
        "n9",
    ),
    "negative_zeros": (
        lambda o, x: o.signbit(o.pad(x, [1, 0], -0.0)),
        lambda x: F.pad(x, [1, 0], value=-0.0).signbit(),
        "f3",
    ),
    "scatter": (
        lambda o, x, i, y: o.scatter(x, i, y, 1),
        lambda x, i, y: x.scatter(1, i, y),
        "f3x5",
        "i3x1",
        "f3x1",
    ),
    "iota": (
        lambda o, x: o.mul(o.iota(3, 1, 2), o.full([3], 2.0, DataType.Float)),
        lambda x: x.new_tensor([2, 6, 10]),
        "f3",
    ),
    "iota_defaults": (lambda o, x: o.iota(x.size(0)), lambda x: torch.arange(3).to(DEVICE), "f3"),
    "shape": (lambda o, x, y: o.reshape(x, y.shape()), torch.Tensor.view_as, "f6", "f2x3"),
    "still_broadcasts": (
        lambda o, m, x: o.mul(o.cast(o.broadcast_in_dim(m, [3, 2], [0]), DataType.Float), x),
        lambda m, x: m[:, None] * x,
        "b3",
        "f3x4",
    ),
    "squeeze_expanded": (
        lambda o, x: o.squeeze(o.expand(x, [4, 3]), [0], squeeze_expanded=True),
        lambda x: x[0],
        "f1x3",
    ),
    "pad": (
        lambda o, x: [o.pad(x, [2, -1, 0, 3], 1.5), o.pad(x, [1, 0])],
        lambda x: [F.pad(x, [2, -1, 0, 3], value=1.5), F.pad(x, [1, 0])],
        "f2x3x4",
    ),
    "pad_nothing": (lambda o, x: o.pad(x, [1, 2], 3), lambda x: F.pad(x, [1, 2], value=3), "f2x0"),
    "manual_padding": (
        lambda o, x, y: o.cat([o.pad(x, [0, 2]), o.pad(y, [4, 0])], -1, manual_padding=True),
        lambda x, y: torch.cat([x, y], -1),
        "f3x4",
        "f3x2",
    ),
    "row": (lambda o, x: o.select(x, -2, 1), lambda x: x[:, -2], "f3x4"),
    "triu": (lambda o, x: [o.triu(x), o.triu(x, -1)], lambda x: [x.triu(), x.triu(-1)], "n2x3x4"),
    "prod": (
        lambda o, x: [o.prod(x, DataType.Double), o.prod(x, 1, True), o.prod(x, [-1, 0])],
        lambda x: [x.double().prod(), x.prod(1, True), x.prod(2).prod(0)],
        "f2x3x4",
    ),
    "count": (lambda o, x: o.sum(x, dim=-1), lambda x: x.sum(-1), "b3x4"),
    "welford": (
        lambda o, x: o.welford(x, [0, 2]),
        lambda x: [x.mean((0, 2)), x.var((0, 2)) * 7, torch.full((3,), 8, device=DEVICE)],
        "f2x3x4",
    ),
    "scans": (
        lambda o, x: [o.cumsum(x, 0), o.cumprod(x, 1), o.cummax(x, -1), o.cummin(x, 0)],
        lambda x: [x.cumsum(0), x.cumprod(1), x.cummax(-1).values, x.cummin(0).values],
        "f3x4",
    ),
    "ranks": (lambda o, x: o.cumsum(x, 0), lambda x: x.cumsum(0), "b9"),
    "topk": (lambda o, x: o.topk(x, 2, 0, False, True), lambda x: x.topk(2, 0, False), "f5x3"),
    "argsort": (
        lambda o, x: o.argsort(x, 1, True, True),
        lambda x: x.argsort(dim=1, descending=True, stable=True),
        "i3x9",
    ),
    "argsort_of_one": (lambda o, x: o.argsort(x, 0), lambda x: x.argsort(0), "f"),
    "scatter_number": (
        lambda o, x, i: o.scatter(x, i, 1.5, 1),
        lambda x, i: x.scatter(1, i, 1.5),
        "f3x5",
        "i3x2",
    ),
    "accumulate": (
        lambda o, *given: o.index_put_accumulate(*given),
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        "f5x3",
        "i9",
        "f9x3",
    ),
    "top_of_one": (lambda o, x: o.topk(x, 1), lambda x: x.topk(1), "f"),
    "no_deviations": (lambda o, x: o.welford(x, [0])[1], lambda x: x.new_zeros(3), "f0x3"),
    "integer_threshold": (
        lambda o, x: o.threshold(x, 0.0, 7.0),
        lambda x: F.threshold(x, 0.0, 7.0),
        "n9",
    ),
    "embedding": (lambda o, i, w: o.embedding_fwd(i, w), F.embedding, "i2x7", "f5x3"),
    "renormed": (
        lambda o, i, w: o.embedding_fwd(i, w, -2, 2.0, 1.0, True, True),
        lambda i, w: F.embedding(i, w.clone(), -2, 2.0, 1.0),
        "i9",
        "f5x3",
    ),
    "clamp": (
        lambda o, x: [o.clamp(x, -0.5, 0.5), o.clamp(x, None, 0), o.threshold(x, 0.1, 7)],
        lambda x: [x.clamp(-0.5, 0.5), x.clamp(max=0), F.threshold(x, 0.1, 7)],
        "f9",
    ),
    "ternary": (
        lambda o, x, y: [o.addcmul(x, x, y, 0.1), o.lerp(x, y, 0.3), o.sub_alpha(x, y, 2)],
        lambda x, y: [x.addcmul(x, y, value=0.1), x.lerp(y, 0.3), x.sub(y, alpha=2)],
        "f9",
        "f9",
    ),
    "powers": (
        lambda o, x: [o.pow(x, 2.0), o.pow(x, -1.5), o.pow(2, x)],
        lambda x: [x**2, x**-1.5, 2**x],
        "p9",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_ops(name):
    function, reference, *kinds = CASES[name]
    tensors = tensors_for(*kinds)
    expected = reference(*tensors)
    expected = [expected] if torch.is_tensor(expected) else list(expected)
    torch.testing.assert_close(results_of(function, *tensors), expected)
    torch.testing.assert_close(define(function, tensors).validate(tensors), expected)


def test_arithmetic_on_half_types_gives_float_but_products_and_where_do_not():
    (x,) = tensors_for("f4x4", dtype=torch.bfloat16)
    results = results_of(lambda o, x: [o.mul(x, x), o.matmul(x, x), o.where(o.gt(x, 0), x, 0)], x)
    torch.testing.assert_close(results, [x.float() ** 2, x @ x, x.relu()])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ops_that_keep_a_half_type(dtype):
    names = "abs ceil floor frac real relu round sign trunc sum prod"

    def kept(o, x):
        results = [o.silu(x), o.clamp(x, -0.3, 0.3), o.threshold(x, 0.5, 0.1)]
        return results + [getattr(o, name)(x) for name in names.split()]

    (x,) = tensors_for("f7", dtype=dtype)
    expected = [F.silu(x), x.clamp(-0.3, 0.3), F.threshold(x, 0.5, 0.1)]
    expected += [getattr(torch, name)(x.float()).to(dtype) for name in names.split()]
    torch.testing.assert_close(results_of(kept, x), expected)


@pytest.mark.parametrize(
    ("number", "dtype"),
    [(3.0, None), (3.0, DataType.Float), (3, DataType.Int32), (3j, None), (True, None)],
)
def test_two_scalars_keep_their_type_in_where(number, dtype):
    (mask,) = tensors_for("b9")
    with FusionDefinition() as fd:
        scalars = [fd.define_scalar(x, dtype) for x in (number, type(number)(0))]
        fd.add_output(fd.ops.where(fd.from_pytorch(mask), *scalars))
    (result,) = execute(fd, [mask])
    assert result.dtype == scalars[0].dtype().value
    assert result.tolist() == [number * each for each in mask.tolist()]


def test_a_scalar_takes_the_type_of_a_tensor_of_no_dimensions():
    x = torch.tensor(3, dtype=torch.int32, device=DEVICE)
    results = results_of(lambda o, x: [o.add(x, 1), o.mul(x, 0.5)], x)
    torch.testing.assert_close(results, [x + 1, x * 0.5])


def test_types_do_not_follow_torchs_default():
    (x,) = tensors_for("n9")
    torch.set_default_dtype(torch.float64)
    try:
        results = results_of(lambda o, x: [o.sin(x), o.mul(x, 0.5), o.truediv(x, 2)], x)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(results, [x.sin(), x * 0.5, x / 2])


@pytest.mark.parametrize("is_expanded_input", [False, True])
def test_a_sum_along_an_expanded_axis_as_nvfuser_prints_it(is_expanded_input):
    def summed(o, x, y):
        x = o.set(x if is_expanded_input else o.expand(x, [3, 4]))
        x = o.mul(o.broadcast(o.exp(x), [True, False, False]), y)
        x = o.permute(o.cat([x, o.pad(x, [0, 0, 0, 0, 1, 0])], 0), [1, 2, 0])
        x = o.sum(o.slice(x, [0, 1, 0], x.shape()), [2])
        return o.mul(o.squeeze(x, [0], squeeze_expanded=True), x.size(0))

    row, y, varying = tensors_for("f1x4", "f2x1x4", "f2x3x4")
    x = row.expand(3, 4) if is_expanded_input else row
    expected = 2 * (row.expand(3, 4).exp() * y).sum((0, 1))[1:]
    torch.testing.assert_close(results_of(summed, x, y), [expected])
    with pytest.raises(FuserError, match="extent 3, not 1"):
        results_of(summed, x, varying)


def test_labels_that_a_float_zero_has_promoted_are_still_indices():
    (logits,) = tensors_for("f3x5")
    labels = torch.tensor([4, -100, 2], device=DEVICE)
    with FusionDefinition() as fd:
        o, x, label = fd.ops, fd.from_pytorch(logits), fd.from_pytorch(labels)
        zero, counts = fd.define_scalar(0, DataType.Float), o.ne(label, -100)
        index = o.broadcast_in_dim(o.where(counts, label, zero), [label.size(0), 1], [0])
        picked = o.squeeze(o.take_along_axis(x, index, 1), [1])
        losses = o.where(counts, o.sub(o.log(o.sum(o.exp(x), 1)), picked), zero)
        fd.add_output(o.div(o.sum(losses), o.sum(counts)))
        with pytest.raises(FuserError, match="indices are Int"):
            o.take_along_axis(picked, o.where(counts, label, 0.5), 0)
    torch.testing.assert_close(execute(fd, [logits, labels]), [F.cross_entropy(logits, labels)])


def test_floats_of_eight_bits_are_joined_as_nvfuser_prints_it():
    x = tensors_for("f3")[0].to(torch.float8_e4m3fn)
    fd = define(lambda o, x: o.cat([o.pad(x, [0, 3]), o.pad(x, [3, 0])], 0, True), [x])
    (joined,) = fd.execute([x])
    assert joined.dtype == x.dtype
    assert torch.equal(joined.float(), x.float().repeat(2))


@pytest.mark.parametrize("dtype", [DataType.Float8_e4m3fn, DataType.Float8_e5m2])
def test_floats_of_eight_bits(dtype):
    (x,) = tensors_for("f4x5")
    narrow = x.to(dtype.value)
    cast, turned, doubled = define(
        lambda o, x, y: [o.cast(x, dtype), o.set(o.permute(y, [1, 0])), o.mul(y, 2)], [x, narrow]
    ).validate([x, narrow])
    assert cast.dtype == turned.dtype == dtype.value
    assert torch.equal(cast.float(), narrow.float())
    assert torch.equal(turned.float(), narrow.float().T)
    assert torch.equal(doubled, narrow.float() * 2)


def test_a_scaled_product():
    a, b, rows, columns, bias = tensors_for("f4x6", "f6x5", "p4x1", "p1x5", "f5")
    a, b = (x.to(torch.float8_e4m3fn) for x in (a, b))
    (result,) = results_of(
        lambda o, *given: o.scaled_mm(*given[:4], bias=given[4])[0], a, b, rows, columns, bias
    )
    assert result.dtype == torch.bfloat16
    assert_near(result, (a.float() * rows) @ (b.float() * columns) + bias)


def test_the_variance_of_complex_numbers_is_real():
    x = torch.randn(3, 5, dtype=torch.complex64, device=DEVICE)
    expected = list(torch.var_mean(x, 1))
    torch.testing.assert_close(results_of(lambda o, x: o.var_mean(x, [1]), x), expected)


@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda o, x: o.add(x), TypeError, "add: it takes 2 operands"),
        (lambda o, x: o.add(x, torch.ones(1)), TypeError, "a Tensor is not a value"),
        (lambda o, x: o.permute(3, [0]), TypeError, "arg must be a tensor"),
        (lambda o, x: o.permute(x, [0.0, 1.0]), TypeError, "integer, not 0.0"),
        (lambda o, x: o.var_mean(x, 1.0), TypeError, "list of dimensions"),
        (lambda o, x: o.permute(x, [1, -1]), FuserError, "twice"),
        (lambda o, x: o.size(x, 2), FuserError, "size: dimension 2 is out of range"),
        (lambda o, x: o.where(x, x, x), FuserError, "must be Bool"),
        (lambda o, x: o.bitwise_and(x, x), FuserError, "not defined for float32"),
        (lambda o, x: o.broadcast(x, [True, False]), FuserError, "does not keep"),
        (lambda o, x: o.broadcast_in_dim(x, [3, 4], [1, 0]), FuserError, "ascending"),
        (lambda o, x: o.slice(x, [2, 0], [1, 4]), FuserError, "cannot end at 1"),
        (lambda o, x: o.cat([]), FuserError, "at least one"),
        (lambda o, x: o.pad(x, [1]), FuserError, "pairs of widths"),
        (lambda o, x: o.pad(x, [1, 1], 1j), FuserError, "cannot be padded"),
        (lambda o, x: o.pad(x, [-5, 0]), FuserError, "cut more than 4"),
        (lambda o, x: o.full([2, -2], 0, DataType.Int), FuserError, "-2 is less than 0"),
        (lambda o, x: o.iota(3, 0, 0), FuserError, "must not be zero"),
        (lambda o, x: o.iota(3, math.inf, 1, DataType.Float), FuserError, "finite"),
        (lambda o, x: o.gather(x, x, 0), FuserError, "indices are Int"),
        (lambda o, x: o.select(x, o.iota(2), 0), FuserError, "has no dimensions, not 1"),
        (lambda o, x: o.index_select(x, o.full([2, 2], 0, DataType.Int), 0), FuserError, "but 0"),
        (lambda o, x: o.expand(x, [4]), FuserError, "at least 2 sizes"),
        (lambda o, x: o.squeeze(o.neg(x), [0], True), FuserError, "extent 3, not 1"),
        (lambda o, x: o.sum(x, DataType.Float4_e2m1fn), Unsupported, "4-bit floats"),
        (lambda o, x: o.neg(o.cast(x, DataType.Float4_e2m1fn)), FuserError, "cast them to Float"),
        (lambda o, x: o.nv_block_quantize(x), FuserError, "whole blocks of 16"),
        (lambda o, x: o.nv_block_quantize(x, block_size=32), FuserError, "in blocks of 16"),
        (lambda o, x: o.index_put_accumulate(x, o.iota(2), x), FuserError, "for each index"),
        (lambda o, x: o.topk(x, 5), FuserError, "k must be from 0 to 4"),
        (lambda o, x: o.squeeze(x, [0]), FuserError, "extent 3, not 1"),
        (lambda o, x: o.matmul(x, o.cast(x, DataType.Half)), FuserError, "Float and Half"),
        (lambda o, x: o.linear(x, o.sum(x, 0, True), o.sum(x, 0)), FuserError, "the bias must"),
        (lambda o, x: o.normal(0, 1, [2], DataType.Int), FuserError, "floating type"),
        (lambda o, x: o.uniform(0, 1, [2], rng_seed=1), FuserError, "both rng_seed and"),
        (lambda o, x: o.scaled_mm(x, x, x, x, output_gamma=True), Unsupported, "in blocks"),
        (lambda o, x: o.cutlass_nvfp4_grouped_mm(x), AttributeError, "_mm is not supported"),
    ],
)
def test_bad_arguments(function, error, words):
    tensors = tensors_for("f3x4")
    with pytest.raises(error, match=words):
        define(function, tensors).execute(tensors)


def test_an_error_of_shapes_names_the_op_and_the_line():
    tensors = tensors_for("f3x4")
    fd = define(lambda o, x: o.reshape(x, [5, -1]), tensors)
    with pytest.raises(FuserError, match=r"reshape on .*\[3, 4\].*test_ops.py:\d+: fd = define"):
        fd.execute(tensors)


def test_the_docs_list_exactly_the_ops():
    page = (ROOT / "docs/nvfuser.md").read_text()
    table = page.partition("| Kind | `fd.ops` |")[2].partition("\n\n")[0]
    assert sorted(re.findall(r"`(\w+)`", table)) == dir(FusionDefinition().ops)
