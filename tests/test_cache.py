"""Cubins, plans and CUDA source on disk."""

import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import fuser_dist
from fuser_dist import cache
from fuser_dist.cache import disk, plain
from fuser_dist.codegen import generated, nvrtc
from fuser_dist.codegen.targets import imitating
from fuser_dist.explain.dump import kernels
from fuser_dist.frontend import outcome
from fuser_dist.ir.graph import TensorType, Value
from fuser_dist.kernel.architectures import BY_NAME
from fuser_dist.lower.kernels import Backend
from fuser_dist.runtime import executable, executables
from tests.ranks import assert_near, compile_for


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", str(tmp_path))
    return tmp_path / f"kernels-{os.getuid()}"


def entries(folder):
    return [path for path in folder.iterdir() if path.is_file()]


def test_the_cache_is_private_and_survives_damage(folder):
    assert disk.cached("key", lambda: b"first") == b"first" == disk.cached("key", lambda: b"second")
    assert folder.stat().st_mode & 0o077 == 0
    (entry,) = entries(folder)
    entry.write_bytes(entry.read_bytes()[:-1])
    assert disk.cached("key", lambda: b"third") == b"third"


def test_a_cache_that_others_can_write_is_not_read(folder):
    disk.cached("key", lambda: b"planted")
    folder.chmod(0o777)
    with pytest.warns(UserWarning, match="not private"):
        assert disk.cached("key", lambda: b"own") == b"own"


def test_a_cache_that_cannot_be_made_only_costs_time(folder, monkeypatch):
    monkeypatch.setenv("FUSER_CACHE_DIR", "/proc/self/nowhere")
    with pytest.warns(UserWarning, match="FUSER_CACHE_DIR"):
        assert disk.cached("key", lambda: b"made") == b"made"


def test_concurrent_writers_keep_it_whole_and_bounded(folder, monkeypatch):
    monkeypatch.setattr(disk, "LIMIT", 50_000)

    def use(number):
        content = bytes([number % 20]) * 5000
        return disk.cached(str(number % 20), lambda: content) == content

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
    assert disk.cached("key", lambda: b"cubin") == b"cubin"


@pytest.mark.parametrize(("patience", "compilations"), [(60, 1), (0.01, 4)])
def test_ranks_wait_for_the_one_that_compiles(folder, monkeypatch, patience, compilations):
    monkeypatch.setattr(disk, "_PATIENCE", patience)
    made = []

    def make():
        made.append(time.sleep(1))
        return b"cubin"

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(disk.cached, ["key"] * 4, [make] * 4)) == {b"cubin"}
    assert len(made) == compilations


def test_another_compiler_gets_another_entry(folder, monkeypatch):
    source = 'extern "C" __global__ void nothing() {}'
    nvrtc.cubin(source, (8, 0))
    monkeypatch.setattr(nvrtc, "compiler_version", lambda: (99, 0))
    nvrtc.cubin(source, (8, 0))
    assert len(entries(folder)) == 2


@pytest.fixture
def restart(folder, compilations, monkeypatch):
    """Forgets all but what is on disk."""
    for module in (outcome, executable, generated):
        monkeypatch.setattr(module, "remembered", cache.remembered)

    def forget():
        torch.compiler.reset()
        executables._shared.clear()
        compilations.clear()

    return forget


def two_heads(x, weight):
    hidden = F.layer_norm(x, x.shape[-1:]).logcumsumexp(0) @ weight
    return hidden.softmax(-1), hidden.sort(-1).values


@pytest.mark.parametrize("heads", [2, 1])
def test_a_step_runs_from_the_disk(restart, compilations, device, heads):
    """A backward call that lacks a cotangent is planned when it comes."""
    arguments = [torch.randn(6, 6, device=device, requires_grad=True) for _ in range(2)]

    def step(function):
        outputs = function(*arguments)
        loss = sum(x.square().sum() for x in outputs[:heads])
        return *outputs, *torch.autograd.grad(loss, arguments)

    step(fuser_dist.compile(two_heads))
    text = str(fuser_dist.compile(two_heads).explain(*arguments))
    restart()
    for actual, expected in zip(step(fuser_dist.compile(two_heads)), step(two_heads), strict=True):
        assert_near(actual, expected.detach())
    assert len(compilations) == 2 - heads
    assert str(fuser_dist.compile(two_heads).explain(*arguments)) == text


@pytest.mark.parametrize("change", ["nothing", "compiler", "option", "target", "constant", "shape"])
def test_what_changes_a_plan_changes_its_key(restart, compilations, monkeypatch, device, change):
    def check(factor=0.0, rows=5, **options):
        x = torch.rand(rows, 4, device=device) + 1
        actual = fuser_dist.compile(lambda x: 1 / (x * factor), **options)(x)
        assert torch.equal(actual, 1 / (x * factor))

    check()
    restart()
    if change == "compiler":
        monkeypatch.setattr(cache, "COMPILER", "another")
    changes = {"option": {"memory_limit": 1e6}, "constant": {"factor": -0.0}, "shape": {"rows": 6}}
    with imitating(BY_NAME["sm_86"] if change == "target" else None):
        check(**changes.get(change, {}))
    assert len(compilations) == (change != "nothing")


def test_a_users_own_op_is_planned_in_each_process(restart, compilations, device):
    """Its gradient may have changed, and no key would show that."""

    @torch.library.custom_op("test_cache::double", mutates_args=())
    def double(x: torch.Tensor) -> torch.Tensor:
        return 2 * x

    double.register_fake(torch.empty_like)
    for factor in (2, 3):
        restart()
        double.register_autograd(lambda _, g, factor=factor: factor * g)
        x = torch.randn(5, device=device, requires_grad=True)
        fuser_dist.compile(lambda x: double(x).sum())(x).backward()
        assert_near(x.grad, torch.full_like(x, factor))


@pytest.mark.parametrize("way", ["allowed", "method", "function"])
def test_a_users_function_in_the_graph_is_captured_in_each_process(restart, monkeypatch, way):
    x = torch.randn(5)
    for factor in (2, 3):
        restart()

        def sinc(x, factor=factor):
            return factor * x

        torch.compiler.allow_in_graph(sinc)
        if way != "allowed":
            monkeypatch.setattr(torch.Tensor if way == "method" else torch, "sinc", sinc)
        calls = {"allowed": lambda x, sinc=sinc: sinc(x), "method": lambda x: x.sinc()}
        function = calls.get(way, lambda x: torch.sinc(x))
        assert_near(fuser_dist.compile(function)(x), factor * x)


@pytest.mark.parametrize("turns", [(False, True), (True, False)])
def test_a_patch_of_what_torchs_function_calls_is_neither_missed_nor_kept(restart, turns):
    x = torch.randn(5)
    for is_patched in turns:
        restart()
        with mock.patch("torch.relu", (lambda x: 3 * x) if is_patched else torch.relu):
            assert_near(fuser_dist.compile(lambda x: F.relu(x))(x), F.relu(x))


@pytest.mark.parametrize("restarts", [False, True])
def test_attentions_result_lies_as_torchs_backend_has_it(restart, restarts):
    def doubled_if_contiguous(x):
        y = F.scaled_dot_product_attention(x, x, x)
        y.contiguous().mul_(2)
        return y

    x, compiled = torch.randn(2, 5, 3, 8).transpose(1, 2), fuser_dist.compile(doubled_if_contiguous)
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.MATH):
        if restarts:
            restart()
        with sdpa_kernel(backend):
            assert_near(compiled(x), doubled_if_contiguous(x))


def test_a_capture_from_the_disk_writes_draws_and_reads_floats(restart, monkeypatch, device):
    def step(x, total, rate):
        total[1:].add_(x[1:], alpha=0.5)
        return x.T, F.dropout(x * rate, 0.5) + 0 * total, 3

    # After the first turn Dynamo knows that the rate changes, and makes another graph.
    for is_last in (False, False, True):
        restart()
        if is_last:
            monkeypatch.setattr(outcome, "capture", None)
        compiled, x = fuser_dist.compile(step), torch.rand(40, 5, device=device) + 1
        total = torch.zeros_like(x)
        for calls, rate in enumerate((0.25, 0.5, 0.75), 1):
            view, dropped, three = compiled(x, total, rate)
            assert torch.equal(view, x.T) and three == 3 and 0 < dropped.count_nonzero() < 200
            assert_near(dropped, 2 * rate * x * (dropped != 0))
            assert_near(total[1:], x[1:] * calls / 2)


def test_a_kernel_is_scheduled_once(restart):
    x, weight = (torch.empty(rows, 128, dtype=torch.bfloat16, device="meta") for rows in (999, 64))
    compilation, *_ = compile_for(F.linear, [x, weight], backend=Backend())
    (kernel,) = kernels(compilation)
    assert kernel.launchable and "schedule" not in vars(kernel)
    assert kernel.launchable == generated.Launchable.of(kernel.schedule)


BLOCK = """
import sys, torch, fuser_dist
from fuser_dist.alphafold import Architecture, PairformerBlock
from fuser_dist.frontend import outcome
from fuser_dist.runtime import executable
from tests.ranks import DEVICE, randomized

if sys.argv[1] == "second":
    executable.fit = outcome.capture = None
block = PairformerBlock(Architecture(16, single_channels=16))
block = randomized(block, torch.float64).eval().to(DEVICE)
s, z = (torch.randn(1, *[5] * axes, 16, device=DEVICE).double() for axes in (1, 2))

def step(function):
    loss = sum(x.square().sum() for x in function(s, z))
    return loss, torch.autograd.grad(loss, list(block.parameters()))

torch.testing.assert_close(step(fuser_dist.compile(block)), step(block))
"""


def test_a_second_process_captures_and_plans_nothing(folder):
    for turn, seed in (("first", "1"), ("second", "2")):
        variables = os.environ | {"PYTHONHASHSEED": seed}
        subprocess.run([sys.executable, "-c", BLOCK, turn], env=variables, check=True)


def test_values_keep_their_identity_and_numbers_their_types():
    x, y = (Value("x", TensorType((4,), torch.float32)) for _ in range(2))
    (a, b, c), numbers = plain.loads(plain.dumps(([x, y, x], (1, 1.0, True, -0.0, 0.0, torch.nan))))
    assert a is c and a is not b and a.type == x.type
    assert repr(numbers) == "(1, 1.0, True, -0.0, 0.0, nan)"


@pytest.mark.parametrize("kind", ["subprocess:Popen", "fuser_dist.cache.disk:os.system"])
def test_reading_calls_nothing_but_our_records(kind):
    with pytest.raises(plain.NotPlain):
        plain.loads(json.dumps([["str", "true"], [kind, 0]]))
