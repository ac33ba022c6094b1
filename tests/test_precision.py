"""What `fold --precision bf16` rounds, and what it keeps."""

import torch

from fuser_dist.runtime import calling
from fuser_dist.runtime.executable import Executable
from fuser_dist.runtime.invocation import History
from fuser_dist.runtime.tracing import Options
from tests.ranks import DEVICE, assert_near


@torch.no_grad()
def in_bfloat16(function, *arguments):
    """The result, and the graph that gave it."""
    history = History()
    result = calling.call(function, arguments, {}, Options(in_bfloat16=True), history)
    (executable,) = (step for step in history.trail if isinstance(step, Executable))
    return result, executable.compilation.sharded.problem.graph


def randn(*shape):
    return torch.randn(shape, device=DEVICE)


def test_products_are_in_bfloat16_but_for_those_of_coordinates():
    def function(x, weight, coordinates):
        return x @ weight.T, x @ coordinates

    given = randn(20, 32), randn(16, 32), 100 * randn(32, 3)
    (hidden, moved), _ = in_bfloat16(function, *given)
    assert hidden.dtype == torch.float32
    assert_near(hidden, (given[0].bfloat16() @ given[1].bfloat16().T).float(), 4e-3)
    assert torch.equal(hidden, hidden.bfloat16().float())
    assert_near(moved, given[0] @ given[2], 1e-5)


def test_only_a_residual_stream_is_rounded():
    def block(z, update):
        return (z.float() + update).T + update, update + update.T

    z, update = randn(8, 8).bfloat16(), randn(8, 8)
    (stream, other), _ = in_bfloat16(block, z, update)
    assert torch.equal(stream, ((z + update).bfloat16().T + update).bfloat16().float())
    assert torch.equal(other, update + update.T)
