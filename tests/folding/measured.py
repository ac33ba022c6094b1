"""`fuser-dist`, but that the first rank of `fold` prints the memory that a prediction adds."""

import sys

import torch

from fuser_dist.alphafold.folding import ranks
from fuser_dist.cli.main import main
from tests.memory import measured_peak

call = ranks._Rank._call


def measured(*arguments):
    if torch.distributed.get_rank():
        return call(*arguments)
    results = []
    print(f"added {measured_peak(lambda: results.append(call(*arguments)))} bytes")
    return results[0]


if __name__ == "__main__":
    ranks._Rank._call = measured
    sys.exit(main())
