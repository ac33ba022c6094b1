"""nvFuser's API on one device."""

import pytest
import torch
import torch.nn.functional as F
from fuser_dist.pytorch_utils import torch_dtype_to_nvfuser_dtype

import fuser_dist as nvfuser
from fuser_dist import DataType, FusionDefinition
from tests.ranks import DEVICE
from tests.samples import arguments_for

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
}


def define(function, tensors):
    with FusionDefinition() as fd:
        views = [
            fd.define_tensor([-1] * x.ndim, dtype=torch_dtype_to_nvfuser_dtype(x.dtype))
            for x in tensors
        ]
        fd.add_output(function(fd.ops, *views))
    return fd


@pytest.mark.parametrize("name", CASES)
def test_ops(name):
    function, expected, *kinds = CASES[name]
    tensors = [x.to(DEVICE) for x in arguments_for(kinds, torch.float32, trained=False)]
    fd = define(function, tensors)
    (result,), (view,) = fd.execute(tensors), fd.fusion.outputs()
    torch.testing.assert_close(result, expected(*tensors))
    assert (view.dtype().value, view.ndim) == (result.dtype, result.ndim)


def test_half_types_give_float_but_for_products():
    x = torch.randn(4, 4, device=DEVICE).bfloat16()
    torch.testing.assert_close(
        define(lambda o, x: o.mul(x, x), [x]).execute([x])[0], x.float() ** 2
    )
    torch.testing.assert_close(define(lambda o, x: o.matmul(x, x), [x]).execute([x])[0], x @ x)


def test_scalar_inputs_and_new_sizes():
    with FusionDefinition() as fd:
        x, scale = (
            fd.define_tensor([-1, 2], contiguity=True),
            fd.define_scalar(None, DataType.Double),
        )
        fd.add_output(fd.ops.mul(fd.ops.add(x, fd.define_scalar(1)), scale))
    for rows, factor in ((3, 2.0), (5, 0.5)):
        ones = torch.ones(rows, 2, device=DEVICE)
        torch.testing.assert_close(fd.execute([ones, factor])[0], 2 * factor * ones)
    with pytest.raises(nvfuser.FuserError, match=r"declared as .*\[-1, 2\]"):
        fd.execute([torch.ones(2, 3, device=DEVICE), 1.0])


def test_an_outputs_stride_order():
    x = torch.randn(2, 3, 4, device=DEVICE)
    (result,) = define(lambda o, x: o.stride_order(x, [0, 2, 1]), [x]).execute([x])
    assert result.stride() == (1, 8, 2)
    assert torch.equal(result, x)


def test_uniform():
    (drawn,) = define(lambda o: o.uniform(2.0, 4.0, [100, 100]), []).execute([])
    assert 2 <= drawn.min() < drawn.max() <= 4
    assert drawn.mean().item() == pytest.approx(3, abs=0.03)


def test_what_is_not_covered_raises():
    with pytest.raises(AttributeError, match="sdpfa_fwd is not supported"):
        FusionDefinition().ops.sdpfa_fwd()
