"""`fuser-dist fold` before the models' real commands, against those commands alone."""

import functools
import json
import os
import re
import sys
from importlib import import_module
from pathlib import Path

import pytest
import torch

from fuser_dist.alphafold.folding import command_of
from fuser_dist.alphafold.folding.calls import pack
from tests.cli.command import command
from tests.docs import ROOT
from tests.folding.inputs import in_own_precision
from tests.folding.outputs import assert_same_files
from tests.jobs.launchers import TORCHRUN, run

FOLD = ["-m", "fuser_dist.cli", "fold"]
RESULTS = {"boltz": "boltz_results_inputs/predictions", "openfold3": "complex", "protenix": ""}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Gives what runs a model's command after some words, and returns where its files are."""

    @functools.cache
    def prepare(name, in_float32=True, **sizes):
        folder = tmp_path_factory.mktemp(name)
        line, option, variables = import_module(f"tests.folding.for_{name}").prepare(
            folder, **sizes
        )
        variables |= {"PYTHONPATH": f"{ROOT}/tests/folding/site:{ROOT}", "FOLDING_TEST": name}
        if not in_float32:
            line, variables["FOLDING_PRECISION"] = in_own_precision(line), "own"
        variables["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"

        @functools.cache
        def after(*words, status=0):
            outputs = f"outputs_{abs(hash(words))}"
            done = run([*words, *line, option, outputs], folder, seconds=1500, **variables)
            assert done.returncode == status, done.stdout
            return folder / outputs / RESULTS[name], done.stdout

        return after

    return prepare


def assert_folds_alike(after, *words):
    (ours, printed), (theirs, _) = after(*words), after()
    assert_same_files(ours, theirs, skipping=["timing.json"])
    assert re.search(r"fuser-dist: \d+ tokens, \d+ s: ", printed)
    return printed


@pytest.mark.timeout(1800)
@pytest.mark.sampled(every=3)
@pytest.mark.parametrize(("mesh", "affinity"), [("1x3", False), ("1x1", True), ("2x2", True)])
def test_boltz(models, mesh, affinity):
    """With a template, a ligand, a pocket, potentials, two samples and a bad input."""
    after = models("boltz", affinity=affinity)
    printed = assert_folds_alike(after, sys.executable, *FOLD, "--mesh", mesh)
    assert printed.count("Failed to process") == 1


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", ["openfold3", "protenix"])
def test_a_rank_of_four_adds_a_quarter_of_the_memory(slow, models, name):
    def added(ranks):
        words = *TORCHRUN, f"--nproc-per-node={ranks}", "-m", "tests.folding.measured", "fold"
        _, printed = models(name, length=160, rows=64)(*words)
        peaks = re.findall(r"added (\d+) bytes", printed)
        assert len(peaks) == ranks
        return max(map(int, peaks))

    assert added(4) <= 0.35 * added(1)


@pytest.mark.parametrize("mesh", ["1x1", "1x3", "2x2"])
@pytest.mark.parametrize("name", ["openfold3", "protenix"])
def test_the_other_models(slow, models, name, mesh):
    assert_folds_alike(models(name), sys.executable, *FOLD, "--mesh", mesh)


def test_a_cyclic_chain(slow, models):
    """OpenFold3 writes its offsets through views, in a loop over the chains."""
    assert_folds_alike(models("openfold3", is_cyclic=True), sys.executable, *FOLD, "--mesh", "1x2")


@pytest.mark.gpu
@pytest.mark.parametrize("name", RESULTS)
def test_in_the_models_own_precision(models, name):
    after = models(name, in_float32=False)
    (ours, _), (theirs, _) = after(sys.executable, *FOLD, "--mesh", "1x2"), after()
    assert_same_files(ours, theirs, tolerance=0.05, skipping=["timing.json"])


@pytest.mark.parametrize("name", RESULTS)
def test_in_bfloat16(slow, models, name):
    after, fold = models(name), (sys.executable, *FOLD, "--mesh", "1x2", "--precision", "bf16")
    assert_same_files(after(*fold)[0], after()[0], tolerance=0.1, skipping=["timing.json"])


@pytest.mark.parametrize("name", RESULTS)
def test_under_torchrun(slow, models, name):
    assert_folds_alike(models(name), *TORCHRUN, "--nproc-per-node=2", *FOLD)


@pytest.mark.parametrize("name", RESULTS)
def test_explain(slow, models, name):
    _, printed = models(name)(sys.executable, *FOLD, "--explain", "--mesh", "2x2")
    assert "tokens fit the mesh 2x2 (4 of " in printed
    assert "msa_module" in printed
    assert "The smallest mesh that would do is 1x1." in printed


@pytest.mark.parametrize("name", RESULTS)
def test_bench(slow, models, name):
    stdout_only = "sh", "-c", '"$@" 2>stderr.txt', "sh"
    bench = sys.executable, "-m", "fuser_dist.cli", "bench", "--json", "--fold"
    timings = json.loads(models(name)(*stdout_only, *bench)[1])["results"]
    assert [each["name"] for each in timings] == ["fuser_dist", "fuser_dist bf16", name]
    assert all(each["stages"]["msa_module"] > 0 for each in timings)
    assert timings[0]["first_seconds"] > sum(timings[0]["stages"].values())


def test_explain_on_a_gpu_that_is_too_small(slow, models):
    _, printed = models("boltz")(sys.executable, *FOLD, "--explain", "--gpu-memory=1MB", status=2)
    assert "23 tokens do not fit the mesh 1x1" in printed


def test_a_call_is_opened_for_the_rank_that_gets_it(monkeypatch):
    model, first_gpu = torch.nn.Linear(2, 2), torch.device("cuda", 0)
    model.generator, model.place = torch.Generator().manual_seed(5), first_gpu
    features = {"token_index": torch.arange(3), "nested": {"contact": torch.ones(3, 3, 2)}}
    cpu = torch.device("cpu")
    call, weights, tensors = pack(command_of(["boltz"]), model, (features,), {}, cpu)
    assert [(x.stays_on_host, x.dims) for x in call.features] == [
        (True, None),  # The generator's state.
        (False, None),
        (False, (0, 1)),
    ]
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 3)
    opened, *_ = call.opened(weights + tensors)
    assert opened.place == torch.device("cuda", 3)
    assert torch.equal(*(torch.rand(4, generator=each.generator) for each in (opened, model)))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "fold goes before `boltz predict`"),
        ("python predict.py", "not before python"),
        ("boltz predict x.yaml --model boltz1", "not Boltz-1"),
        ("boltz predict x.yaml --devices=4", "leave out --devices"),
        ("--mesh 2x2x2 boltz predict x.yaml", "give --mesh two numbers"),
        ("--gpu-memory 24GB boltz predict x.yaml", "is for --explain"),
    ],
)
def test_a_request_that_cannot_be_met(line, message):
    assert message in command(f"fold {line}").error
