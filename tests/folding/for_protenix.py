"""All that `protenix pred` needs, with no download."""

import json
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
from biotite.interface.rdkit import to_mol
from biotite.sequence import ProteinSequence
from biotite.structure.info import get_from_ccd, residue
from biotite.structure.io import pdbx
from rdkit import Chem

from tests.folding.inputs import LETTERS, LIGAND, sequence, write_msa

# Its configuration is read when it is imported, so the weights are made in a process of their own.
WEIGHTS = """
import pathlib, torch
from runner import batch_inference, inference
from tests.folding.inputs import damped

batch_inference.download_inference_cache = lambda _: None
inference.InferenceRunner.load_checkpoint = lambda _: None
runner = batch_inference.get_default_runner()
path = pathlib.Path(runner.configs.load_checkpoint_dir, f"{runner.configs.model_name}.pt")
path.parent.mkdir(exist_ok=True)
torch.save({"model": damped(runner.model).state_dict()}, path)
"""


def prepare(folder, length=10, rows=5):
    """The command, without its folder for outputs; that option; and its variables.

    That is 25 tokens. With more, `torch.cdist` subtracts squares, and a token's distance from
    itself is 0 or 0.5 by the last bits of its coordinates.
    """
    variables = {"PROTENIX_ROOT_DIR": str(folder), "LAYERNORM_TYPE": "torch"}
    write_components(folder / "common")
    here = Path(__file__).parent
    own = {"PYTHONPATH": f"{here / 'site'}:{here.parents[1]}", "FOLDING_TEST": "protenix"}
    subprocess.run([sys.executable, "-c", WEIGHTS], cwd=folder, env=variables | own, check=True)
    msa = str(write_msa(folder / "first.a3m", first := sequence(length), rows))
    protein = {"sequence": first, "count": 2, "pairedMsaPath": msa, "unpairedMsaPath": msa}
    sequences = [{"proteinChain": protein}, {"ligand": {"ligand": LIGAND, "count": 1}}]
    (folder / "query.json").write_text(json.dumps([{"name": "complex", "sequences": sequences}]))
    command = "protenix pred --input query.json --cycle 2 --step 3 --sample 2 --dtype fp32"
    command += " --trimul_kernel torch --triatt_kernel torch --need_atom_confidence true"
    return command.split(), "--out_dir", variables


def write_components(folder):
    """The amino acids of the chemical component dictionary, which biotite ships."""
    folder.mkdir()
    file, molecules = pdbx.CIFFile(), {}
    for name in [*map(ProteinSequence.convert_letter_1to3, LETTERS), "UNK"]:
        file[name] = pdbx.CIFBlock()
        for category in ("chem_comp", "chem_comp_atom", "chem_comp_bond"):
            columns = get_from_ccd(category, name).items()
            file[name][category] = pdbx.CIFCategory({key: x.as_array(str) for key, x in columns})
        molecules[name] = molecule = to_mol(atoms := residue(name))
        molecule.atom_map = {str(each): index for index, each in enumerate(atoms.atom_name)}
        molecule.ref_conf_id, molecule.ref_mask = 0, np.ones(len(atoms), bool)
    file.write(folder / "components.cif")
    Chem.SetDefaultPickleProperties(Chem.PropertyPickleOptions.AllProps)
    (folder / "components.cif.rdkit_mol.pkl").write_bytes(pickle.dumps(molecules))
    for name in ("clusters-by-entity-40.txt", "obsolete_release_date.csv"):
        (folder / name).touch()
