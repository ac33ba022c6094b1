"""What shares memory in eager: gradients that are passed on, results, `data` and strides."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils import _pytree as pytree

from host_ir import Evaluator
from tests.test_state import C, agree, randn


def add_and_norm(x, residual, weight):
    total = x + residual
    return total, F.layer_norm(total, [4], weight)


SUMS = {
    "both terms of a sum": add_and_norm,
    "a residual": lambda x, residual, weight: [x * weight + residual],
    "straight through": lambda x, y, weight: [x + (x.round() - x).detach()],
    "straight through, and not": lambda x, y, weight: [x + (y - x).detach(), x * y],
    "straight through, and more": lambda x, y, weight: [x + (y - x).detach(), y * weight],
    "a chain": lambda x, y, weight: [((x + weight) + y).sin()],
    "nothing but sums": lambda x, y, weight: [x + y],
    "equal by chance": lambda x, y, weight: [(x * weight + y * weight).sin()],
    "times one": lambda x, y, weight: [(x * 1.0 + y).sin()],
    "a term twice": lambda x, y, weight: [(x + x + y).sin()],
    "a term with another use": lambda x, y, weight: [x + y * weight, x.sin()],
    "a scaled term": lambda x, y, weight: [torch.add(x, y, alpha=2) * weight],
    "an unused result": lambda x, y, weight: [x * weight, y + weight],
}


def leaves():
    return [randn(*shape, requires_grad=True) for shape in [(3, 4), (3, 4), (4,)]]


@pytest.mark.parametrize("name", SUMS)
def test_gradients_share_memory_only_where_eagers_do(name):
    def shared(function):
        given = leaves()
        results = function(*given)
        cotangents = list(map(torch.ones_like, results))
        found = [*cotangents, *torch.autograd.grad(results, given, cotangents, allow_unused=True)]
        addresses = [(i, x.data_ptr()) for i, x in enumerate(found) if x is not None]
        return {(i, j) for i, a in addresses for j, b in addresses if i < j and a == b}

    ours, eagers = shared(C(SUMS[name])), shared(SUMS[name])
    assert ours <= eagers
    are_passed_on = "both terms of a sum", "a residual", "a chain", "straight through"
    assert ours == eagers or name not in are_passed_on


@pytest.mark.parametrize("name", SUMS)
def test_gradients_accumulate_apart(name):
    def story(wrap):
        function, given = wrap(SUMS[name]), leaves()
        for count in (2, 1, 2):
            sum(x.cos().sum() for x in function(*given)[:count]).backward()
            given[0].grad.mul_(0.5)
        return [x.grad for x in given]

    agree(story)


def test_a_result_may_be_written_to_if_only_an_unused_one_needs_it():
    def story(wrap):
        x = randn(5, requires_grad=True)
        hidden, _ = wrap(lambda x: (y := x.sin() * 2, y.norm()))(x)
        return torch.autograd.grad(hidden.add_(1).square().sum(), x)

    agree(story)


def centred_and_then_moved(x, centre):
    y = (x - centre).tanh()
    centre.data.mul_(0.5).add_(x.data)
    return y


def centred_and_then_replaced(x, centre):
    y = (x - centre).tanh()
    centre.data = x.detach() * 2
    return y


def doubled_after_its_use(x, weight):
    y = (x * weight).sin()
    x.data.mul_(2)
    return y


def masked_before_its_use(x, weight):
    y = x * weight
    y.data.masked_fill_(x > 0, -3)
    return y.softmax(0) * x


def clamped_after_its_use(x, weight):
    y = x * weight
    weight.data.clamp_(-0.5, 0.5)
    return y


def doubled_result(x, weight):
    y = (x * weight).exp()
    y.data.mul_(2)
    return y


def stepped(x, weight):
    weight.data.mul_(0.9)
    weight.data.add_(x.data, alpha=0.1)
    return x.sin()


HIDDEN_WRITES = [centred_and_then_moved, centred_and_then_replaced, masked_before_its_use]
HIDDEN_WRITES += [clamped_after_its_use, doubled_after_its_use, doubled_result, stepped]


@pytest.mark.parametrize("function", HIDDEN_WRITES)
def test_autograd_does_not_see_a_write_to_data(function):
    def story(wrap):
        compiled, given = wrap(function), [randn(5, requires_grad=True) for _ in range(2)]
        for _ in range(3):
            (given[1].square() + compiled(*given)).sum().backward()
        return given, [x.grad for x in given]

    agree(story)


def test_data_is_replaced_in_inference_mode():
    @torch.inference_mode()
    def story(wrap):
        x, centre = randn(5), randn(5)
        return wrap(centred_and_then_replaced)(x, centre), centre

    agree(story)


def test_a_row_of_a_weight_is_updated_without_gradients():
    @torch.no_grad()
    def story(wrap):
        weight, update = randn(3, 4, requires_grad=True), wrap(lambda x: x.add_(1))
        for row in [weight[0]] * 2 + [weight[1]]:
            update(row)
        return weight

    agree(story)


def test_a_contiguous_clone_is_kept():
    def story(wrap):
        x, weight = randn(5), randn(5, requires_grad=True)
        y = wrap(lambda x, w: x.clone(memory_format=torch.contiguous_format) * w)(x, weight)
        x.zero_()
        return torch.autograd.grad(y.sum(), weight)

    agree(story)


STRIDED = {
    "of an argument": lambda x: x.as_strided((2, 2), (2, 1)) * 1,
    "turned": lambda x: x.as_strided((2, 3), (1, 2)).sin(),
    "overlapping": lambda x: x.as_strided((4, 3), (1, 2)).sin(),
    "at an offset in its storage": lambda x: x.as_strided((2, 2), (2, 1), 5) * 1,
    "past its end": lambda x: x[:2].as_strided((3, 2), (2, 1)) * 1,
    "past the argument's end": lambda x: x.as_strided((10,), (1,)) * 1,
    "of another dtype": lambda x: torch.complex(x, x + 9).imag.as_strided((3,), (2,)) * 1,
    "of a part": lambda x: torch.cat([x, y := x + 1]).sum() * y.as_strided((2, 2), (3, 1), 1),
}


@pytest.mark.parametrize("name", STRIDED)
def test_as_strided_counts_from_where_eager_does(name):
    def story(wrap):
        memory, function = randn(16, requires_grad="past" not in name), wrap(STRIDED[name])
        results = [function(memory[start : start + 8]) for start in (4, 0, 2)]
        if not memory.requires_grad or "offset" in name:
            return results
        return results, torch.autograd.grad(sum(x.square().sum() for x in results), memory)

    agree(story)


def viewed_after_a_break(x):
    y = x.transpose(0, 2) * 2
    return y.transpose(0, 2).view(-1).sin() if y.sum() < 1e9 else y


LAYOUTS = {
    "turned": lambda x: x.permute(2, 0, 1).sin(),
    "like its argument": torch.sin,
    "twice, in two orders": lambda x: (x.cos().contiguous(), x.cos()),
    "a product": lambda x: (x @ x[0].T).mT,
    "of a part": lambda x: x.mT[:, 1:] * 2,
    "viewed after a break": lambda x: viewed_after_a_break(x.contiguous()),
}


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 0, 1)], ids=str)
@pytest.mark.parametrize("name", LAYOUTS)
def test_results_lie_as_eagers_do(name, order):
    def story(wrap):
        x = randn(3, 4, 5).permute(order).requires_grad_()
        results = pytree.tree_leaves(wrap(LAYOUTS[name])(x))
        sum(y.square().sum() for y in results).backward()
        return results, [y.stride() for y in results], x.grad

    agree(story)


@pytest.mark.parametrize("lay_out", [torch.clone, torch.Tensor.contiguous])
def test_a_cotangent_is_read_as_it_lies(lay_out, monkeypatch):
    x = randn(3, 4, 5, requires_grad=True)
    result = C(LAYOUTS["turned"])(x)
    cotangent, given, call = lay_out(torch.randn_like(result)), [], Evaluator.run
    monkeypatch.setattr(Evaluator, "run", lambda self, xs: given.extend(xs) or call(self, xs))
    ours = torch.autograd.grad(result, x, cotangent)
    assert given[-1] is cotangent
    torch.testing.assert_close(ours, torch.autograd.grad(LAYOUTS["turned"](x), x, cotangent))


def test_a_gradient_lies_as_its_argument_does():
    x = randn(3, 4, 5).permute(2, 0, 1).requires_grad_()
    (gradient,) = torch.autograd.grad(C(lambda x: x.sin().sum(0))(x).sum(), x)
    assert gradient.stride() == x.stride()
    torch.testing.assert_close(gradient, x.cos())
