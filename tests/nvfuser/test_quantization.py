"""4-bit floats and block scales, against references that go number by number."""

import math

import pytest
import torch
from fuser_dist.multidevice import DeviceMesh

from fuser_dist import DataType, FuserError, FusionDefinition, Unsupported
from tests.nvfuser.definitions import define, on_ranks, rebuilt, results_of, shard, tensors_for
from tests.ranks import DEVICE, KERNELS

pytestmark = pytest.mark.skipif(not hasattr(torch, "float4_e2m1fn_x2"), reason="needs torch 2.8")

FLOAT4 = DataType.Float4_e2m1fn
SIZES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
NUMBERS = SIZES + [-size for size in SIZES]


def nearest(x):
    def one(number):
        code = min(range(8), key=lambda code: (abs(SIZES[code] - min(abs(number), 6)), code % 2))
        return math.copysign(SIZES[code], number)

    return x.cpu().clone().apply_(one).to(DEVICE)


def numbers_in(pairs):
    rows = pairs.view(torch.uint8).tolist()
    numbers = [[NUMBERS[half] for byte in row for half in (byte % 16, byte // 16)] for row in rows]
    return torch.tensor(numbers, device=DEVICE)


def unswizzled(scales, rows, blocks):
    row, block = torch.arange(rows)[:, None], torch.arange(blocks)
    tile = row // 128 * math.ceil(blocks / 4) + block // 4
    return scales.float().flatten()[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + block % 4]


def assert_same(actual, expected):
    assert torch.equal(actual, expected)
    assert torch.equal(actual.signbit(), expected.signbit())


def test_a_cast_rounds_ties_to_even_and_saturates():
    sizes = torch.tensor([*(n / 8 for n in range(60)), 1e-40, 1e30, math.inf], device=DEVICE)
    x = torch.stack([sizes, -sizes], 1)
    fd = define(lambda o, x: o.cast(x, FLOAT4), [x])
    assert_same(numbers_in(rebuilt(fd).validate([x])[0]), nearest(x))
    back = define(lambda o, x: o.cast(o.cast(x, FLOAT4), DataType.Float), [x])
    run = on_ranks(back, [x], (1,), KERNELS)
    assert_same(run.outputs[0], nearest(x))
    with pytest.raises(FuserError, match="must be even"):
        fd.execute([x[:, :1]])
    with pytest.raises(Unsupported, match="overwrite"):
        fd.add_output(*fd.fusion.outputs(), *fd.fusion.inputs())


@pytest.mark.parametrize(
    "declared",
    [
        {"shape": [16, 32], "dtype": FLOAT4},
        {"shape": [16, 16], "dtype": DataType.Float4_e2m1fn_x2},
        {"shape": [-1, 16], "dtype": DataType.Float4_e2m1fn_x2, "stride_order": [0, 1]},
    ],
)
def test_pairs_lie_along_the_innermost_dimension(declared):
    pairs = torch.arange(256, device=DEVICE).byte().view(16, 16).view(torch.float4_e2m1fn_x2)
    turn = torch.t if "stride_order" in declared else torch.detach
    with FusionDefinition() as fd:
        x = fd.define_tensor(**declared)
        fd.add_output(fd.ops.cast(x, DataType.Float))
        fd.add_output(x)
    numbers, same = fd.validate([turn(pairs)])
    assert_same(turn(numbers), numbers_in(pairs))
    assert_same(numbers_in(turn(same)), numbers_in(pairs))
    exec(fd.repro_script_for([turn(pairs)]), {})
    with pytest.raises(FuserError, match="4-bit floats come as"):
        fd.execute([pairs.view(torch.uint8)])


@pytest.mark.parametrize("is_swizzled", [False, True])
def test_nvfp4(is_swizzled):
    (x,) = tensors_for("f130x80", dtype=torch.bfloat16)
    x[0], x[1] = 0, x[1] * 100
    factor = torch.tensor(256.0, device=DEVICE)
    fd = define(lambda o, *given: o.nv_block_quantize(*given, is_swizzled), [x, factor])
    values, scales = rebuilt(fd).execute([x, factor])
    assert scales.shape == ((256, 8) if is_swizzled else (130, 5))
    blocks = x.float().view(130, 5, 16) * factor
    expected = (blocks.abs().amax(-1) / 6).clamp(max=448).to(torch.float8_e4m3fn).float()
    assert torch.equal(unswizzled(scales, 130, 5) if is_swizzled else scales.float(), expected)
    scaled = (blocks * (1 / expected[..., None])).nan_to_num()
    assert torch.equal(numbers_in(values), nearest(scaled.flatten(1)))


def test_mxfp8():
    (x,) = tensors_for("f2x3x64")
    x[0, 0], x[0, 1, 0] = 0, 448.001
    values, scales = results_of(
        lambda o, x: o.nv_block_quantize(x, None, False, 32, DataType.Float8_e4m3fn), x
    )
    blocks = x.double().view(2, 3, 2, 32)
    expected = 2 ** (blocks.abs().amax(-1) / 448).log2().ceil().clamp(min=-127)
    assert torch.equal(scales.view(torch.uint8), expected.log2() + 127)
    narrow = (blocks / expected[..., None]).float().to(values.dtype)
    assert torch.equal(values.float(), narrow.float().flatten(-2))


@pytest.mark.parametrize(("size", "dtype"), [(16, FLOAT4), (32, DataType.Float8_e4m3fn)])
def test_a_product_with_block_scales(size, dtype):
    def quantize(o, x):
        return o.nv_block_quantize(x, None, True, size, dtype)

    def restored(values, scales):
        numbers = numbers_in(values) if dtype is FLOAT4 else values.float()
        return numbers * unswizzled(scales, len(numbers), 160 // size).repeat_interleave(size, 1)

    def product(o, x, weight, weight_scales, alpha):
        x, scales = quantize(o, x)
        return o.scaled_mm(x, weight, scales, weight_scales, alpha, dtype=DataType.Float)[0]

    x, weight, alpha = tensors_for("f3x160", "f40x160", "f")
    narrow_x, narrow_weight = (define(quantize, [each]).execute([each]) for each in (x, weight))
    given = [x, narrow_weight[0].T, narrow_weight[1].flatten(), alpha]
    expected = restored(*narrow_x) @ restored(*narrow_weight).T * alpha
    torch.testing.assert_close(define(product, given).execute(given), [expected])
    with pytest.raises(FuserError, match="swizzled"):
        define(product, given).execute([*given[:2], given[2][:200], alpha])


def test_sharded_rows_are_quantized_where_they_are():
    tensors = tensors_for("f4x32")
    fd = define(lambda o, x: o.cast(o.nv_block_quantize(x)[0], DataType.Float), tensors)
    expected = rebuilt(fd).execute(tensors)
    shard(fd.fusion.inputs()[0], DeviceMesh(range(2)), mesh_x=0)
    run = on_ranks(fd, tensors, (2,), KERNELS)
    torch.testing.assert_close(run.outputs, expected)
    assert run.collectives == []
