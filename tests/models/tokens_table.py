"""Predicts the most tokens that Boltz-2 folds on some GPUs: python -m tests.models.tokens_table

It has the released sizes, one template, 8 atoms a token and 4,096 MSA rows. The peak is forecast as
by `fuser-dist fold --explain` at a few lengths, and interpolated between them. In brackets is the
most for which no tile has to wait in the host's memory.
"""

import numpy as np
import torch
from boltz.model.models.boltz2 import Boltz2

import fuser_dist
from fuser_dist.alphafold.folding import command_of
from fuser_dist.alphafold.folding.calls import pack
from fuser_dist.alphafold.folding.explaining import Verdict, gpu_code_on_the_cpu, verdict_on
from fuser_dist.problem import Machine, cluster, squarest
from tests.folding.for_boltz import settings
from tests.models.whole_boltz import STEERING, features

LENGTHS = (1536, 4096, 12_288)
GPUS, GIGABYTES = (1, 2, 4, 8), (24, 48, 80)
ONE_SAMPLE = {"diffusion_samples": 1, "max_parallel_samples": 1}


def verdict(tokens: int, recycles: int = 1, steps: int = 2) -> Verdict:
    cpu, command = torch.device("cpu"), command_of(["boltz"])
    modes = {"steering_args": dict.fromkeys(STEERING, False)}
    modes["predict_args"] = ONE_SAMPLE | {"recycling_steps": recycles, "sampling_steps": steps}
    model = Boltz2(**settings(is_narrow=False) | modes).eval()
    given = features(tokens, 8 * tokens, rows=4096, blank=True)
    with gpu_code_on_the_cpu(), torch.autocast("cpu", torch.bfloat16):
        call, weights, tensors = pack(command, model, (given, 0), {}, cpu)
        return verdict_on(command, call, weights + tensors, cpu, Machine(cluster((1, 1, 1))))


def longest(verdicts: list[Verdict], gpus: int, memory: int, with_idle: bool) -> int:
    """Each stage's peak is a quadratic in the tokens."""
    peaks = [each.forecast.peaks(squarest(gpus), with_idle) for each in verdicts]
    room = Machine(cluster(squarest(gpus)), memory=memory).room - verdicts[0].weights
    curves = [np.polyfit(LENGTHS, [each[stage] for each in peaks], 2) for stage in peaks[0]]
    tokens = np.arange(500, 30_000, 100)
    fits = np.all([np.polyval(curve, tokens) <= room for curve in curves], axis=0)
    return int(tokens[fits.argmin() - 1])


if __name__ == "__main__":
    fuser_dist.init_mesh(device="cpu")
    found = list(map(verdict, LENGTHS))
    print("| GPUs |", " | ".join(f"{size} GB" for size in GIGABYTES), "|\n|---|---|---|---|")
    for count in GPUS:
        cells = (
            "{:,} ({:,})".format(*(longest(found, count, size * 10**9, x) for x in (False, True)))
            for size in GIGABYTES
        )
        print(f"| {count} |", " | ".join(cells), "|", flush=True)
