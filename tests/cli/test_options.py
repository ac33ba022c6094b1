"""Values as users type them, and sizes that cannot be met."""

from pathlib import Path

import pytest
import torch

from fuser_dist.cli import options
from tests.cli.command import command

pytestmark = pytest.mark.usefixtures("scratch")


@pytest.mark.parametrize(
    ("parse", "text", "value"),
    [
        (options.mesh_shape, "2x3x4", (2, 3, 4)),
        (options.mesh_shape, "2X4", (1, 2, 4)),
        (options.mesh_shape, "3", (1, 3, 1)),
        (options.mesh_shape, "(2, 4)", (1, 2, 4)),
        (options.mesh_shape, "2 \N{MULTIPLICATION SIGN} 4", (1, 2, 4)),
        (options.positive, "45,000", 45000),
        (options.positive, "1e3", 1000),
        (options.positive, "64\r", 64),
        (options.seed, "1_234", 1234),
        (options.byte_count, "80GB", 80 * 10**9),
        (options.byte_count, "1.5 MiB", 3 * 2**19),
        (options.byte_count, "1000", 1000),
        (options.byte_count, "1_000_000", 10**6),
        (options.byte_count, "6e10", 6 * 10**10),
        (options.dtype, "bf16", torch.bfloat16),
        (options.dtype, "fp16", torch.float16),
        (options.dtype, "FP32", torch.float32),
        (options.dtype, "torch.double", torch.float64),
        (options.word, "All-to-all", "all_to_all"),
        (options.file, "~/z.pt", Path.home() / "z.pt"),
    ],
)
def test_typed_values(parse, text, value):
    assert parse(text) == value


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run --memory-limit 0", "not a positive size"),
        ("train --memory-limit 0GB", "not a positive size"),
        ("explain --memory 0", "not a positive size"),
        ("run --memory-limit 1,500GB", "not a size such as"),
        ("run --tokens 1.000", "not a positive whole number"),
        ("run --tokens 4 --channels 4 --memory-limit 1", "no plan fits"),
        ("train --tokens 4 --channels 4 --memory-limit 1", "no plan fits"),
        ("explain --tokens 99999999", "past the limit of 2^48 elements"),
        ("explain --tokens 1400000", "past the limit of 2^48 elements"),
        ("run --tokens 99999999", "past the limit of 2^48 elements"),
        ("train --tokens 99999999", "past the limit of 2^48 elements"),
        ("bench --tokens 99999999", "past the limit of 2^48 elements"),
        ("run --tokens 1e30", "past the limit of 2^48"),
        ("run --mesh 100x100", "past the limit of 4,096 ranks"),
        ("run --tokens 1000000", "a rank's input and output need"),
        ("run --tokens 1 --channels 9999999", "the weights need"),
        ("train --blocks 1e12", "the weights need"),
        ("train --tokens 1000000", "the distance maps need"),
        ("train --learning-rate nan", "--learning-rate must be positive"),
        ("train --learning-rate 1e39", "at most 1e+30"),
        ("train --checkpoint runs/", "names a folder"),
        ("run --output=", "name is empty"),
        ("run --dtype bf16 --output out.npy", "NumPy has no bfloat16"),
    ],
)
def test_a_value_that_cannot_be_met_is_one_line(line, message):
    assert message in command(line).error
