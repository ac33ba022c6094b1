"""What the tests of all the commands make up: sequences, MSAs and weights."""

import random

import torch

from tests.ranks import randomized

LETTERS = "ACDEFGHIKLMNPQRSTVWY"
LIGAND = "CC(=O)NO"


def sequence(length, seed=0):
    return "".join(random.Random(seed).choices(LETTERS, k=length))


def write_msa(path, query, rows):
    rng = random.Random(rows)
    mutants = (
        "".join(rng.choice(LETTERS + "-") if rng.random() < 0.3 else letter for letter in query)
        for _ in range(rows - 1)
    )
    path.write_text("".join(f">{i}\n{text}\n" for i, text in enumerate([query, *mutants])))
    return path


def damped(model):
    """Random weights, small enough that a deep stack does not amplify rounding."""
    torch.manual_seed(0)
    for parameter in randomized(model, torch.float32).parameters():
        parameter.data *= 0.5
    return model


def in_own_precision(line):
    """A command of ours, without the options that make it compute in float32."""
    return " ".join(line).replace(" --dtype fp32", "").replace(" --use_tf32 false", "").split()
