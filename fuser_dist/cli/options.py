"""The values that users type, and the options that several subcommands share."""

from __future__ import annotations

import argparse
import re

import torch

from fuser_dist.errors import FuserError
from fuser_dist.problem import MOST_RANKS
from fuser_dist.sharding.contraction import STRATEGIES

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}
DIRECTIONS = ("outgoing", "incoming")

MeshShape = tuple[int, int, int]


def positive(text: str) -> int:
    if not re.fullmatch(r"\d+|\d{1,3}([,_]\d{3})+", text) or not text.strip("0,_"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text.replace(",", ""))


def seed(text: str) -> int:
    if not re.fullmatch(r"\d{1,12}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 12 digits")
    return int(text)


def mesh_shape(text: str) -> MeshShape:
    """Data x rows x columns. Two numbers are rows x columns, and one is rows."""
    if not re.fullmatch(r"[1-9]\d*([xX,][1-9]\d*){0,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh such as 2x4 or 2x2x2")
    extents = [int(extent) for extent in re.split("[xX,]", text)]
    data, rows, columns = extents if len(extents) == 3 else [1, *extents, 1][:3]
    if data * rows * columns > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {MOST_RANKS:,} ranks")
    return data, rows, columns


def dtype(text: str) -> torch.dtype:
    name = text.removeprefix("torch.").replace("bf16", "bfloat16").replace("fp", "float")
    if name not in DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(DTYPES)}")
    return DTYPES[name]


def byte_count(text: str) -> int:
    """GB is 10^9 bytes and GiB is 2^30."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.lower())
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB or 512MiB")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def add_mesh(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--mesh",
        type=mesh_shape,
        metavar="DxRxC",
        help=f"ranks over the batch, the rows and the columns; 2x4 is 1x2x4 (default: {default})",
    )


def add_blocks(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--blocks", type=positive, default=1, metavar="K", help="of a pairformer")


def blocks(options: argparse.Namespace, stacked: bool) -> int:
    if options.blocks > 1 and not stacked:
        raise FuserError("--blocks is for --workload pairformer")
    return int(options.blocks)


def add_compiler_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--strategy", choices=STRATEGIES, default="auto", help="how products are distributed"
    )
    parser.add_argument(
        "--memory-limit",
        type=byte_count,
        metavar="SIZE",
        help="what a rank may hold beyond the inputs, such as 60GB",
    )


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        type=_device,
        default="cuda" if torch.cuda.is_available() else "cpu",
        metavar="{cpu,cuda}",
        help="default: cuda where there is a GPU",
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def default_dtype(device: str) -> torch.dtype:
    return torch.bfloat16 if device == "cuda" else torch.float32


def _device(text: str) -> str:
    if text not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor cuda")
    if text == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch sees no GPU")
    return text
