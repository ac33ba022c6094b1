"""Python's state: a compiled function reads and writes what eager does."""

import collections
import copy
import dataclasses
import enum
import functools
import gc
import io
import math
import random
import types
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations

import fuser_dist
from tests.ranks import DEVICE, assert_near

C = fuser_dist.compile
SCALE, SHARED = 2, None


def randn(*shape, **options):
    return torch.randn(*shape, dtype=torch.float64, device=DEVICE, **options)


def agree(story):
    """`story` takes `compile` or the identity, and returns all that it saw."""
    seen = []
    for wrap in (C, lambda f: f):
        torch.manual_seed(0)
        random.seed(0)
        seen.append(story(wrap))
    torch.testing.assert_close(*seen)


Order = enum.Enum("Order", "FIRST SECOND")


def test_a_class_holds_state():
    def story(wrap):
        class Counter(nn.Module):
            calls, mode, order = 0, "sin", Order.FIRST

            def forward(self, x):
                Counter.calls += 1
                return getattr(x, type(self).mode)() * Counter.calls + Counter.order.value

        module, seen = wrap(Counter()), []
        for changes in [{}, {}, {"mode": "cos"}, {"order": Order.SECOND}, {"calls": 0}]:
            for name, value in changes.items():
                setattr(Counter, name, value)
            seen += [module(randn(3)), Counter.calls]
        return seen

    agree(story)


def test_a_number_is_compiled_in_whatever_other_functions_were_given():
    x = randn(3)
    C(lambda x, factor: x * factor)(x, 0.25)
    compiled = C(lambda x, factor: x / factor)
    assert_near(compiled(x, 0.5), x * 2)
    assert len(compiled.explain(x, 0.5).compilation.sharded.problem.graph.inputs) == 1


def placed(module):
    return module.to(DEVICE, torch.float64)


def assign(self, x):
    self.ema = 0.5 * self.ema + x.mean(0)


def increment(self, x):
    self.ema += 1


def assign_data(self, x):
    self.ema.data = self.ema + x.mean(0)


def grow(self, x):
    self.ema = torch.cat([self.ema, x[0]])


@pytest.mark.parametrize("update", [assign, increment, assign_data, grow])
def test_a_stored_tensor(update):
    class Average(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("ema", randn(3))

        def forward(self, x):
            update(self, x)
            return x * self.ema.sum()

    def story(wrap):
        module = wrap(Average())
        return [(module(randn(2, 3)), module.ema.clone()) for _ in range(3)]

    agree(story)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.utils.spectral_norm(nn.Linear(3, 3)),
        lambda: parametrizations.spectral_norm(nn.Linear(3, 3)),
        lambda: parametrizations.weight_norm(nn.Linear(3, 3)),
        lambda: nn.BatchNorm1d(3),
        lambda: nn.BatchNorm1d(3, momentum=None),
        lambda: nn.LazyLinear(2),
        lambda: nn.LSTM(3, 2),
        lambda: nn.GRUCell(3, 2),
    ],
)
def test_training_a_layer_with_state(make):
    def story(wrap):
        module, seen = wrap(placed(make())), []
        for _ in range(3):
            out = module(randn(5, 3))
            out = out[0] if isinstance(out, tuple) else out
            out.sin().sum().backward()
            seen += [out.detach(), copy.deepcopy(module.state_dict())]
        assert not any(x.requires_grad for x in module.buffers())
        return seen, [x.grad for x in module.parameters()]

    agree(story)


def test_a_buffer_that_eager_does_not_save_may_change_before_backward():
    def story(wrap):
        x, shift = randn(3, requires_grad=True), randn(3)
        out = wrap(lambda x: (x + shift).sin() * 2)(x)
        shift += 1
        return torch.autograd.grad(out.sum(), x)

    agree(story)


def test_side_effects():
    def step(x, cache, state):
        cache["k"] = torch.cat([cache["k"], x * 2])
        state.position += 1
        return cache["k"].sum() * state.position

    def story(wrap):
        compiled, seen = wrap(step), []
        cache, state = {"k": randn(0)}, types.SimpleNamespace(position=0)
        for turn in range(6):
            if turn == 3:
                cache, state.position = {"k": randn(0)}, 0
            seen += [compiled(randn(2), cache, state), state.position, cache["k"]]
        return seen

    agree(story)


@pytest.mark.parametrize("make", [list, dict, types.SimpleNamespace, nn.Identity])
@pytest.mark.parametrize("order", [(True, False, True), (False, True, False)], ids=str)
def test_two_objects_that_become_one(make, order, monkeypatch):
    def function(x, own):
        if isinstance(own, list | dict):
            own.append(1) if make is list else own.update(seen=1)
            return x * len(SHARED)
        own.seen = 1
        return x * hasattr(SHARED, "seen")

    def story(wrap):
        compiled, seen = wrap(function), []
        for is_shared in order:
            monkeypatch.setitem(globals(), "SHARED", make())
            seen.append(compiled(randn(2), SHARED if is_shared else make()))
        return seen

    agree(story)


def test_a_deque_keeps_its_greatest_length():
    def function(x, recent):
        recent.append(1)
        return x * sum(recent)

    def story(wrap):
        queues = [collections.deque([3, 2], length) for length in (2, 3, None)]
        return [wrap(function)(randn(2), recent) for recent in queues * 3]

    agree(story)


@pytest.mark.parametrize("kind", [int, float])
@pytest.mark.parametrize(
    "question",
    [
        lambda v: 3 in v,
        lambda v: (3, 4) in [tuple(v)],
        lambda v: 3 in collections.deque(v),
        lambda v: 3 in [torch.tensor(v[0])],
        lambda v: ("a", 3) in {"a": v[0]}.items(),
        lambda v: v.count(3) + (v == [3, 4]) + (v[0] in {3, 7}),
        lambda v: math.pow(2, v[0] / 2 % 5) + (v[0] / 2 % 1 == 0.5) + (v[0] / 4 // 0.5),
        lambda v: {"3.0": 1, "5.0": 2}.get(f"{v[0]:.1f}", 0),
    ],
)
def test_pythons_arithmetic_on_numbers_that_change(question, kind):
    def story(wrap):
        function, x = wrap(lambda x, v: x + question(v)), randn(2)
        return [function(x, [*map(kind, v)]) for v in ([1, 2], [5, 6], [3, 4], [7, 3], [0, 4])]

    agree(story)


def test_hooks_come_and_go():
    def with_keywords(register):
        return functools.partial(register, with_kwargs=True)

    def story(wrap):
        model, seen, x = placed(nn.Sequential(nn.Linear(3, 3), nn.Tanh())), [], randn(2, 3)
        compiled = wrap(model)
        for register, hook in [
            (model[0].register_forward_hook, lambda _, given, out: seen.append(out)),
            (model[0].register_forward_hook, lambda _, given, out: out * 3),
            (compiled.register_forward_pre_hook, lambda _, given: given[0] + 1),
            (nn.modules.module.register_module_forward_hook, lambda _, given, out: out * 2),
            (nn.modules.module.register_module_forward_hook, lambda _, given, out: out - 2),
            (model[1].register_full_backward_hook, lambda _, g, __: (g[0] * 5,)),
            (model[1].register_full_backward_pre_hook, lambda _, g: (g[0] * 7,)),
            (model[1].register_forward_pre_hook, lambda _, *given: given[0][0] * len(given)),
            (with_keywords(model[1].register_forward_pre_hook), lambda _, x, k: ((-x[0],), k)),
            (with_keywords(model[0].register_forward_hook), lambda _, given, k, out: out + 4),
        ]:
            seen.append(compiled(x))
            with torch.no_grad():
                seen.append(compiled(x))
                with register(hook):
                    seen.append(compiled(x))
            with register(hook):
                seen.extend([compiled(x), compiled(x)])
                seen.append(torch.autograd.grad(seen[-1].sum(), model[0].weight))
        return seen

    agree(story)


def test_whatever_is_read_may_change(monkeypatch):
    @dataclasses.dataclass(slots=True)
    class Slotted:
        shift: torch.Tensor

    def story(wrap):
        config = types.ModuleType("config")
        config.power = 1

        class Model(nn.Module):
            factor = 1

            def helper(self, x, offset=0):
                return x * SCALE + offset

            def forward(self, x, slotted, array, optimizer):
                rate = optimizer.param_groups[0]["lr"]
                x = self.helper(x) ** config.power * self.factor + slotted.shift
                return x * rate + torch.from_numpy(array).to(x.device)

        x, slotted, array = randn(3), Slotted(randn(3)), np.ones(3)
        optimizer = torch.optim.SGD([randn(1, requires_grad=True)], 0.1)
        model = Model()
        compiled, seen = wrap(model), []
        monkeypatch.setitem(globals(), "SCALE", 2)
        for change in [
            lambda: None,
            lambda: setattr(Model, "factor", 3),
            lambda: setattr(model, "factor", 4),
            lambda: setattr(config, "power", 2),
            lambda: monkeypatch.setitem(globals(), "SCALE", 5),
            lambda: setattr(slotted, "shift", randn(3)),
            lambda: array.fill(7),
            lambda: optimizer.param_groups[0].update(lr=0.5),
            lambda: setattr(Model.helper, "__defaults__", (3,)),
            lambda: setattr(Model, "helper", lambda self, x: -x),
            lambda: setattr(model, "helper", torch.sin),
            lambda: setattr(model, "helper", torch.Tensor.cos),
            lambda: setattr(model, "helper", torch.Tensor.tanh),
            lambda: setattr(model, "forward", lambda x, *_: x * 9),
        ]:
            change()
            seen += [f(x, slotted, array, optimizer) for f in (compiled, wrap(model))]
        return seen

    agree(story)


USES = {
    "method": (lambda f: f, lambda self, x: self.used(x)),
    "static": (lambda f: staticmethod(lambda x: f(None, x)), lambda self, x: self.used(x)),
    "class": (classmethod, lambda self, x: self.used(x)),
    "property": (lambda f: property(lambda self: f(self, 2)), lambda self, x: x * self.used),
    "super": (lambda f: f, lambda self, x: super(type(self), self).used(x)),
    "__call__": (lambda f: f, lambda self, x: self(x)),
    "__getitem__": (lambda f: f, lambda self, x: self[x]),
    "forward": (lambda f: f, lambda self, x: self(x)),
}


@pytest.mark.parametrize("base", [object, nn.Module])
@pytest.mark.parametrize("use", USES)
def test_a_method_that_is_replaced_on_its_class(use, base):
    described, function = USES[use]
    name = use if use in ("__call__", "__getitem__", "forward") else "used"

    def story(wrap):
        kind = type("Base", (nn.Module if use == "forward" else base,), {})
        owner, compiled, seen = type("Derived", (kind,), {})(), wrap(function), []
        for method in (lambda _, x: x + 1, lambda _, x: x * 5, lambda _, x: -x):
            setattr(kind, name, described(method))
            seen.append(compiled(owner, randn(2)))
        return seen

    agree(story)


def test_pythons_randomness():
    def function(x):
        for _ in range(random.randint(1, 4)):
            x = x * 2 + random.random()
        return x + np.random.rand()

    def story(wrap):
        np.random.seed(0)
        compiled = wrap(function)
        return [compiled(randn(2)) for _ in range(6)], random.random(), np.random.rand()

    agree(story)


def test_a_seed_set_inside():
    @C
    def function(x, seed):
        torch.manual_seed(seed)
        return x + torch.rand_like(x)

    x = randn(4)
    assert torch.equal(function(x, 1), function(x, 1))
    assert not torch.equal(function(x, 1), function(x, 2))
    assert torch.initial_seed() == 2


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.AdamW])
def test_a_whole_training_step(kind):
    def story(wrap):
        model = placed(nn.Linear(3, 2))
        optimizer = kind(model.parameters(), 0.1)

        @wrap
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().sum()
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            return loss.detach(), norm

        seen = [step(randn(4, 3)) for _ in range(3)]
        wrap(lambda: model.bias.requires_grad_(False))()
        return seen, model.state_dict(), model.bias.requires_grad

    agree(story)


def test_a_mode_that_is_switched_for_good():
    def function(x):
        y = x * 2
        torch.set_grad_enabled(False)
        return y, x * 3

    with torch.enable_grad():
        results = C(function)(randn(2, requires_grad=True))
        assert not torch.is_grad_enabled()
    assert [x.requires_grad for x in results] == [True, False]


def test_gradients_taken_inside():
    def function(x):
        y = x.sin()
        y.register_hook(lambda g: g * 3)
        (g,) = torch.autograd.grad(y.square().sum(), x)
        leaf = torch.ones_like(x, requires_grad=True)
        (leaf * g).sum().backward()
        return g, leaf.grad

    agree(lambda wrap: wrap(function)(randn(3, requires_grad=True)))


def test_forward_mode_is_refused():
    compiled, x = C(lambda x: x * x), randn(3)
    compiled(x)
    with forward_ad.dual_level(), pytest.raises(fuser_dist.Unsupported, match="forward-mode"):
        compiled(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.parametrize(
    "ask",
    [
        lambda y, loss: torch.autograd.grad(loss + y.sum(), y),
        lambda y, loss: (loss + y.sum()).backward(inputs=[loss, y]),
        lambda y, loss: torch.autograd.grad(loss, y, allow_unused=True),
        lambda y, loss: (y.retain_grad(), loss.backward()),
        lambda y, loss: (y.register_hook(torch.neg), loss.backward()),
    ],
)
def test_the_gradient_of_one_result_through_another_is_refused(ask):
    compiled, x = C(lambda x: (y := x * 2, y.square().sum())), randn(3, requires_grad=True)
    with pytest.raises(fuser_dist.Unsupported, match="another"):
        ask(*compiled(x))
    y, loss = compiled(x)
    assert_near(torch.autograd.grad(loss + y.sum(), x)[0], 8 * x.detach() + 2)


def test_a_refusal_cannot_be_swallowed():
    def guarded(x):
        try:
            print(end="")
            return too_large(x)
        except Exception:
            return torch.zeros(())

    def too_large(x):
        return (x.expand(2**25, 2**25) * 2).sum()

    with pytest.raises(fuser_dist.Unsupported, match=r"2\^48"):
        C(guarded)(randn(1))


def test_a_handler_sees_only_eagers_errors():
    def function(x, other):
        try:
            return x[x > 0].mean() + (x @ other)
        except RuntimeError:
            return torch.zeros(())

    def story(wrap):
        compiled = wrap(function)
        return [compiled(randn(9), randn(size)) for size in (9, 4, 9)]

    agree(story)


def test_bad_input_gives_eagers_error_and_spoils_nothing():
    def function(x, y):
        if x.ndim != 2:
            raise ValueError("not a matrix")
        return x @ y

    compiled, x = C(function), randn(2, 2)
    with pytest.raises(ValueError, match="not a matrix"):
        compiled(x[0], x)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(x, randn(3, 3))
    assert_near(compiled(x, x), x @ x)
    assert isinstance(compiled.explain(x, x), fuser_dist.explain.Explanation)
    assert len(compiled._history.trail) == 1


class Configured(nn.Sequential):
    def __init_subclass__(cls, registered_as):
        raise AssertionError(registered_as)

    def __init__(self):
        super().__init__(nn.Linear(3, 3), nn.Dropout(0.5), nn.Tanh())
        self.config, self.note = {"width": 3}, "first"

    def get_extra_state(self):
        return self.note

    def set_extra_state(self, note):
        self.note = note

    def twice(self, x):
        return self(self.forward(x))


def test_a_compiled_module_is_its_original(compilations):
    model, x = placed(Configured()), randn(2, 3)
    compiled, loaded = C(model), []
    assert isinstance(compiled, Configured)
    assert compiled.config is model.config
    assert repr(compiled) == repr(model)
    compiled[1].p = 0
    compiled.note = "second"
    assert model.note == "second"
    assert_near(compiled.twice(x), model.twice(x).detach())
    assert len(compilations) >= 1
    del compiled[2]
    assert len(model) == 2
    assert_near(compiled(x), model[0](x).detach())
    model.register_load_state_dict_post_hook(lambda *_: loaded.append(1))
    compiled.load_state_dict(compiled.state_dict() | {"_extra_state": "third"})
    assert (model.note, loaded) == ("third", [1])
    dropout = C(nn.Dropout(0.5))
    dropout(x)
    dropout.p = 0
    assert torch.equal(dropout(x), x)


def test_a_compiled_module_may_be_parametrized_or_a_child():
    def story(wrap):
        layer, x = wrap(placed(nn.Linear(3, 3))), randn(2, 3)
        model = wrap(nn.Sequential(layer, nn.Tanh(), layer))
        seen = [layer(x), model(x)]
        nn.utils.parametrize.register_parametrization(layer, "weight", nn.Tanh())
        return [*seen, layer(x), model(x), layer.weight, model.state_dict()]

    agree(story)


def test_a_module_saved_whole_by_the_first_release():
    path = Path(__file__).parent / "stored" / "compiled_module.pt"
    loaded = torch.load(path, weights_only=False)
    x = torch.randn(2, 3)
    assert list(loaded.state_dict()) == ["0.weight", "0.bias"]
    assert_near(loaded(x), F.linear(x, *loaded.parameters()).tanh().detach())
    torch.save(loaded, saved := io.BytesIO())
    saved.seek(0)
    assert torch.equal(torch.load(saved, weights_only=False)(x), loaded(x))


def test_a_method():
    class Model(nn.Module):
        def __init__(self, scale):
            super().__init__()
            self.scale = nn.Parameter(randn(3) * scale)

        @C
        def forward(self, x):
            return x * self.scale

    x = randn(3)
    for model in (Model(1), Model(2)):
        expected = (x * model.scale).detach()
        for function in (model, C(model), C(model.forward), C(lambda x: model(x))):  # noqa: B023
            assert_near(function(x), expected)
        assert "mul" in str(model.forward.explain(x))


def test_first_calls_from_several_threads():
    model = placed(nn.Sequential(nn.Linear(3, 5), nn.GELU(), nn.LayerNorm(5)))
    compiled, inputs = C(model), [randn(1 + index % 3, 3) for index in range(12)]
    with ThreadPoolExecutor(4) as pool:
        for result, x in zip(list(pool.map(compiled, inputs)), inputs, strict=True):
            assert_near(result, model(x).detach())


def test_a_dict_with_its_own_get():
    class Registry(dict):
        def get(self, key):
            return self[key]

    registry = Registry(activation=torch.sin)
    agree(lambda wrap: wrap(lambda x: registry.get("activation")(x))(randn(3)))


def test_a_deleted_model_is_freed():
    model = placed(nn.Linear(3, 3))
    model.optimizer = torch.optim.SGD(model.parameters(), 0.1)
    compiled = C(model)
    compiled(randn(2, 3)).sum().backward()
    compiled.explain(randn(2, 3))
    weight = weakref.ref(model.weight)
    del model, compiled
    gc.collect()
    assert weight() is None


def test_interpolation_and_bags():
    def story(wrap):
        bag, x = placed(nn.EmbeddingBag(9, 3)), randn(1, 2, 3, 3, requires_grad=True)
        out = wrap(bag)(torch.randint(9, (4, 2), device=DEVICE))
        larger = wrap(lambda x: F.interpolate(x, scale_factor=2))(x)
        (out.sin().sum() + larger.sin().sum()).backward()
        return out, larger, bag.weight.grad, x.grad

    agree(story)
