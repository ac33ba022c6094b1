"""A whole Boltz-2 with random weights, and features for it of any size."""

import torch
import torch.nn.functional as F
from boltz.data import const
from boltz.model.models.boltz2 import Boltz2

from tests.folding.for_boltz import settings
from tests.folding.inputs import damped
from tests.ranks import DEVICE

STEERING = ["fk_steering", "physical_guidance_update", "contact_guidance_update"]


def small_boltz(**changes):
    heads = {"pairwise_head_width": 4, "pairwise_num_heads": 2}
    small = {
        "pairformer_args": {"num_blocks": 2, "num_heads": 2, "v2": True, **heads},
        "msa_args": {"msa_s": 8, "msa_blocks": 1, "msa_dropout": 0.1, "z_dropout": 0.25, **heads},
        "steering_args": dict.fromkeys(STEERING, False),
        "use_templates": False,
    }
    return damped(Boltz2(**settings() | small | changes)).to(DEVICE).eval()


def features(tokens, atoms, rows, blank=False):
    """If `blank`, the quadratic ones are zeros that hold no memory."""
    order, owners = torch.arange(tokens)[None], torch.arange(atoms)[None] * tokens // atoms
    first_atoms, zeros = torch.searchsorted(owners, order), torch.zeros_like(order)

    def kinds(*shape, of):
        return F.one_hot(torch.randint(0, of, shape), of)

    def quadratic(make, *shape, dtype=torch.float32):
        return torch.zeros((), dtype=dtype).expand(1, *shape) if blank else make().to(dtype)

    def noise(*shape, below=2, dtype=torch.float32):
        return quadratic(lambda: torch.randint(below, (1, *shape)), *shape, dtype=dtype)

    def one_hots(indices, classes, dtype=torch.int64):
        shape = (*indices.shape[1:], classes)
        return quadratic(lambda: F.one_hot(indices, classes), *shape, dtype=dtype)

    contacts, pairs = len(const.contact_conditioning_info), (tokens, tokens)
    found = {
        **dict.fromkeys(["entity_id", "sym_id", "mol_type", "method_feature", "modified"], zeros),
        **dict.fromkeys(["residue_index", "token_index"], order),
        **dict.fromkeys(["cyclic_period", "deletion_mean"], zeros.float()),
        **dict.fromkeys(["res_type", "profile"], kinds(1, tokens, of=const.num_tokens).float()),
        **dict.fromkeys(["token_pad_mask", "token_disto_mask"], (order < tokens - 2).float()),
        "asym_id": 2 * order // tokens,
        "token_bonds": noise(*pairs, 1),
        "type_bonds": noise(*pairs, dtype=torch.int64),
        "contact_conditioning": one_hots(
            noise(*pairs, below=contacts, dtype=torch.int64), contacts
        ),
        "contact_threshold": noise(*pairs, below=9),
        "disto_target": one_hots(noise(*pairs, 1, below=64, dtype=torch.int64), 64, torch.float32),
        "msa": noise(rows, tokens, below=const.num_tokens, dtype=torch.int64),
        **{name: noise(rows, tokens) for name in ("has_deletion", "deletion_value", "msa_paired")},
        "msa_mask": noise(rows, tokens, dtype=torch.int64),
        "ref_pos": torch.randn(1, atoms, 3),
        "ref_charge": torch.zeros(1, atoms),
        "ref_element": kinds(1, atoms, of=128),
        "ref_atom_name_chars": kinds(1, atoms, 4, of=64),
        "ref_space_uid": owners,
        "coords": 5 * torch.randn(1, 1, atoms, 3),
        "atom_pad_mask": torch.ones(1, atoms),
        "atom_resolved_mask": torch.ones(1, atoms, dtype=torch.bool),
        "plddt": torch.ones(1, atoms),
        "atom_to_token": one_hots(owners, tokens),
        **dict.fromkeys(["token_to_rep_atom", "r_set_to_rep_atom"], one_hots(first_atoms, atoms)),
        "frames_idx": (first_atoms[..., None] + torch.arange(3)) % atoms,
        "frame_resolved_mask": torch.ones(1, tokens, dtype=torch.bool),
        "template_restype": kinds(1, 1, tokens, of=const.num_tokens),
        "template_frame_rot": torch.eye(3).repeat(1, 1, tokens, 1, 1),
        **{f"template_{name}": torch.randn(1, 1, tokens, 3) for name in ("frame_t", "cb", "ca")},
        **{f"template_mask{name}": torch.ones(1, 1, tokens) for name in ("", "_cb", "_frame")},
        "visibility_ids": torch.zeros(1, 1, tokens),
    }
    return found if blank else {name: x.to(DEVICE) for name, x in found.items()}
