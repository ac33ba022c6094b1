"""Inputs, outputs, printing, validation and caching."""

import math

import numpy as np
import pytest
import torch
from fuser_dist.multidevice import DeviceMesh

import fuser_dist as nvfuser
from fuser_dist import DataType, FuserError, FusionDefinition, MemoryType, ParallelType
from tests.nvfuser.definitions import (
    define,
    execute,
    on_ranks,
    rebuilt,
    results_of,
    shard,
    tensors_for,
)
from tests.ranks import DEVICE


def test_new_sizes_are_compiled_for_and_declared_ones_checked():
    with FusionDefinition() as fd:
        x = fd.define_tensor([-1, 2], contiguity=True)
        fd.add_output(fd.ops.add(x, fd.define_scalar(1)))
    for x in tensors_for("f3x2", "f5x2"):
        torch.testing.assert_close(fd.execute([x])[0], x + 1)
    with pytest.raises(FuserError, match=r"declared as .*\[-1, 2\]"):
        fd.execute(tensors_for("f2x3"))


def test_sizes_from_a_tensor_are_free_unless_static():
    x, other = tensors_for("f3x1", "f5x1")
    with FusionDefinition() as free:
        free.add_output(free.ops.neg(free.define_tensor(sizes=x.shape, strides=x.stride())))
    with FusionDefinition() as static:
        static.add_output(static.ops.neg(static.from_pytorch(x, static_sizes=True)))
    assert torch.equal(free.execute([other])[0], -other)
    with pytest.raises(FuserError, match=r"\[3, 1\]"):
        static.execute([other])


@pytest.mark.parametrize(
    ("sizes", "strides", "contiguity", "order"),
    [
        ([2, 3, 4], [12, 4, 1], [True, True, True], [2, 1, 0]),
        ([2, 3, 4], [1, 16, 2], [False, True, True], [0, 2, 1]),
        ([5, 1, 6, 2], [1, 5, 0, 5], [None, True, None, True], [0, 3, 1, 2]),
    ],
)
def test_strides_in_nvfusers_terms(sizes, strides, contiguity, order):
    assert nvfuser.compute_tensor_descriptor(sizes, strides) == (contiguity, order)


def test_only_scalars_that_decide_a_shape_are_compiled_for(compilations):
    with FusionDefinition() as fd:
        x, scale, shape = fd.define_tensor([-1]), fd.define_scalar(), fd.define_vector(2)
        shift = fd.define_scalar(DataType.Int)
        y = fd.ops.add(fd.ops.mul(x, fd.ops.reciprocal(scale)), shift)
        fd.add_output(fd.ops.reshape(y, shape))
    (x,) = tensors_for("f6")
    for scale, shape, shift in ((2.0, [2, 3], 1), (0.1, (2, 3), -5), (4, [3, -1], 0)):
        (result,) = fd.execute([x, scale, shape, shift])
        torch.testing.assert_close(result, (x / scale + shift).view(shape))
    assert len(compilations) == 2
    torch.testing.assert_close(execute(fd, [x, 1.0, 6, 1, 0]), [x[:, None]])


def test_nor_is_a_scalar_that_is_combined_with_a_size(compilations):
    with FusionDefinition() as fd:
        x, scale, rows = fd.define_tensor([-1]), fd.define_scalar(), fd.define_scalar(DataType.Int)
        columns = fd.ops.reshape(x, [rows, -1]).size(1)
        fd.add_output(fd.ops.mul(x, fd.ops.div(scale, columns)))
    x, longer = tensors_for("f6", "f12")
    for given, scale, rows in ((x, 2.0, 2), (x, 0.3, 3), (longer, 5.0, 2), (x, -1.0, 2)):
        (result,) = fd.execute([given, scale, rows])
        torch.testing.assert_close(result, given * scale * rows / len(given))
    assert len(compilations) == 2
    assert fd.fec.is_compiled([x, 7.0, 3])
    assert not fd.fec.is_compiled([x, 7.0, 6])


def test_a_scalar_is_one_argument_however_often_it_is_used():
    with FusionDefinition() as fd:
        y, scale = fd.define_tensor([-1]), fd.define_scalar()
        for _ in range(5):
            y = fd.ops.mul(y, scale)
        fd.add_output(y)
    (x,) = tensors_for("f3")
    torch.testing.assert_close(execute(fd, [x, 2.0]), [x * 32])
    assert len(fd.fusion.run_time_scalars()) == 1


def test_a_scalar_that_is_compiled_for_keeps_the_sign_of_its_zero():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.pad(fd.define_tensor([-1]), [1, 0], fd.define_scalar()))
    (x,) = tensors_for("f3")
    assert [fd.execute([x, zero])[0][0].signbit() for zero in (0.0, -0.0)] == [False, True]


def test_inputs_may_be_an_iterator_and_numbers_numpys():
    with FusionDefinition() as fd:
        x, flag = fd.define_tensor([-1]), fd.define_scalar(DataType.Bool)
        fd.add_output(fd.ops.where(flag, fd.define_scalar(), x))
    (x,) = tensors_for("f3")
    inputs, expected = [x, np.False_, np.float32(2)], [x]
    torch.testing.assert_close(fd.validate(iter(inputs)), expected)
    torch.testing.assert_close(fd.execute(iter(inputs), save_repro_inputs=True), expected)


def test_a_fusion_without_a_definition():
    fusion = nvfuser.Fusion()
    nvfuser.FusionGuard(fusion)
    x, scale = nvfuser.define_tensor([-1, -1], dtype=DataType.Half), nvfuser.define_scalar()
    fusion.add_input(scale)
    fusion.add_input(x)
    fusion.add_output(y := nvfuser.ops.mul(x, scale))
    fusion.add_output(nvfuser.ops.add(x, nvfuser.define_scalar(1.0)), alias_input=x)
    y.set_allocation_domain(new_allocation_domain=y.get_logical_domain()[::-1], new_contiguity=True)
    (given,) = tensors_for("f2x3", dtype=torch.float16)
    old = given.clone()
    (result,) = nvfuser.FusionExecutorCache(fusion, 7).execute([3.0, given])
    torch.testing.assert_close([result, given], [old.float() * 3, old + 1])
    assert result.stride() == (1, 2)
    assert "tv3 = fd.ops.cast(tv2, dtype=DataType.Half)" in nvfuser.translate_fusion(fusion)
    for refused in (x, y, nvfuser.define_scalar(1)):
        with pytest.raises(FuserError, match="an input is a new tensor"):
            fusion.add_input(refused)
    with pytest.raises(nvfuser.Unsupported, match="by hand"):
        nvfuser.FusionExecutorCache(fusion, auto_schedule=False)


def test_a_size_may_be_computed_in_floats():
    with FusionDefinition() as fd:
        x, rows = fd.define_tensor([-1]), fd.define_scalar(None, DataType.Int)
        columns = fd.ops.mul(x.size(0), fd.ops.reciprocal(rows))
        fd.add_output(fd.ops.reshape(x, [rows, columns, fd.define_scalar(1.0)]))
    (x,) = tensors_for("f12")
    torch.testing.assert_close(execute(fd, [x, 4]), [x.view(4, 3, 1)])


@pytest.mark.parametrize(
    ("inputs", "words"),
    [
        ([torch.ones(2)], "takes 2 inputs, not 1"),
        ([1.0, 1], "input 0 must be a tensor"),
        ([torch.ones(2), torch.ones(2)], "input 1 must be a number"),
        ([torch.ones(2), 1.5], "input 1 is declared as DataType.Int"),
        ([torch.ones(2).half(), 1], "declared as torch.float32"),
    ],
)
def test_bad_inputs(inputs, words):
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.mul(fd.define_tensor([-1]), fd.define_scalar(DataType.Int)))
    with pytest.raises(FuserError, match=words):
        fd.execute(inputs)


def test_bad_definitions():
    fd = FusionDefinition()
    with pytest.raises(NotImplementedError, match="empty"):
        fd.execute([])
    assert not fd.validate_definition()[0]
    with pytest.raises(TypeError, match="integer"):
        fd.define_tensor([2.0])
    with pytest.raises(FuserError, match="contiguity"):
        fd.define_tensor([-1], [True, True])
    with pytest.raises(FuserError, match="twice"):
        fd.define_tensor([-1, -1], stride_order=[0, 0])
    x = fd.define_tensor([-1])
    with pytest.raises(FuserError, match="alias_input is an input"):
        fd.add_output(x, fd.ops.neg(x))
    fd.add_output(fd.ops.sum(x), x)
    assert fd.validate_definition() == (True, None)
    with pytest.raises(FuserError, match="cannot overwrite input 0"):
        fd.execute(tensors_for("f3"))


def test_an_outputs_stride_order():
    (x,) = tensors_for("f2x1x3x4")
    (result,) = results_of(lambda o, x: o.stride_order(x, [0, 1, 3, 2]), x)
    assert result.stride() == (1, 2, 8, 2)
    assert torch.equal(result, x)


def test_a_view_of_an_input_shares_its_memory_and_a_set_does_not():
    x = tensors_for("f4x7")[0][1:].T
    (view,) = results_of(lambda o, x: o.slice(x, [2, 0], [5, 3]), x)
    (copied,) = results_of(lambda o, x: o.set(x), x)
    assert (view.data_ptr(), view.stride()) == (x[2:5].data_ptr(), x.stride())
    assert torch.equal(view, x[2:5])
    assert torch.equal(copied, x)
    assert copied.data_ptr() != x.data_ptr()


def test_outputs_that_overwrite_inputs():
    a, b = tensors_for("f3x2", "f2x3")
    old_a, old_b, b = a.clone(), b.T.clone(), b.T
    with FusionDefinition() as fd:
        x, y = fd.from_pytorch(a), fd.from_pytorch(b)
        fd.add_output(total := fd.ops.add(x, y), alias_input=x)
        fd.add_output(x, alias_input=y)
        fd.add_output(fd.ops.permute(y, [1, 0]))
        fd.add_output(total)
    turned, total = execute(fd, [a, b])
    torch.testing.assert_close([a, b, turned], [old_a + old_b, old_a, old_b.T])
    assert total.data_ptr() == a.data_ptr()
    fd.validate([a, b])
    torch.testing.assert_close(a, 2 * old_a + old_b)


def test_the_printed_program():
    with FusionDefinition() as fd:
        x = fd.from_pytorch(torch.ones(2, 1, 3).permute(2, 1, 0))
        weight, scale = fd.define_tensor([4, 2], True), fd.define_scalar(DataType.Float)
        y = fd.ops.linear(fd.ops.squeeze(x, [-2]), weight, None)
        z = fd.ops.mul(fd.ops.add(y, fd.define_scalar(0.5)), scale)
        fd.add_output(fd.ops.sum(z, [-1], False))
    assert repr(fd).splitlines() == [
        "def nvfuser_fusion(fd : FusionDefinition) -> None :",
        "    tv0 = fd.define_tensor(shape=[-1, 1, -1], contiguity=[None, True, True], "
        "dtype=DataType.Float, is_cpu=False, stride_order=[0, 2, 1])",
        "    tv1 = fd.define_tensor(shape=[4, 2], contiguity=[True, True], dtype=DataType.Float, "
        "is_cpu=False)",
        "    c0 = fd.define_scalar(None, dtype=DataType.Float)",
        "    tv2 = fd.ops.squeeze(tv0, dims=[1])",
        "    tv3 = fd.ops.linear(tv2, tv1)",
        "    tv4 = fd.ops.add(tv3, 0.500000)",
        "    tv5 = fd.ops.mul(tv4, c0)",
        "    tv6 = fd.ops.sum(tv5, dims=[1], dtype=DataType.Float)",
        "    fd.add_output(tv6)",
    ]


@pytest.mark.parametrize("number", [1 / 3, 100000.0, -0.0, -math.inf, math.nan, 1e-300 + 2j])
def test_numbers_are_printed_exactly(number):
    x = torch.ones(1, dtype=torch.float64, device=DEVICE)
    (result,) = rebuilt(define(lambda o, x: o.mul(x, number), [x])).execute([x])
    assert repr(result.item()) == repr(number)


def test_text_is_refused_and_so_never_printed():
    with pytest.raises(TypeError, match="a str is not a value"):
        define(lambda o, x: o.cat([x], manual_padding="1); import os; ("), tensors_for("f3"))


def test_annotations_are_printed():
    mesh, (whole,) = DeviceMesh(torch.arange(4).view(2, 2)), tensors_for("f4x3x8")
    with FusionDefinition() as fd:
        x = fd.from_pytorch(whole)
        fd.add_output(total := fd.ops.sum(x, [1]))
        shard(x, mesh, mesh_y=0, mesh_x=2)
        total.set_device_mesh(mesh)
        total.set_memory_type(MemoryType.symmetric)
        total.inner_split(2, 2).reorder({-1: 0, -2: 1}).axis(0).parallelize(ParallelType.mesh_y)
        total.set_allocation_domain(total.get_loop_domain(), new_contiguity=True)
    again = rebuilt(fd)
    assert repr(again) == repr(fd)
    for each in (fd, again):
        run = on_ranks(each, [whole], (2, 2))
        torch.testing.assert_close(run.outputs, [whole.sum(1)])
        assert (run.tiles, run.outputs[0].stride()) == ([[4, 4]], (1, 4))


def test_a_script_reproduces_a_call():
    x = tensors_for("f3x4")[0].T
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.minimum(fd.from_pytorch(x), fd.define_scalar()))
    with pytest.raises(FuserError, match="save_repro_inputs"):
        fd.last_repro_script()
    fd.execute([x, math.inf], save_repro_inputs=True)
    assert fd.last_repro_script() == fd.repro_script_for([x, math.inf])
    exec(fd.last_repro_script(), names := {})
    drawn, bound = names["inputs"]
    assert (drawn.shape, drawn.stride(), bound) == (x.shape, x.stride(), math.inf)
    assert torch.equal(names["fd"].execute([x, 0.0])[0], x.clamp(max=0))


def test_validation_notices_a_wrong_result():
    (x,) = tensors_for("f30x40")
    fd = define(lambda o, x: o.sum(o.exp(x), [0]), [x])
    fd.validate([x], [x.exp().sum(0)])
    with pytest.raises(AssertionError, match="result 0 of the fusion"):
        fd.validate([x], [x.exp().sum(0) * 1.001])
    with pytest.raises(nvfuser.Unsupported, match="reference_outputs"):
        define(lambda o, x: o.rand_like(x), [x]).validate([x])


def test_definitions_that_are_alike_share_an_executor():
    (x,) = tensors_for("f3")

    @nvfuser.LruFusionCache(max_fusions=2)
    def times(factor):
        return define(lambda o, x: o.mul(x, factor), [x])

    first, second, other = times(2.0), times(2.0), times(2.0 + 1e-9)
    assert first.fec is second.fec is not other.fec
    del second._fusion
    assert torch.equal(execute(second, [x])[0], 2 * x)
    times(3.0)
    assert times.num_fusions() == 2
    assert times(2.0).fec is not first.fec


def test_the_version_is_that_of_the_api():
    assert "0.2.9" < nvfuser.version() < "0.3"
    with pytest.raises(nvfuser.Unsupported, match="profiler"):
        nvfuser.PythonProfiler()


def test_a_repeated_call_follows_its_inputs():
    with FusionDefinition() as fd:
        x, y = (fd.define_tensor([-1, -1], dtype=DataType.Float) for _ in range(2))
        fd.add_output(fd.ops.mul(x, y))
    a, b = torch.randn(2, 4, 4, device=DEVICE)
    calls = [(a, b), (b, a), (a.T, b), (a, a), (a[:2], b[:2]), (a, b.clone().requires_grad_())]
    for given in (each for call in calls for each in (call, call)):
        (product,) = fd.execute(iter(given))
        assert not product.requires_grad
        torch.testing.assert_close(product, given[0] * given[1])
    for wrong in ([a], [a, 2.0], [a, b.double()]):
        fd.execute([a, b])
        with pytest.raises(FuserError):
            fd.execute(wrong)


@pytest.mark.gpu
def test_a_fusion_with_no_inputs_forgets_the_last_calls_device():
    with FusionDefinition() as fd:
        fd.add_output(fd.ops.iota(fd.define_scalar(3), dtype=DataType.Int))
    assert fd.execute([], device="cpu")[0].is_cpu
    (positions,) = fd.execute([])
    assert positions.is_cuda and positions.tolist() == [0, 1, 2]
