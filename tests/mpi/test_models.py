import copy

import pytest
import torch
from torch import nn
from torch.distributed.tensor import DTensor

from fuser_dist.alphafold import parallelize, triangle_multiplicative_update
from tests.models.zoo import MODELS, PROTENIX, compare
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, TILES, assert_near, pairs, randomized
from tests.test_triangle import update

pytestmark = pytest.mark.mpi
BLOCKS_AND_STACKS = [name for name in MODELS if name.endswith(("block", "stack"))]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", BLOCKS_AND_STACKS)
@pytest.mark.parametrize("shape", [(1, 1, 2), (1, 2, 3)], ids=str)
def test_patched_is_unpatched(meshes, shape, name, training):
    compare(name, meshes(shape), training)


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("training", [False, True], ids=["eval", "training"])
def test_templates(meshes, training):
    compare("openfold3 templates", meshes((2, 1)), training)


@pytest.mark.gpu
@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", [name for name in MODELS if name.endswith("stack")])
def test_under_autocast(meshes, name, training):
    with torch.autocast("cuda", torch.bfloat16):
        compare(name, meshes((1, 2, 2)), training, channels=64, tokens=21)


@torch.no_grad()
def test_a_tiled_z_stays_tiled(meshes):
    mesh, model = meshes((1, 1, 2)), MODELS["boltz pairs"]
    stack, (z, mask) = model.make(8).eval(), model.inputs(8, 13)
    expected = stack(z, mask)
    parallelize(stack, mesh)
    out = stack(tile(z, mesh, TILES), mask)
    assert isinstance(out, DTensor)
    assert out.placements == TILES
    assert_tiles_near(out, expected.cpu(), 1e-3)


@torch.no_grad()
@pytest.mark.parametrize("has_unknown_layer", [False, True])
def test_a_new_number_of_msa_rows_in_each_cycle(meshes, compilations, has_unknown_layer):
    protenix = pytest.importorskip(PROTENIX)

    class Trunk(protenix.MSAModule):
        def __init__(self):
            nn.Module.__init__(self)
            drawing = {"sample_cutoff": {"test": 17}, "min_size": {}}
            self.msa = protenix.MSAModule(2, 8, 8, 4, msa_chunk_size=None, msa_configs=drawing)

        def forward(self, features, z, s):
            return self.msa(features, z, s, None)

    original = randomized(Trunk(), torch.float32).to(DEVICE).eval()
    original.msa.blocks[0].msa_stack.msa_chunk_size = 32
    if has_unknown_layer:
        original.msa.blocks[0].mixing = nn.Softmax(0)
        original.msa.blocks[0].register_forward_pre_hook(
            lambda block, given: (block.mixing(given[0]), *given[1:])
        )
    patched = copy.deepcopy(original)
    parallelize(patched, meshes((2,)))
    features = {name: torch.rand(20, 7) for name in ("has_deletion", "deletion_value")}
    features |= {"msa": torch.randint(32, (20, 7)), "token_index": torch.arange(7)}
    features = {name: x.to(DEVICE) for name, x in features.items()}
    z, s, counts = torch.randn(7, 7, 8, device=DEVICE), torch.randn(7, 4, device=DEVICE), []
    for seed in range(2 if has_unknown_layer else 4):
        outputs = []
        for model in (patched, original):
            torch.manual_seed(seed)
            outputs.append(model(features, z, s))
        assert_near(*outputs, 1e-3)
        counts.append(len(compilations))
    assert (counts[0] < counts[-1]) == has_unknown_layer


@torch.no_grad()
def test_the_function_takes_dtensors(meshes):
    module, (z, mask), mesh = update(), pairs(7, 8), meshes((1, 2, 2))
    weights = {key.replace(".", "_"): x.to(DEVICE) for key, x in module.named_parameters()}
    out = triangle_multiplicative_update(tile(z, mesh, TILES), mask=mask.to(DEVICE), **weights)
    assert_tiles_near(out, module(z, mask))
