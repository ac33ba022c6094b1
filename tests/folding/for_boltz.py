"""All that `boltz predict` needs, with no download: molecules, random weights and inputs."""

import pickle

import biotite.structure as structure
import numpy as np
import pytorch_lightning
import torch
from biotite.interface.rdkit import to_mol
from biotite.structure.info import residue
from biotite.structure.io import pdbx
from boltz.data import const
from boltz.model.models.boltz2 import Boltz2
from ml_collections import ConfigDict
from rdkit import Chem

from tests.folding.inputs import LIGAND, damped, sequence, write_msa

NARROW = {"atom_s": 8, "atom_z": 4, "token_s": 32, "token_z": 8}
RELEASED = {"atom_s": 128, "atom_z": 16, "token_s": 384, "token_z": 128}
TRAINING = {
    "max_lr": 1e-3,
    "weight_decay": 0.0,
    "recycling_steps": 1,
    "sampling_steps": 2,
    "diffusion_multiplicity": 2,
    "diffusion_samples": 1,
    "symmetry_correction": False,
    **{f"{name}_loss_weight": 1.0 for name in ("confidence", "diffusion", "distogram")},
}


def settings(is_narrow=True, affinity=False):
    """Boltz-2's, in which its command sets the trunk's and the MSA module's itself."""
    atoms = {"atom_encoder_depth": 1 if is_narrow else 3, "atom_encoder_heads": 4}
    flags = ["method_conditioning", "modified_flag", "cyclic_flag", "mol_type_feat"]
    denoiser = {"token_transformer_depth": 2 if is_narrow else 24, "token_transformer_heads": 16}
    denoiser |= {name.replace("encoder", "decoder"): count for name, count in atoms.items()}
    denoiser["conditioning_transition_layers"] = 2
    confidence = {"num_blocks": 1 if is_narrow else 8, "num_heads": 16, "dropout": 0.0, "v2": True}
    head = {"num_blocks": 1, "num_heads": 2, "activation_checkpointing": False, "token_s": 32}
    affinities = {"pairformer_args": {"num_blocks": 1, "dropout": 0.0}, "transformer_args": head}
    return (NARROW if is_narrow else RELEASED) | {
        "num_bins": 64,
        "atom_feature_dim": 388,
        "training_args": ConfigDict(TRAINING),
        "validation_args": {},
        "diffusion_loss_args": {},
        "diffusion_process_args": {},
        "validate_structure": False,
        "embedder_args": atoms | {f"add_{flag}": True for flag in flags},
        "msa_args": {"msa_s": 64, "msa_blocks": 4, "msa_dropout": 0.0, "z_dropout": 0.0},
        "pairformer_args": {"num_blocks": 64, "num_heads": 16, "dropout": 0.0, "v2": True},
        "score_model_args": atoms | denoiser,
        "template_args": {"template_dim": 8 if is_narrow else 64, "template_blocks": 2},
        "confidence_model_args": {
            "pairformer_args": confidence,
            "confidence_args": {"use_separate_heads": True},
            **dict.fromkeys(["add_s_to_z_prod", "add_s_input_to_s", "add_z_input_to_z"], True),
        },
        "affinity_prediction": affinity,
        "affinity_model_args": affinities,
        "alpha_pae": 1.0,
        **dict.fromkeys(["use_templates", "use_templates_v2", "bond_type_feature"], True),
        **dict.fromkeys(["fix_sym_check", "cyclic_pos_enc"], True),
    }


def prepare(folder, affinity=True):
    """The command, without its folder for outputs; that option; and its variables."""
    write_cache(folder / "cache")
    (folder / "inputs").mkdir()
    write_complex(folder / "inputs" / "complex.yaml", affinity)
    (folder / "inputs" / "bad.yaml").write_text("sequences: [protein: {id: A}]")
    command = "boltz predict inputs --cache cache --seed 1 --num_workers 0 --no_kernels"
    command += " --recycling_steps 1 --sampling_steps 3 --diffusion_samples 2 --use_potentials"
    command += " --sampling_steps_affinity 2 --diffusion_samples_affinity 1"
    command += " --accelerator gpu" if torch.cuda.is_available() else " --accelerator cpu"
    return command.split(), "--out_dir", {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}


def write_cache(folder, is_narrow=True):
    (folder / "mols").mkdir(parents=True)
    (folder / "mols.tar").touch()
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    for name in {*const.canonical_tokens, "A", "C", "G", "U", "N"}:
        (folder / "mols" / f"{name}.pkl").write_bytes(pickle.dumps(molecule(name)))
    for name, affinity in (("conf", False), ("aff", is_narrow)):
        model = damped(Boltz2(**settings(is_narrow, affinity)))
        saved = {
            "state_dict": model.state_dict(),
            "hyper_parameters": settings(is_narrow, affinity),
        }
        saved["pytorch-lightning_version"] = pytorch_lightning.__version__
        torch.save(saved, folder / f"boltz2_{name}.ckpt")


def molecule(name):
    atoms = residue(name)
    mol = to_mol(atoms)
    for atom, atom_name in zip(mol.GetAtoms(), atoms.atom_name, strict=True):
        atom.SetProp("name", str(atom_name))
        atom.SetProp("leaving_atom", str(int(atom_name in ("OXT", "HXT", "H2"))))
    mol.GetConformer().SetProp("name", "Ideal")
    Chem.SanitizeMol(mol)
    return mol


def write_template(path, query):
    """A chain whose residues lie along a line."""
    residues = []
    for index, letter in enumerate(query):
        atoms = residue(const.prot_letter_to_token[letter])
        atoms = atoms[(atoms.element != "H") & (atoms.atom_name != "OXT")]
        atoms.coord += np.array([3.8 * index, 0, 0]) - atoms.coord[1]
        atoms.res_id[:], atoms.chain_id[:] = index + 1, "A"
        residues.append(atoms)
    file = pdbx.CIFFile()
    pdbx.set_structure(file, structure.concatenate(residues), data_block="template")
    names = [const.prot_letter_to_token[letter] for letter in query]
    file.block["entity"] = pdbx.CIFCategory({"id": [1], "type": ["polymer"]})
    file.block["entity_poly"] = pdbx.CIFCategory({"entity_id": [1], "type": ["polypeptide(L)"]})
    file.block["entity_poly_seq"] = pdbx.CIFCategory(
        {"entity_id": [1] * len(query), "num": range(1, len(query) + 1), "mon_id": names}
    )
    file.write(path)
    return path


def write_complex(path, affinity=False):
    """Two chains and a ligand, with an MSA, a template and a pocket."""
    first, second = sequence(11), sequence(7, seed=1)
    msa = write_msa(path.parent.parent / "first.a3m", first, rows=5)
    template = write_template(path.parent.parent / "template.cif", first)
    path.write_text(f"""
sequences:
  - protein: {{id: A, sequence: {first}, msa: {msa}}}
  - protein: {{id: B, sequence: {second}, msa: empty}}
  - ligand: {{id: C, smiles: "{LIGAND}"}}
constraints:
  - pocket: {{binder: C, contacts: [[A, 3]], max_distance: 6, force: true}}
templates:
  - {{cif: {template}, chain_id: A}}
{"properties: [affinity: {binder: C}]" if affinity else ""}
""")
