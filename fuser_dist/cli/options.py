"""The values that users type, and the options that several subcommands share."""

from __future__ import annotations

import argparse
import os
import re
from decimal import Decimal
from pathlib import Path

import torch

from fuser_dist.errors import FuserError
from fuser_dist.problem import MOST_ELEMENTS, MOST_RANKS
from fuser_dist.sharding.contraction import STRATEGIES

DTYPES = {
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "float32": torch.float32,
    "float64": torch.float64,
}
DIRECTIONS = ("outgoing", "incoming")
_DTYPE_NAMES = {
    "bf16": "bfloat16",
    "half": "float16",
    "float": "float32",
    "double": "float64",
    **{f"{prefix}{bits}": f"float{bits}" for prefix in ("f", "fp") for bits in (16, 32, 64)},
}
_WHOLE = r"(?:\d{1,3}(?:[,_]\d{3})+|\d+)"
_MOST_BYTES = 1 << 60

MeshShape = tuple[int, int, int]


def positive(text: str) -> int:
    """1.000 is refused, as it is a thousand to some and one to others."""
    number = Decimal(0)
    if re.fullmatch(rf"\+?(?:{_WHOLE}|\d+(?:\.\d+)?e\+?\d{{1,2}}|\d+\.0)", text.strip().lower()):
        number = Decimal(text.replace(",", ""))
    if number < 1 or number != int(number):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    if number > MOST_ELEMENTS:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of 2^48")
    return int(number)


def seed(text: str) -> int:
    digits = re.sub("[,_]", "", text.strip())
    if not re.fullmatch(_WHOLE, text.strip()) or len(digits) > 12:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of up to 12 digits")
    return int(digits)


def word(text: str) -> str:
    """One of an option's choices, which are in lower case with underscores."""
    return text.strip().lower().replace("-", "_")


def file(text: str) -> Path:
    """The shell leaves the ~ of --output=~/z.pt alone, and `Path` would drop a final slash."""
    if not text:
        raise argparse.ArgumentTypeError("the file's name is empty")
    if text.endswith(os.sep):
        raise argparse.ArgumentTypeError(f"{text} names a folder, not a file")
    return Path(os.path.expanduser(text))


def mesh_shape(text: str) -> MeshShape:
    """Data x rows x columns. Two numbers are rows x columns, and one is rows."""
    parts = re.split(r"\s*[x*,\N{MULTIPLICATION SIGN}]\s*", text.lower().strip().strip("()[]"))
    if len(parts) > 3 or not all(re.fullmatch(r"[1-9]\d*", part) for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a mesh such as 2x4 or 2x2x2")
    extents = [int(part) for part in parts]
    data, rows, columns = extents if len(extents) == 3 else [1, *extents, 1][:3]
    if data * rows * columns > MOST_RANKS:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of {MOST_RANKS:,} ranks")
    return data, rows, columns


def dtype(text: str) -> torch.dtype:
    name = word(text).removeprefix("torch.")
    name = _DTYPE_NAMES.get(name, name)
    if name not in DTYPES:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(DTYPES)}")
    return DTYPES[name]


def byte_count(text: str) -> int:
    """GB is 10^9 bytes and GiB is 2^30."""
    number = rf"(?:{_WHOLE}(?:\.\d*)?|\.\d+)(?:e\+?\d{{1,2}})?"
    match = re.fullmatch(rf"({number})\s*(?:([kmgt])(i?))?b?", text.strip().lower())
    # With a unit, 1,500 may be one and a half.
    if not match or (match[2] and "," in match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size such as 80GB, 1.5GB or 512MiB")
    digits, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    count = int(Decimal(digits.replace(",", "")) * (1024 if binary else 1000) ** power)
    if count < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive size, such as 80GB")
    if count > _MOST_BYTES:
        raise argparse.ArgumentTypeError(f"{text} is past the limit of 2^60 bytes")
    return count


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
        "--strategy",
        type=word,
        choices=STRATEGIES,
        default="auto",
        help="how products are distributed",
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
    name = word(text)
    if name not in ("cpu", "cuda"):
        raise argparse.ArgumentTypeError(f"{text!r} is neither cpu nor cuda")
    if name == "cuda" and not torch.cuda.is_available():
        raise argparse.ArgumentTypeError("torch sees no GPU")
    return name
