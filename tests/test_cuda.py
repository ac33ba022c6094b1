"""NVRTC compiles every kind of kernel to a cubin, which needs no GPU; and the cache of cubins."""

import os
import re
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch

from fuser_dist.alphafold import Transition, TriangleMultiplication
from fuser_dist.codegen import cache, nvrtc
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


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    return tmp_path / f"kernels-{os.getuid()}"


def entries(folder):
    return [path for path in folder.iterdir() if path.is_file()]


def test_the_cache_is_private_and_survives_damage(folder):
    assert (
        cache.cached("key", lambda: b"first") == b"first" == cache.cached("key", lambda: b"second")
    )
    assert folder.stat().st_mode & 0o077 == 0
    (entry,) = entries(folder)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert cache.cached("key", lambda: b"third") == b"third"


def test_a_cache_that_others_can_write_is_not_read(folder):
    cache.cached("key", lambda: b"planted")
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="not private"):
        assert cache.cached("key", lambda: b"own") == b"own"


def test_a_cache_that_cannot_be_made_only_costs_time(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", "/proc/self/nowhere")
    with pytest.warns(UserWarning, match="FUSER_CACHE_DIR"):
        assert cache.cached("key", lambda: b"made") == b"made"


def test_concurrent_writers_keep_it_whole_and_bounded(folder, monkeypatch):
    monkeypatch.setattr(cache, "LIMIT", 50_000)

    def use(number):
        content = bytes([number % 20]) * 5000
        return cache.cached(str(number % 20), lambda: content) == content

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(use, range(200)))
    assert sum(entry.stat().st_size for entry in entries(folder)) <= 50_000


@pytest.mark.filterwarnings("error")
def test_a_draft_that_another_rank_trims_is_no_fault(folder, monkeypatch):
    rename = os.replace

    def trim_then_rename(draft, entry):
        os.unlink(draft)
        rename(draft, entry)

    monkeypatch.setattr(os, "replace", trim_then_rename)
    assert cache.cached("key", lambda: b"cubin") == b"cubin"


@pytest.mark.parametrize(("patience", "compilations"), [(60, 1), (0.01, 4)])
def test_ranks_wait_for_the_one_that_compiles(folder, monkeypatch, patience, compilations):
    monkeypatch.setattr(cache, "_PATIENCE", patience)
    made = []

    def make():
        made.append(time.sleep(1))
        return b"cubin"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(cache.cached, ["key"] * 4, [make] * 4)) == {b"cubin"}
    assert len(made) == compilations


def test_another_compiler_gets_another_entry(folder, monkeypatch):
    source = 'extern "C" __global__ void nothing() {}'
    nvrtc.cubin(source, (8, 0))
    monkeypatch.setattr(nvrtc, "compiler_version", lambda: (99, 0))
    nvrtc.cubin(source, (8, 0))
    assert len(entries(folder)) == 2
