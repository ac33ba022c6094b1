"""The traffic of whole programs, against what their known parallel forms send."""

import math

import pytest
import torch
from torch import nn

from fuser_dist import alphafold
from fuser_dist.cut import bucket
from fuser_dist.explain import Explanation
from fuser_dist.problem import Machine, cluster
from fuser_dist.runtime.fitting import fit
from fuser_dist.runtime.projection import project
from fuser_dist.runtime.tracing import Options
from host_ir.unroll import Call, Transfer
from tests.llama import LlamaLayer, parallel_call
from tests.ranks import TILES, S, check, randomized

STRIPS = (S(0), S(1), S(1))


def planned(function, arguments, placements, shape):
    machine = Machine(cluster(shape, ranks_per_host=16))
    traced, _ = project(function, arguments, placements, machine.mesh, Options())
    return Explanation(fit(traced.problem, machine))


class Stack(nn.ModuleList):
    def forward(self, s, z, mask):
        for block in self:
            s, z = block(s, z, None, mask)
        return s, z


def tiles_sent(blocks, placements, shape, step=False):
    with torch.device("meta"):
        stack = Stack(alphafold.PairformerBlock() for _ in range(blocks))
        s, z = torch.empty(1, 2048, 384).bfloat16(), torch.empty(1, 2048, 2048, 128).bfloat16()
    stack.bfloat16().eval().requires_grad_(step)
    arguments = [s, z.requires_grad_(step), z.detach()[..., 0]]
    explanation = planned(stack, arguments, [None, placements, placements], shape)
    return explanation.bytes_sent / (z.nbytes / math.prod(shape))


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("shape", "most"), [((1, 2, 4), 7.5), ((1, 4, 2), 7.5), ((1, 8, 1), 7.5), ((1, 4, 4), 9)]
)
def test_a_block_within_a_stack(shape, most):
    assert tiles_sent(1, STRIPS, shape) <= most
    assert tiles_sent(1, STRIPS, shape, step=True) <= 2 * most + 1


def test_a_stack_of_tiles_moves_to_strips_and_back():
    """That costs half a tile. Staying in tiles would cost 8.2 a block."""
    assert tiles_sent(2, TILES, (1, 2, 4)) <= 2 * 7.5 + 0.5


@pytest.mark.parametrize(
    ("style", "batch", "known"),
    [("tensor", 1, (2, 2)), ("sequence", 1, (2, 3)), ("data", 4, (0, 1))],
)
def test_two_layers_of_a_llama_of_7_billion_parameters(style, batch, known):
    """In AllReduces a layer, of an activation or for DDP of the weights. With sequence parallelism
    Megatron gathers each half's input again in backward."""
    with torch.device("meta"):
        layers = [LlamaLayer(4096, 32, 11008).bfloat16() for _ in range(2)]
        x = torch.empty(batch, 4096, 4096, dtype=torch.bfloat16, requires_grad=True)
    size = sum(each.nbytes for each in layers[0].parameters()) if style == "data" else x.nbytes
    passes = planned(*parallel_call(layers, x, style), (4,)).passes
    sent = [each.bytes_sent / (len(layers) * 1.5 * size) for each in passes]
    assert sent == pytest.approx(known, rel=0.02)


@pytest.mark.parametrize("style", ["tensor", "sequence", "data"])
def test_a_small_llama_sends_what_was_predicted(style):
    layers = [randomized(LlamaLayer(16, heads=4))]
    x = torch.randn(4, 6, 16, dtype=torch.float64, requires_grad=True)
    result = check(*parallel_call(layers, x, style), (4,))
    assert result.bytes_sent == [each.bytes_sent for each in result.explanation.passes]


def test_gradients_leave_in_buckets_while_backward_runs(monkeypatch):
    monkeypatch.setattr(bucket, "BUCKET_BYTES", 3000)
    layers = [each for _ in range(4) for each in (nn.Linear(32, 32), nn.Tanh())]
    model, x = nn.Sequential(*layers).bfloat16(), torch.randn(9, 32).bfloat16()
    steps = check(model, [x], [[S(0)]], (3,)).explanation.backward.first.steps
    transfers = [step for step in steps if isinstance(step, Transfer)]
    assert {step.source.buffer.dtype for step in transfers} == {torch.bfloat16}
    assert [step.name for step in transfers].count("AllGather") == 4
    products = [i for i, x in enumerate(steps) if isinstance(x, Call) and "cublas" in x.name]
    assert steps.index(transfers[1]) < products[-1]


def convolutional():
    stem = [nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)]
    body = [nn.Conv2d(8, 8, 3, stride=2), nn.BatchNorm2d(8), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
    return nn.Sequential(*stem, *body, nn.Flatten(), nn.Linear(8, 4)).double()


def test_a_convolutional_network_gathers_no_activation():
    model, x = convolutional(), torch.randn(8, 3, 32, 32, dtype=torch.float64)
    result = check(model, [x], [[S(0)]], (4,), tolerance=1e-8)
    kinds = {name for each in result.explanation.passes for name in each.collectives}
    assert kinds == {"AllReduce"}
    assert sum(result.bytes_sent) < 2 * sum(each.nbytes for each in model.parameters())
