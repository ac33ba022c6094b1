"""`fuser-dist`, but that each rank of `fold` prints the memory that a prediction adds."""

import os
import sys

from fuser_dist.alphafold.folding import ranks
from fuser_dist.cli.main import main
from tests.memory import measured_peak

call = ranks._Rank._call


def measured(*arguments):
    results = []
    peak = measured_peak(lambda: results.append(call(*arguments)))
    os.write(2, f"added {peak} bytes\n".encode())
    return results[0]


if __name__ == "__main__":
    ranks._Rank._call = measured
    sys.exit(main())
