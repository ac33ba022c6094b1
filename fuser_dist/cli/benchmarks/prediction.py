"""`bench --fold`: a whole prediction by stage, beside the model without us."""

from __future__ import annotations

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout

import torch

from fuser_dist.alphafold import folding
from fuser_dist.cli.benchmarks import measure

_LABEL, _CELL = 28, 17


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--fold",
        nargs=argparse.REMAINDER,
        help="time the first prediction of the command that follows, such as boltz predict x.yaml",
    )


def main(options: argparse.Namespace) -> int:
    device = torch.device(options.device)
    # The command's own progress would come between the results.
    with redirect_stdout(sys.stderr):
        timings = folding.time_prediction(folding.command_of(options.fold), device)
    machine = {"device": measure.device_name(device), "torch": torch.__version__}
    print(
        f"{timings[0].tokens:,} tokens. Seconds, measured on {machine['device']}, torch "
        f"{torch.__version__}\n{_table(timings)}",
        file=sys.stderr if options.json else sys.stdout,
    )
    if options.json:
        print(json.dumps(machine | {"results": list(map(dataclasses.asdict, timings))}))
    return 0


def _table(timings: Sequence[folding.Timing]) -> str:
    """The last is the model's own."""
    stages = dict.fromkeys(stage for each in timings for stage in each.stages)
    rows = {stage: [each.stages.get(stage, 0) for each in timings] for stage in stages}
    rows["a warm prediction"] = [each.seconds for each in timings]
    rows["times as fast"] = [timings[-1].seconds / each.seconds for each in timings]
    rows["the first prediction"] = [each.first_seconds for each in timings]
    lines = [" " * _LABEL + "".join(each.name.rjust(_CELL) for each in timings)]
    for label, cells in rows.items():
        lines.append(label.ljust(_LABEL) + "".join(f"{cell:{_CELL}.2f}" for cell in cells))
    return "\n".join(lines)
