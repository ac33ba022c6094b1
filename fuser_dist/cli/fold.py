"""Run a model's own command, such as `boltz predict x.yaml`, on all the GPUs."""

from __future__ import annotations

import argparse
from dataclasses import replace

import torch

from fuser_dist import environment
from fuser_dist.alphafold import folding
from fuser_dist.cli import options as shared
from fuser_dist.cli import ranks
from fuser_dist.errors import FuserError
from fuser_dist.problem import H100_MEMORY, squarest
from fuser_dist.runtime.launch import lone_team


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_mesh(parser, default="the ranks that were launched, or all the GPUs")
    shared.add_device(parser)
    parser.add_argument(
        "--explain",
        action="store_true",
        help="only say whether the first input fits, which needs no GPU",
    )
    parser.add_argument(
        "--gpu-memory",
        type=shared.byte_count,
        metavar="BYTES",
        help="of each GPU, for --explain, such as 24GB (default: this machine's, or 80GB)",
    )
    parser.add_argument(
        "--precision",
        choices=("model", "bf16"),
        default="model",
        help="bf16 also keeps the stacks' pairs and all matrix products in bf16 (default: the "
        "model's own)",
    )
    parser.add_argument(
        "line",
        nargs=argparse.REMAINDER,
        metavar="COMMAND",
        help="boltz predict, run_openfold predict or protenix pred, with its own arguments",
    )


def main(options: argparse.Namespace) -> int:
    command = folding.command_of(options.line[options.line[:1] == ["--"] :])
    command = replace(command, in_bfloat16=options.precision == "bf16")
    environment.prefer_expandable_segments()
    gpus = torch.cuda.device_count() if options.device == "cuda" else 0
    if environment.launcher() is None:
        options.mesh = options.mesh or squarest(max(gpus, 1))
    if options.mesh and options.mesh[0] > 1:
        raise FuserError("fold splits one input by rows and columns: give --mesh two numbers")
    if options.explain:
        if environment.launcher():
            raise FuserError("--explain needs no ranks: start it without a launcher")
        own = lone_team(torch.device("cuda", 0)).memory if gpus else H100_MEMORY
        return folding.explain(command, options.mesh, options.gpu_memory or own)
    if options.gpu_memory:
        raise FuserError("--gpu-memory is for --explain")
    mesh, _ = ranks.start(options, lambda shape: None)
    return folding.follow(command, mesh) if mesh.get_rank() else folding.lead(command, mesh)
