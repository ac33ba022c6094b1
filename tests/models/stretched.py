"""A model's call at its released widths and in its own precision, for any number of tokens.

The weights are random. Features that are quadratic are zeros, which hold no memory until a rank
takes its tile of them.
"""

import contextlib
import os
import tempfile
from importlib import import_module
from pathlib import Path
from unittest import mock

import torch

from fuser_dist.alphafold.folding import command_of
from fuser_dist.alphafold.folding.calls import pack
from tests.folding.inputs import damped, in_own_precision
from tests.ranks import DEVICE

MSA_ROWS = 4096
_LENGTH = 62
"""Of each of two chains. With the ligand that is 129 tokens, a number that no width equals."""


def call_of(name, tokens):
    """The command, its call, and the call's weights and features. The stacks are cut short."""
    return boltz_call(tokens) if name == "boltz" else _stretched_call(name, tokens)


def boltz_call(tokens, blocks=2, recycles=0, steps=2, blank=True):
    """With one template and 8 atoms a token."""
    from boltz.model.models.boltz2 import Boltz2

    from tests.folding.for_boltz import settings
    from tests.models.whole_boltz import STEERING, features

    chosen = settings(is_narrow=False)
    confidence = chosen["confidence_model_args"]["pairformer_args"]
    for stack in (chosen["pairformer_args"], confidence):
        stack["num_blocks"] = min(stack["num_blocks"], blocks)
    chosen["msa_args"]["msa_blocks"] = min(chosen["msa_args"]["msa_blocks"], blocks)
    chosen["steering_args"] = dict.fromkeys(STEERING, False)
    chosen["predict_args"] = {"recycling_steps": recycles, "sampling_steps": steps}
    chosen["predict_args"] |= {"diffusion_samples": 1, "max_parallel_samples": 1}
    # SciPy would take a minute to draw weights that are then replaced.
    with mock.patch("boltz.model.layers.initialize.trunc_normal_init_"), DEVICE:
        model = damped(Boltz2(**chosen)).eval()
    command, given = command_of(["boltz"]), features(tokens, 8 * tokens, MSA_ROWS, blank)
    with torch.autocast(DEVICE.type, torch.bfloat16):
        return command, *pack(command, model, (given, 0), {}, DEVICE)


def _stretched_call(name, tokens):
    """The command featurizes a small complex, which is then repeated."""

    def step(model, arguments, keywords):
        given = next(x for x in (*arguments, *keywords.values()) if isinstance(x, dict))
        _stretch(given, -(-tokens // given["token_index"].shape[-1]))
        return command, *pack(command, model, arguments, keywords, DEVICE)

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        prepare = import_module(f"tests.folding.for_{name}").prepare
        line, option, variables = prepare(Path(folder), length=_LENGTH, rows=300)
        os.environ.update(variables, FOLDING_TEST=name)
        import_module("tests.folding.site.sitecustomize")
        if name == "openfold3":
            # It would find the exposed surface of the small complex's atoms, on the CPU.
            ranking = import_module("openfold3.core.metrics.sample_ranking")
            ranking.compute_disorder = lambda **_: torch.zeros(1, device=DEVICE)
        line = " ".join(in_own_precision(line)).replace("samples 2", "samples 1")
        command = command_of([*line.replace("sample 2", "sample 1").split(), option, "outputs"])
        return command.on_first_input(step)


def _stretch(features, times):
    tokens, atoms = features["token_index"].shape[-1], features["ref_pos"].shape[-2]
    rows = features["has_deletion"].shape[-2]
    stretched = {tokens: tokens * times, atoms: atoms * times, rows: MSA_ROWS}
    steps = dict.fromkeys(["atom_to_token_idx", "atom_to_token_index", "token_index"], tokens)
    steps["start_atom_index"] = atoms
    for name, x in features.items():
        if not isinstance(x, torch.Tensor):
            continue
        long = [dim for dim, extent in enumerate(x.shape) if extent in stretched]
        if len(long) > 1:
            features[name] = x.new_zeros(()).expand([stretched.get(n, n) for n in x.shape])
        elif long and x.shape[long[0]] != rows:
            copies = [x + turn * steps[name] if name in steps else x for turn in range(times)]
            features[name] = torch.cat(copies, long[0])
