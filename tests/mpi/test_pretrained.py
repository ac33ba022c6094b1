"""Pretrained models, tensor parallel in Megatron's way: only their parameters are placed."""

import re

import pytest
from torch import nn

import fuser_dist
from tests.mpi.tiles import tile
from tests.ranks import S

pytestmark = pytest.mark.mpi

# GPT-2 keeps its weights transposed, and its queries, keys and values in one.
SHARDED = {
    "gpt2": {r"(c_attn|c_fc)\.weight": 1, r"(c_attn|c_fc)\.bias|c_proj\.weight": 0},
    "bert": {r"(query|key|value|intermediate\.dense)\.": 0, r"output\.dense\.weight": 1},
}


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_outputs_and_gradients(slow, meshes, name):
    mesh = meshes((2,))
    # The ranks that sit this test out need not import transformers.
    from tests.models.pretrained import assert_same, expected_of, load, step

    model, batch = load(name)
    expected = expected_of(model, batch)
    for path, parameter in list(model.named_parameters()):
        for pattern, dim in SHARDED[name].items():
            if re.search(pattern, path):
                owner, _, attribute = path.rpartition(".")
                tiled = nn.Parameter(tile(parameter, mesh, [S(dim)]))
                setattr(model.get_submodule(owner), attribute, tiled)
    compiled = fuser_dist.compile(model)
    for _ in range(2):
        assert_same(step(compiled, batch), expected)
