"""NVRTC compiles every kind of kernel to a cubin, which needs no GPU."""

import re
import sys
from dataclasses import replace

import pytest
import torch

from fuser_dist.alphafold import Transition, TriangleMultiplication
from fuser_dist.codegen import nvrtc
from fuser_dist.codegen.targets import imitation
from fuser_dist.explain.dump import kernels
from fuser_dist.kernel import packages
from fuser_dist.kernel.architectures import BY_NAME
from fuser_dist.lower.kernels import Backend
from fuser_dist.schedulers.scheduler import Target
from tests.ranks import compile_for, pairs, randomized
from tests.samples import SAMPLES, arguments_for
from tests.test_cases import LONG
from tests.test_triangle import update

BF16 = torch.bfloat16
CAPABILITIES = [(9, 0), (8, 0)]
ROW_TILES = {
    "narrow": (TriangleMultiplication, 64, BF16, 128),
    "update": (TriangleMultiplication, 128, BF16, 128),
    "transition": (Transition, 128, BF16, 0),
    "wide": (TriangleMultiplication, 256, torch.float16, 256),
    "tf32": (TriangleMultiplication, 128, torch.float32, 128),
}
"""A module, its channels and its dtype, and the most bytes of a thread that may spill."""


def assert_compiles(function, arguments, capability):
    backend = Backend(replace(Target(), capability=capability))
    compilation, *_ = compile_for(function, arguments, backend=backend)
    options = ["--std=c++17", f"--gpu-architecture={nvrtc.architecture(capability)}"]
    for source in {kernel.source for kernel in kernels(compilation)}:
        cubin, log = nvrtc.compile_source(source, options)
        assert cubin.startswith(b"\x7fELF")
        assert "Performance Loss" not in log


@pytest.mark.sampled(every=3)
@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32, torch.float64], ids=str)
def test_the_update(dtype, capability):
    assert_compiles(update(128, dtype=dtype), pairs(67, 128, dtype=dtype), capability)


def test_a_chain_of_integer_divisions():
    """As Protenix's windows of atoms give. With a branch in each, NVRTC would never finish."""

    def digits(x):
        for radix in (288, 192, 1, 288, 192):
            x = x // radix * radix + x % radix + x // radix % 7
        return x

    assert_compiles(digits, [torch.arange(4096)], (9, 0))


def test_floats_of_eight_bits():
    x = torch.randn(64, 256).to(torch.float8_e4m3fn)
    assert_compiles(lambda x: x.roll(3, 1).float().softmax(-1).to(torch.float8_e5m2), [x], (9, 0))


def test_streamed_weights():
    assert_compiles(randomized(Transition(128), BF16), pairs(9, 128, dtype=BF16)[:1], (9, 0))


@pytest.mark.sampled(every=5)
@pytest.mark.parametrize("program", ROW_TILES)
@pytest.mark.parametrize("name", BY_NAME)
def test_row_tiles_fit_each_architecture(name, program):
    """By ptxas' own count. A multiprocessor has 65,536 registers, given to a thread in eights."""
    record = BY_NAME[name]
    built_for = nvrtc.architecture(record.capability)
    if not built_for.startswith(name):
        pytest.skip(f"this NVRTC lacks {name}")
    make, channels, dtype, most_spilled = ROW_TILES[program]
    z = torch.empty(1, 509, 509, channels, dtype=dtype, device="meta", requires_grad=True)
    arguments = [z] if make is Transition else [z, torch.empty_like(z[..., 0], requires_grad=False)]
    backend = Backend(imitation(Target(allows_tf32=True), record))
    compilation, *_ = compile_for(make(channels).to(dtype), arguments, backend=backend)
    tiles = {x.source: x for x in kernels(compilation) if x.scheduler.name == "row_tile"}
    assert len(tiles) >= 2
    options = ["--std=c++17", f"--gpu-architecture={built_for}", "--ptxas-options=-v"]
    for source, tile in tiles.items():
        _, log = nvrtc.compile_source(source, options)
        registers = int(re.search(r"Used (\d+) registers", log)[1])
        assert -(-registers // 8) * 8 * tile.schedule.kernel.threads <= 65_536
        assert tile.schedule.kernel.shared_memory <= record.shared_memory
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= most_spilled


@pytest.mark.parametrize("capability", CAPABILITIES, ids=str)
def test_long_rows(capability):
    for function in LONG.values():
        assert_compiles(function, [torch.empty(2, 400_000, device="meta")], capability)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_op(name):
    function, kinds = SAMPLES[name]
    arguments = arguments_for(kinds, torch.float32, trained=False)
    assert_compiles(function, arguments, CAPABILITIES[len(name) % 2])


def test_a_users_text_stays_in_its_comment(tmp_path):
    source = "def f(x):\n    return x * 2 + 1  # */ #error \u2028 ??/ \\\n"
    (path := tmp_path / "a\\.py").write_text(source, encoding="utf-8")
    exec(compile(source, str(path), "exec"), names := {})
    assert_compiles(names["f"], [torch.ones(3)], (8, 0))


def test_a_missing_extra_names_the_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ImportError, match=r"pip install 'fuser-dist\[cuda1[23]\]'"):
        packages.cuda_package("cupy")
