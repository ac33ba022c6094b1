"""Boltz-2 from its features to its structure and confidences, small and with random weights."""

import copy

import pytest
import torch
import torch.nn.functional as F

from fuser_dist.alphafold import parallelize
from tests.ranks import DEVICE, assert_near, randomized

pytestmark = pytest.mark.mpi
TOKENS, ATOMS, SEQUENCES = 13, 32, 3


def small_boltz():
    model = pytest.importorskip("boltz.model.models.boltz2").Boltz2
    heads = {"pairwise_head_width": 4, "pairwise_num_heads": 2}
    pairformer = {"num_blocks": 2, "num_heads": 2, "v2": True, **heads}
    atoms = {"atom_encoder_depth": 1, "atom_encoder_heads": 2}
    score = {"atom_decoder_depth": 1, "atom_decoder_heads": 2, "conditioning_transition_layers": 1}
    score |= {"token_transformer_depth": 1, "token_transformer_heads": 2, **atoms}
    built = model(
        atom_s=8,
        atom_z=4,
        token_s=16,
        token_z=8,
        num_bins=64,
        atom_feature_dim=388,
        training_args={},
        validation_args={},
        diffusion_loss_args={},
        validate_structure=False,
        embedder_args=atoms,
        msa_args={"msa_s": 8, "msa_blocks": 1, "msa_dropout": 0.1, "z_dropout": 0.25, **heads},
        pairformer_args=pairformer,
        score_model_args=score,
        diffusion_process_args={},
        confidence_prediction=True,
        confidence_model_args={"pairformer_args": pairformer, "confidence_args": {}},
        steering_args={
            "fk_steering": False,
            "physical_guidance_update": False,
            "contact_guidance_update": False,
        },
    )
    return randomized(built, torch.float32).to(DEVICE).eval()


def features():
    const = pytest.importorskip("boltz.data.const")
    tokens, owners = torch.arange(TOKENS)[None], torch.arange(ATOMS)[None] * TOKENS // ATOMS
    zeros, msa = torch.zeros_like(tokens), torch.zeros(1, SEQUENCES, TOKENS)
    first_atoms = torch.searchsorted(owners, tokens)

    def kinds(*shape, of):
        return F.one_hot(torch.randint(0, of, shape), of).float()

    found = {
        **dict.fromkeys(["asym_id", "entity_id", "sym_id", "mol_type", "cyclic_period"], zeros),
        **dict.fromkeys(["residue_index", "token_index"], tokens),
        **dict.fromkeys(["has_deletion", "deletion_value", "msa_paired"], msa),
        "res_type": kinds(1, TOKENS, of=const.num_tokens),
        "profile": kinds(1, TOKENS, of=const.num_tokens),
        "deletion_mean": zeros.float(),
        "token_pad_mask": (tokens < TOKENS - 2).float(),
        "token_bonds": torch.zeros(1, TOKENS, TOKENS, 1),
        "contact_conditioning": kinds(1, TOKENS, TOKENS, of=len(const.contact_conditioning_info)),
        "contact_threshold": torch.full((1, TOKENS, TOKENS), 6.0),
        "msa": torch.randint(0, const.num_tokens, msa.shape),
        "msa_mask": msa + 1,
        "ref_pos": torch.randn(1, ATOMS, 3),
        "ref_charge": torch.zeros(1, ATOMS),
        "ref_element": kinds(1, ATOMS, of=128),
        "ref_atom_name_chars": kinds(1, ATOMS, 4, of=64),
        "ref_space_uid": owners,
        "atom_pad_mask": torch.ones(1, ATOMS),
        "atom_to_token": F.one_hot(owners, TOKENS),
        "token_to_rep_atom": F.one_hot(first_atoms, ATOMS),
        "frames_idx": (first_atoms[..., None] + torch.arange(3)) % ATOMS,
    }
    return {name: x.to(DEVICE) for name, x in found.items()}


@torch.no_grad()
def test_a_whole_forward_on_four_ranks(meshes):
    mesh, original, given = meshes((1, 2, 2)), small_boltz(), features()
    patched = copy.deepcopy(original)
    report = parallelize(patched, mesh)
    assert report.stacks == (
        "msa_module",
        "pairformer_module",
        "confidence_module.pairformer_stack",
    )
    assert "structure_module.score_model" in report.parts
    results = []
    for model in (patched, original):
        torch.manual_seed(1)
        results.append(model(copy.deepcopy(given), recycling_steps=1, num_sampling_steps=2))
    for name in ("s", "z", "pdistogram", "sample_atom_coords", "plddt", "pde", "pae", "ptm"):
        assert_near(results[0][name], results[1][name], 2e-3, name)
