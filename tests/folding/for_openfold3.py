"""All that `run_openfold predict` needs, with no download."""

import json

import torch
from openfold3.projects.of3_all_atom.project_entry import ModelUpdate, OF3ProjectEntry

from tests.folding.inputs import LIGAND, damped, sequence, write_msa

ONE = {"no_blocks": 1}
SHALLOW = {
    "shared": {"num_recycles": 1, "diffusion": {"no_full_rollout_steps": 3}},
    "input_embedder": {"atom_attn_enc": ONE},
    "template": {"template_pair_stack": ONE},
    "msa": {"msa_module": {"no_blocks": 2}},
    "pairformer": {"no_blocks": 2},
    "diffusion_module": dict.fromkeys(
        ["atom_attn_enc", "diffusion_transformer", "atom_attn_dec"], ONE
    ),
    "heads": {"pairformer_embedding": {"pairformer": ONE}},
}


def prepare(folder, length=11, rows=5, architecture=SHALLOW, is_cyclic=False):
    """The command, without its folder for outputs; that option; and its variables."""
    kernels = {"use_triton_triangle_kernels": False, "use_deepspeed_evo_attention": False}
    custom = {"architecture": architecture, "settings": {"memory": {"eval": kernels}}}
    update = {"presets": ["predict"], "custom": custom}
    entry = OF3ProjectEntry()
    model = entry.runner(entry.get_model_config_with_update(ModelUpdate(**update)), log_dir=folder)
    torch.save(damped(model.model).state_dict(), folder / "weights.pt")
    settings = {
        "model_update": update,
        "pl_trainer_args": {"accelerator": "gpu" if torch.cuda.is_available() else "cpu"},
        "data_module_args": {"num_workers": 0},
    }
    (folder / "runner.yml").write_text(json.dumps(settings))
    msa = write_msa(folder / "colabfold_main.a3m", first := sequence(length), rows)
    protein = {"molecule_type": "protein", "sequence": first, "main_msa_file_paths": [str(msa)]}
    ligand = {"molecule_type": "ligand", "chain_ids": ["C"], "smiles": LIGAND}
    query = {"chains": [protein | {"chain_ids": ["A", "B"], "cyclic": is_cyclic}, ligand]}
    (folder / "query.json").write_text(json.dumps({"queries": {"complex": query}}))
    command = "run_openfold predict --query-json query.json --runner-yaml runner.yml"
    command += " --inference-ckpt-path weights.pt --use-msa-server false --use-templates false"
    command += " --num-diffusion-samples 2 --use_tf32 false"
    return command.split(), "--output-dir", {"OPENFOLD_CACHE": str(folder / "cache")}
