import pytest
import torch
from torch.distributed.tensor import DTensor

from fuser_dist.alphafold import parallelize, triangle_multiplicative_update
from tests.models.zoo import MODELS, compare
from tests.mpi.tiles import assert_tiles_near, tile
from tests.ranks import DEVICE, TILES, pairs
from tests.test_triangle import update

pytestmark = pytest.mark.mpi
BLOCKS_AND_STACKS = [name for name in MODELS if name.endswith(("block", "stack"))]


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
@pytest.mark.parametrize("name", BLOCKS_AND_STACKS)
@pytest.mark.parametrize("shape", [(1, 2, 3), (1, 1, 2)], ids=str)
def test_patched_is_unpatched(meshes, shape, name, training):
    compare(name, meshes(shape), training)


@pytest.mark.parametrize("training", [True, False], ids=["training", "eval"])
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
def test_the_function_takes_dtensors(meshes):
    module, (z, mask), mesh = update(), pairs(7, 8), meshes((1, 2, 2))
    weights = {key.replace(".", "_"): x.to(DEVICE) for key, x in module.named_parameters()}
    out = triangle_multiplicative_update(tile(z, mesh, TILES), mask=mask.to(DEVICE), **weights)
    assert_tiles_near(out, module(z, mask))
