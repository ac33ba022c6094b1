"""`compile` on one device: what training code does, and what it is refused."""

import copy
import gc
import itertools
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import fuser_dist
from fuser_dist.frontend import trace
from fuser_dist.frontend.traces import _traces
from fuser_dist.runtime import calling
from fuser_dist.runtime.graphs import Graph
from tests.ranks import DEVICE, assert_near, pairs
from tests.test_triangle import update


@pytest.fixture
def layer():
    """Ours, and eager's with the same weights."""
    module = update().to(DEVICE)
    return fuser_dist.compile(copy.deepcopy(module)), module


@pytest.fixture
def arguments():
    z, mask = pairs(5, 8)
    return z.detach().to(DEVICE).requires_grad_(), mask.to(DEVICE)


def randn(*shape, **options):
    return torch.randn(*shape, dtype=torch.float64, device=DEVICE, **options)


def assert_same_gradients(ours, eager, tolerance=None):
    for a, b in zip(ours.parameters(), eager.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None)
        if b.grad is not None:
            assert a.grad.dtype == a.dtype
            assert_near(a.grad, b.grad, tolerance)


def test_accumulation_retained_graphs_and_an_optimizer(layer, arguments):
    for module in layer:
        optimizer = torch.optim.Adam(module.parameters(), 0.01)
        for _ in range(3):
            optimizer.zero_grad()
            loss = module(*arguments).square().sum()
            loss.backward(retain_graph=True)
            loss.backward()
            optimizer.step()
    assert_same_gradients(*layer, 1e-8)


def test_a_second_backward_needs_a_retained_graph(layer, arguments):
    loss = layer[0](*arguments).sum()
    loss.backward()
    with pytest.raises(RuntimeError, match="second time"):
        loss.backward()


def test_frozen_weights(layer, arguments):
    for module in layer:
        module(*arguments)
        module.p_in.requires_grad_(False)
        module(*arguments).sum().backward()
    assert_same_gradients(*layer)


def test_recycling_under_autocast_with_a_transposed_input():
    module = update(32, dtype=torch.float32).to(DEVICE)
    ours, z = copy.deepcopy(module), torch.randn(1, 16, 16, 32, device=DEVICE).transpose(1, 2)
    compiled = fuser_dist.compile(ours)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        with torch.no_grad():
            compiled(z), compiled(z)
        out = compiled(z)
        assert out.dtype == module(z).dtype
    out.sum().backward()
    module(z).sum().backward()
    assert_same_gradients(ours, module, 4e-2)


@pytest.mark.parametrize("outer", [False, True])
def test_modes_that_are_switched_inside(outer):
    def function(x):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=not outer), torch.no_grad():
            fixed = x @ x
            with torch.enable_grad():
                trained = x @ x
        return fixed, trained, x @ x

    x = torch.randn(8, 8, device=DEVICE, requires_grad=True)
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=outer, cache_enabled=False):
        results = list(zip(fuser_dist.compile(function)(x), function(x), strict=True))
    for ours, theirs in results:
        assert (ours.dtype, ours.requires_grad) == (theirs.dtype, theirs.requires_grad)
        assert_near(ours, theirs.detach())


def test_an_unused_output_may_be_infinite():
    x = torch.tensor([0.0, 2.0], device=DEVICE, requires_grad=True)
    fuser_dist.compile(lambda x: (x * 3, x.log()))(x)[0].sum().backward()
    assert x.grad.tolist() == [3, 3]


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_outside_repeat_the_dropout_mask(reentrant):
    x = randn(40, 9, requires_grad=True)
    out = checkpoint(fuser_dist.compile(lambda x: F.dropout(x * x)), x, use_reentrant=reentrant)
    out.sum().backward()
    assert_near(x.grad, (4 * x * (out != 0)).detach())


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpoints_inside(reentrant):
    x = randn(5, requires_grad=True)
    fuser_dist.compile(lambda x: checkpoint(torch.sin, x, use_reentrant=reentrant))(
        x
    ).sum().backward()
    assert_near(x.grad, x.detach().cos())


def test_train_and_eval():
    compiled, x = fuser_dist.compile(nn.Sequential(nn.Dropout(0.25))), randn(100, 100)
    first = compiled(x)
    assert 0.23 < (first == 0).double().mean() < 0.27
    assert not torch.equal(first, compiled(x))
    assert torch.equal(compiled.eval()(x), x)


def test_running_statistics_are_updated():
    eager, x = nn.BatchNorm1d(3).to(DEVICE, torch.float64), randn(7, 3)
    ours = fuser_dist.compile(copy.deepcopy(eager))
    assert_near(ours(x).detach(), eager(x).detach())
    torch.testing.assert_close(ours.state_dict(), eager.state_dict())


def test_saved_tensors_may_be_moved(layer, arguments):
    for module in layer:
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: x.cpu().contiguous(), lambda x: x.to(DEVICE)
        ):
            module(*arguments).sum().backward()
    assert_same_gradients(*layer)


def test_inference_mode(layer, arguments):
    with torch.inference_mode():
        assert_near(layer[0](*arguments), layer[1](*arguments))


def test_double_backward_is_refused(layer, arguments):
    with pytest.raises(fuser_dist.Unsupported, match="twice"):
        torch.autograd.grad(layer[0](*arguments).sum(), arguments[0], create_graph=True)


def test_batched_gradients_are_refused():
    x = randn(5, requires_grad=True)
    with pytest.raises(fuser_dist.Unsupported, match="one gradient at a time"):
        torch.autograd.grad(fuser_dist.compile(torch.sin)(x), x, randn(2, 5), is_grads_batched=True)


def test_a_sparse_gradient_may_arrive():
    x, rows = randn(5, 3, requires_grad=True), torch.tensor([1, 1, 3], device=DEVICE)
    F.embedding(rows, fuser_dist.compile(torch.sin)(x), sparse=True).sum().backward()
    assert_near(x.grad, *torch.autograd.grad(x.sin()[rows].sum(), x))


def test_dropped_traces_are_freed_and_made_again():
    def scaled(x, factor):
        return x * (factor + 1)

    def graphs_alive():
        calling.forget_shapes()
        return sum(type(each) is Graph for each in gc.get_objects())

    functions, x = [scaled, lambda x, factor: x / factor], randn(5)
    before = graphs_alive()
    for _ in range(2):
        for function, factor in itertools.product(functions, (0.5, 1.5, 2.5)):
            assert_near(fuser_dist.compile(function)(x, factor), function(x, factor))
        assert graphs_alive() == before


def test_an_argument_updated_in_place_keeps_its_gradient():
    def function(x):
        return x.mul_(x.sigmoid()).sum()

    x = randn(6, requires_grad=True)
    ours, eager = x * 1, x * x.sigmoid()
    (fuser_dist.compile(function)(ours) + ours.square().sum()).backward()
    assert_near(ours.detach(), eager.detach())
    assert_near(x.grad, torch.autograd.grad(eager.sum() + eager.square().sum(), x)[0])


def test_overlapping_arguments_may_be_updated():
    def function(a, b):
        return a.add_(1) + b

    ours = randn(6)
    eager = ours.clone()
    compiled = fuser_dist.compile(function)
    compiled(randn(4), randn(4))
    assert_near(compiled(ours[:4], ours[2:]), function(eager[:4], eager[2:]))
    assert_near(ours, eager)


def test_a_result_never_shares_memory_with_an_argument():
    x = randn(3, 3)
    before = x.clone()
    for function in (lambda x: x, lambda x: x.T, lambda x: {"row": x[0]}["row"], torch.detach):
        result = fuser_dist.compile(function)(x)
        assert_near(result, function(before))
        result.zero_()
        assert torch.equal(x, before)


def test_structures_keywords_and_closures():
    scale, settings = randn(3), {"shift": 1}

    @fuser_dist.compile
    def function(parts, *, power):
        return {"sum": (parts[0] + parts[1]["b"]) ** power * scale + settings["shift"], "n": 3}

    a = randn(3)
    for power, shift in ((2, 1), (3, 1), (3, 5)):
        settings["shift"], scale = shift, randn(3)
        result = function([a, {"b": a}], power=power)
        assert_near(result["sum"], (2 * a) ** power * scale + shift)
        assert result["n"] == 3


def test_a_compiled_function_may_call_another(layer, arguments):
    outer = fuser_dist.compile(lambda z, mask: layer[0](z, mask) + z)
    assert_near(outer(*arguments).detach(), (layer[1](*arguments) + arguments[0]).detach())


def test_like_modules_share_a_compilation_and_a_warm_call_needs_none(arguments, compilations):
    for module in (update().to(DEVICE), update().to(DEVICE)):
        compiled = fuser_dist.compile(module)
        for _ in range(2):
            module.p_in.weight = nn.Parameter(torch.randn_like(module.p_in.weight))
            assert_near(compiled(*arguments).detach(), module(*arguments).detach())
    assert len(compilations) == 1


def test_a_compiled_module_can_be_copied_and_saved(layer, arguments):
    ours, eager = layer
    assert ours.state_dict().keys() == eager.state_dict().keys()
    for twin in (copy.deepcopy(ours), pickle.loads(pickle.dumps(ours))):
        twin.p_out.weight.data *= 2
        assert_near(twin(*arguments).detach(), 2 * ours(*arguments).detach())


def test_an_unknown_op_is_left_to_aten_and_explain_says_so():
    text = str(fuser_dist.compile(lambda x: x.cumprod(0) + 1).explain(randn(4)))
    assert "ExprEval" in text
    assert "cumprod" in text


def test_conjugate_and_empty_arguments():
    x = torch.randn(4, dtype=torch.complex64, device=DEVICE).conj()
    torch.testing.assert_close(fuser_dist.compile(lambda x: x * 2)(x), x * 2)
    assert fuser_dist.compile(lambda x: x.sum(0) + 1)(randn(0, 2)).tolist() == [1, 1]


@pytest.mark.parametrize(
    "options", [{"strategy": "rings"}, {"memory_limit": "1GB"}, {"memory_limit": 0}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fuser_dist.compile(torch.sin, **options)


def test_a_size_past_the_limit_is_refused():
    with pytest.raises(fuser_dist.Unsupported, match=r"2\^48"):
        fuser_dist.compile(lambda x: (x.expand(2**25, 2**25) * 2).sum())(randn(1))


def test_dumps(layer, arguments, monkeypatch, tmp_path, compilations):
    monkeypatch.setenv("FUSER_DUMP", "all")
    monkeypatch.setenv("FUSER_DUMP_DIR", str(tmp_path))
    layer[0](*arguments)
    text = (tmp_path / "rank0.txt").read_text()
    for expected in ("local [1, 5, 5, 8]: given", "triangle.py:", "program backward", "__global__"):
        assert expected in text


@pytest.mark.gpu
def test_a_warm_step_never_waits_for_the_device(layer, arguments):
    compiled, eager = layer
    compiled(*arguments).sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = compiled(*arguments)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_near(out, eager(*arguments))


def test_cublas_gets_aligned_extents_at_an_odd_length(layer, arguments, monkeypatch):
    def tight(x):
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device).copy_(x)

    def bmm(*matrices, out, real=torch.bmm):
        inner.extend(x.shape[x.stride().index(1)] for x in (*matrices, out))
        return real(*matrices, out=out)

    def empty(*shape, real=torch.empty, **options):
        made = real(*shape, **options)
        return made.fill_(torch.nan) if made.is_floating_point() else made

    inner, (ours, eager) = [], layer
    eager(*arguments).sum().backward()
    ours(*arguments)
    monkeypatch.setattr(torch, "bmm", bmm)
    monkeypatch.setattr(torch, "empty", empty)
    with torch.autograd.graph.saved_tensors_hooks(tight, lambda x: x):
        loss = ours(*arguments).sum()
    loss.backward()
    assert inner == [6] * 9
    assert_same_gradients(ours, eager)


def test_new_shapes_leave_a_bounded_number_of_results_in_torchs_own_cache(monkeypatch):
    monkeypatch.setattr(trace, "MOST_FAKE_RESULTS", 5)
    compiled = fuser_dist.compile(lambda x: F.layer_norm(x, x.shape[-1:]) @ x.T)
    for rows in range(2, 6):
        x = torch.randn(rows, 4, device=DEVICE)
        assert_near(compiled(x), F.layer_norm(x, (4,)) @ x.T)
    assert len(FakeTensorMode.cache) == 5


def test_a_dispatch_mode_sees_only_what_runs_and_costs_one_trace():
    compiled, traces = fuser_dist.compile(lambda x, w: F.conv1d(x, w).sin()), []
    x, weight = (torch.randn(shape, device=DEVICE) for shape in [(2, 3, 9), (4, 3, 2)])
    for _ in range(3):
        with FlopCounterMode(display=False) as counter:
            result = compiled(x, weight)
        assert counter.get_total_flops() == 2 * result.numel() * weight[0].numel()
        traces.append(sum(each.count for each in _traces.values()))
    assert traces == traces[:1] * 3
    assert_near(result, F.conv1d(x, weight).sin(), 1e-2)
