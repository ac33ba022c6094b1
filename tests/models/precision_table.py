"""Measures what `fold --precision bf16` changes in Boltz-2: python -m tests.models.precision_table

The model has its released widths and depths, and random weights. The reference is in float32.
"""

import copy

import torch
from boltz.model.models.boltz2 import Boltz2

import fuser_dist
from fuser_dist.alphafold.folding.explaining import gpu_code_on_the_cpu
from fuser_dist.alphafold.models import install
from fuser_dist.runtime.tracing import Options
from tests.folding.for_boltz import settings
from tests.folding.inputs import damped
from tests.models.whole_boltz import STEERING, features

TOKENS, STEPS = 32, 20
RESULTS = {"z": "z", "Coordinates": "sample_atom_coords", "pLDDT": "plddt", "PAE": "pae"}


@torch.no_grad()
def predict(model, given, is_mixed):
    torch.manual_seed(1)
    with gpu_code_on_the_cpu(), torch.autocast("cpu", torch.bfloat16, is_mixed):
        out = model(dict(given), recycling_steps=1, num_sampling_steps=STEPS)
    return [out[key].double() for key in RESULTS.values()]


def errors(ours, theirs):
    return [f"{(a - b).norm() / b.norm():.1e}" for a, b in zip(ours, theirs, strict=True)]


if __name__ == "__main__":
    mesh = fuser_dist.init_mesh((1, 1, 1), device="cpu")
    model = damped(Boltz2(**settings(False) | {"steering_args": dict.fromkeys(STEERING, False)}))
    given = {name: x.cpu() for name, x in features(TOKENS, 8 * TOKENS, rows=16).items()}
    exact, own = (predict(model.eval(), given, is_mixed) for is_mixed in (False, True))
    patched = copy.deepcopy(model)
    install(patched, Options(in_parts=True, mesh=mesh, in_bfloat16=True), gather=True)
    ours = predict(patched, given, is_mixed=True)
    rows = {
        "Boltz's own mixed precision, against float32": errors(own, exact),
        "`bf16`, against float32": errors(ours, exact),
        "`bf16`, against Boltz's own": errors(ours, own),
    }
    print("| |", " | ".join(RESULTS), "|\n|---|---|---|---|---|")
    for name, cells in rows.items():
        print(f"| {name} |", " | ".join(cells), "|")
