"""Folds, runs, trains, explains and times fused programs on a mesh of devices."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from fuser_dist.cli import bench, doctor, explain, fold, run, train
from fuser_dist.cli.ranks import is_first
from fuser_dist.errors import FuserError

COMMANDS = {
    "fold": fold,
    "run": run,
    "train": train,
    "explain": explain,
    "bench": bench,
    "doctor": doctor,
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise FuserError(f"{message} (see {self.prog} --help)")


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser(prog="fuser-dist", description=__doc__)
    parser.set_defaults(arguments=list(arguments))
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in COMMANDS.items():
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(commands.add_parser(name, help=summary, description=summary))
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> int:
    """The exit status: 1 for a wrong result, 2 for a request that cannot be met."""
    try:
        options = parse(sys.argv[1:] if arguments is None else arguments)
        status: int = COMMANDS[options.command].main(options)
    except FuserError as error:
        status = 2
        if is_first():
            print("fuser-dist: error:", *str(error).split(), file=sys.stderr)
    # A launcher kills the job at the first failure, which must not come before rank 0 has spoken.
    return status if is_first() else 0
