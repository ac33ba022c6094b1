"""`grouped_mm`, alone and with its experts, rows, columns or sum sharded."""

import itertools

import pytest
import torch
from fuser_dist.multidevice import DeviceMesh

from fuser_dist import DataType, FuserError
from tests.nvfuser.definitions import define, on_ranks, results_of, shard, tensors_for
from tests.ranks import DEVICE, S, assert_near, check

STOPS = [3, 3, 10, 16]
FORMS = {"rows": ("f16x8", "f4x8x24"), "sum": ("f8x16", "f16x24"), "columns": ("f4x8x24", "f24x16")}


def by_loop(a, b, stops=STOPS):
    spans = [slice(*pair) for pair in itertools.pairwise([0, *stops])]
    if b.ndim == 3:
        return torch.cat([a[span] @ each for span, each in zip(spans, b, strict=True)])
    if a.ndim == 3:
        return torch.cat([each @ b[:, span] for span, each in zip(spans, a, strict=True)], 1)
    return torch.stack([a[:, span] @ b[span] for span in spans])


def offsets(stops=STOPS):
    return torch.tensor(stops, dtype=torch.int32, device=DEVICE)


def product(o, *given):
    return o.grouped_mm(*given)


@pytest.mark.parametrize("form", FORMS)
def test_on_one_device(form):
    a, b = tensors_for(*FORMS[form], dtype=torch.bfloat16)
    assert_near(results_of(product, a, b, offsets())[0], by_loop(a.double(), b.double()))
    define(product, [a, b, offsets()]).validate([a, b, offsets()])


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("left", [None, 0, -1])
@pytest.mark.parametrize("right", [None, 0, -1])
@pytest.mark.parametrize("form", FORMS)
def test_any_dimension_may_be_sharded(form, left, right):
    tensors = [*tensors_for(*FORMS[form]), offsets()]
    fd = define(product, tensors)
    for view, dim in zip(fd.fusion.inputs(), (left, right, None), strict=True):
        shard(view, DeviceMesh(range(4)), **{} if dim is None else {"mesh_x": dim % view.ndim})
    assert_near(on_ranks(fd, tensors, (4,)).outputs[0], by_loop(*tensors[:2]))


@pytest.mark.parametrize(
    ("tokens", "experts", "collectives"),
    [
        ({}, {"mesh_x": 0}, ["AllReduce"]),
        ({"mesh_x": 0}, {"mesh_x": 0}, ["AllGather", "ReduceScatter"]),
        ({"mesh_y": 0}, {"mesh_x": 0}, ["AllReduce"]),
        ({}, {"mesh_x": 2}, []),
        ({"mesh_x": 1}, {"mesh_x": 1}, ["AllReduce"]),
    ],
)
def test_the_experts_stay_where_they_are(tokens, experts, collectives):
    tensors = [*tensors_for("f16x64", "f4x64x96"), offsets()]
    fd, mesh = define(product, tensors), DeviceMesh(torch.arange(4).view(2, 2))
    for view, dims in zip(fd.fusion.inputs(), (tokens, experts, {}), strict=True):
        shard(view, mesh, **dims)
    run = on_ranks(fd, tensors, (2, 2))
    assert_near(run.outputs[0], by_loop(*tensors[:2]))
    assert run.collectives == collectives


def test_rows_past_the_last_group_are_zeros_and_bad_offsets_are_refused():
    a, b = tensors_for(*FORMS["rows"])
    (result,) = results_of(product, a, b, offsets([1, 2, 3, 9]))
    assert_near(result, torch.cat([by_loop(a, b, [1, 2, 3, 9]), a.new_zeros(7, 24)]))
    for stops in ([5, 4, 9, 16], [1, 2, 3, 17]):
        with pytest.raises(FuserError, match="must ascend from 0 to at most 16"):
            results_of(product, a, b, offsets(stops))
    with pytest.raises(FuserError, match="no product of 2 groups"):
        results_of(product, a, b, offsets([1, 16]))


@pytest.mark.parametrize(
    ("form", "scales"), [("rows", ("p16x1", "p4x1x24")), ("sum", ("p4x8x1", "p4x1x24"))]
)
def test_with_scales(form, scales):
    a, b = (x.to(torch.float8_e4m3fn) for x in tensors_for(*FORMS[form]))
    left, right = tensors_for(*scales)
    (result,) = results_of(
        lambda o, *given: o.grouped_mm(*given, dtype=DataType.Float)[0],
        *(a, b, offsets(), left, right),
    )
    if form == "sum":
        assert_near(result, by_loop(a.float(), b.float()) * left * right)
    else:
        assert_near(result, by_loop(a.float() * left, b.float() * right))


@pytest.mark.skipif(not hasattr(torch.nn.functional, "grouped_mm"), reason="needs a newer torch")
@pytest.mark.parametrize("form", FORMS)
def test_torchs_op_is_compiled_with_its_gradients(form):
    a, b = (x.cpu().requires_grad_() for x in tensors_for(*FORMS[form], dtype=torch.bfloat16))
    result = check(
        lambda a, b, stops: torch.nn.functional.grouped_mm(a, b, offs=stops),
        [a, b, offsets().cpu()],
        [[S(0)], [S(0)], None],
        (3,),
        wide=False,
    )
    assert all("grouped_product" in str(list(each.lines())) for each in result.explanation.passes)
