"""Measures the memory of a process in which a small Boltz-2 folds 50 inputs of different lengths.

python -m tests.models.many_sizes
"""

import resource

import torch

import fuser_dist
from fuser_dist.alphafold import parallelize
from fuser_dist.explain.units import format_bytes
from tests.models.whole_boltz import features, small_boltz
from tests.ranks import ON_GPU

if __name__ == "__main__":
    parallelize(model := small_boltz(), fuser_dist.init_mesh((1, 1, 1)))
    for count in range(1, 51):
        with torch.no_grad():
            # Longest first, so that only a leak raises the peak.
            model(features(70 - count, atoms=96, rows=3), recycling_steps=0, num_sampling_steps=2)
        if count == 1 or count % 10 == 0:
            host = format_bytes(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10)
            gpu = f", on the GPU {format_bytes(torch.cuda.memory_reserved())}" if ON_GPU else ""
            print(f"after {count}: peak resident {host}{gpu}", flush=True)
