"""Boltz-2 from its features to its structure, its confidences and its losses."""

import copy
import gc
from importlib import import_module

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from fuser_dist.alphafold import parallelize
from fuser_dist.alphafold.models import patch
from fuser_dist.runtime import calling, tile_memory
from fuser_dist.runtime.graphs import Graph
from tests.memory import measured_peak
from tests.mpi.tiles import assert_tiles_near
from tests.ranks import TILES, assert_near

pytestmark = pytest.mark.mpi


@pytest.fixture
def boltz(meshes):
    """The ranks that sit a test out need not import it."""
    meshes((1, 2, 2))
    return import_module("tests.models.whole_boltz")


@pytest.fixture
def no_room(monkeypatch):
    """Every idle tile moves to the host. This lists the sizes of those that come back."""
    sizes, limited_to, fill = [], tile_memory.limited_to, tile_memory._fill
    monkeypatch.setattr(tile_memory, "limited_to", lambda room: limited_to(0))
    monkeypatch.setattr(tile_memory, "_fill", lambda x: fill(x) or sizes.append(x.nbytes()))
    return sizes


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("gather", "mode"), [(False, torch.inference_mode), (True, torch.no_grad)])
def test_a_whole_forward_on_four_ranks(meshes, boltz, gather, mode, no_room):
    original, given = boltz.small_boltz(), boltz.features(tokens=13, atoms=32, rows=3)
    patched = copy.deepcopy(original)
    report = parallelize(patched, meshes((1, 2, 2)), gather=gather)
    assert report.stacks == (
        "msa_module",
        "pairformer_module",
        "confidence_module.pairformer_stack",
    )
    assert "structure_module.score_model" in report.parts
    results, features = [], dict(given)
    for model in (patched, original):
        torch.manual_seed(1)
        with mode():
            results.append(model(features, recycling_steps=1, num_sampling_steps=2))
        assert all(features[name] is x for name, x in given.items())
    assert len(no_room) > 20 and not tile_memory.on_host
    for name in ("s", "z", "pdistogram", "sample_atom_coords", "plddt", "pde", "pae", "ptm"):
        is_tiled = not gather and name in ("z", "pdistogram", "pde", "pae")
        assert isinstance(results[0][name], DTensor) == is_tiled, name
        assert not is_tiled or results[0][name].placements == TILES
        assert_tiles_near(results[0][name], results[1][name].cpu(), 1e-3)


@torch.no_grad()
def test_traces_of_earlier_sizes_are_dropped(slow, meshes, boltz, monkeypatch):
    monkeypatch.setattr(patch, "MOST_SIZES", 1)
    calling.forget_shapes()
    original, alive = boltz.small_boltz(), []
    parallelize(patched := copy.deepcopy(original), meshes((1, 1, 2)))
    for tokens in (13, 14):
        given, results = boltz.features(tokens, atoms=32, rows=3), []
        for model in (patched, original):
            torch.manual_seed(1)
            results.append(model(dict(given), recycling_steps=0, num_sampling_steps=2)["pae"])
        assert_tiles_near(results[0], results[1].cpu(), 1e-3)
        alive.append(sum(type(each) is Graph for each in gc.get_objects()))
    assert alive[1] < 1.2 * alive[0]


@torch.no_grad()
def test_a_rank_of_four_adds_a_quarter_of_the_memory(slow, meshes, boltz):
    mesh, given = meshes((1, 2, 2)), boltz.features(tokens=320, atoms=2560, rows=64)
    alone = DeviceMesh(mesh.device_type, [[[dist.get_rank()]]], _init_backend=False)
    alone._dim_group_names = []

    def added(mesh):
        parallelize(model := boltz.small_boltz(token_z=128), mesh, gather=False)
        return measured_peak(lambda: model(dict(given), recycling_steps=0, num_sampling_steps=2))

    among_four = added(mesh)
    if dist.get_rank() == 0:
        assert among_four <= 0.35 * added(alone)


def as_given(batch, *_, **__):
    """In place of Boltz's search among a structure's symmetries, which needs more features."""
    mask = batch["atom_resolved_mask"]
    return {"true_coords": batch["coords"][:1, None], "true_coords_resolved_mask": mask}


def test_a_training_step_on_four_ranks(slow, meshes, boltz, monkeypatch):
    original = boltz.small_boltz(
        diffusion_loss_args={"add_smooth_lddt_loss": True},
        no_random_recycling_training=True,
    ).train()
    original.get_true_coordinates = as_given
    monkeypatch.setattr(type(original), "global_step", 1)  # A step that logs nothing.
    given, patched = boltz.features(tokens=13, atoms=32, rows=3), copy.deepcopy(original)
    parallelize(patched, meshes((1, 2, 2)))
    losses = []
    for model in (patched, original):
        torch.manual_seed(1)
        losses.append(model.training_step(dict(given), 0))
        losses[-1].backward()
    assert_near(losses[0].detach(), losses[1].detach(), 1e-4)
    largest = max(x.grad.norm() for x in original.parameters() if x.grad is not None)
    for (name, ours), theirs in zip(patched.named_parameters(), original.parameters(), strict=True):
        if theirs.grad is not None:
            error = (ours.grad - theirs.grad).norm()
            assert error <= 1e-3 * theirs.grad.norm() + 1e-6 * largest, name
