"""What shares memory in eager: gradients that are passed on, saved outputs, `data` and strides."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from tests.test_state import C, agree, randn


def add_and_norm(x, residual, weight):
    total = x + residual
    return total, F.layer_norm(total, [4], weight)


SUMS = {
    "both terms of a sum": add_and_norm,
    "a residual": lambda x, residual, weight: [x * weight + residual],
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
    assert ours == eagers or name not in ("both terms of a sum", "a residual", "a chain")


@pytest.mark.parametrize("name", SUMS)
def test_gradients_accumulate_apart(name):
    def story(wrap):
        function, given = wrap(SUMS[name]), leaves()
        for count in (2, 1, 2):
            sum(x.cos().sum() for x in function(*given)[:count]).backward()
            given[0].grad.mul_(0.5)
        return [x.grad for x in given]

    agree(story)


def test_backward_reads_a_sum_that_eager_saves_and_not_its_terms():
    def story(wrap):
        *terms, weight = given = leaves()
        terms = [x * 2 for x in terms]
        total, normed = wrap(add_and_norm)(*terms, weight)
        terms[0].zero_()
        return torch.autograd.grad((total * normed).sum(), given)

    agree(story)


@pytest.mark.parametrize("name", ["a result that eager does not save", "within a checkpoint"])
def test_a_result_may_be_written_to(name):
    def function(x):
        if name == "within a checkpoint":
            return checkpoint(torch.exp, x, use_reentrant=False)
        return x.exp() * 1

    def story(wrap):
        x = randn(5, requires_grad=True)
        return torch.autograd.grad(wrap(function)(x).add_(1).square().sum(), x)

    agree(story)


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


@pytest.mark.parametrize("function", [clamped_after_its_use, doubled_result, stepped])
def test_autograd_does_not_see_a_write_to_data(function):
    def story(wrap):
        compiled, given = wrap(function), [randn(5, requires_grad=True) for _ in range(2)]
        for _ in range(3):
            (given[1].square() + compiled(*given)).sum().backward()
        return given, [x.grad for x in given]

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
