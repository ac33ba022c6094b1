"""The wide benchmark: its programs' values, and its command."""

import json

import pytest
import torch

from fuser_dist.cli.benchmarks.wide import PROGRAMS, timing
from tests.cli.command import command

WIDE = "bench --sizes tiny --dtype fp32 --milliseconds 1 --json --peers eager"


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_program_gives_torchs_values_and_gradients(name):
    passes = ["step"] if PROGRAMS[name].has_step else ["forward"]
    (row,) = command(WIDE, "--wide", name, "--passes", *passes).report["results"]
    assert row["fuser_dist"]["error"] < 1e-5 and 0 < row["fuser_dist"]["seconds"] < 10


def test_saved_results_are_summarised_and_not_measured_again(tmp_path):
    line = WIDE, "--wide", "rms_norm", "rotary", "--save", (path := tmp_path / "wide.jsonl")
    rows = command(*line).report["results"]
    assert [json.loads(each) for each in path.read_text().splitlines()] == rows
    for row, seconds in zip(rows, (1, 2, 8, 1), strict=True):
        row["fuser_dist"]["seconds"], row["eager"]["seconds"] = seconds, 1
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    outcome = command(*line)
    assert outcome.report["results"] == rows
    assert "The worst: 8.00, rotary tiny forward" in outcome.stderr
    assert "Geometric mean over the faster peer: 2.00" in outcome.stderr
    path.write_text("[1]\n")
    assert "something other than" in command(*line).error


def test_a_wrong_gradient_fails_and_is_not_saved(monkeypatch, tmp_path):
    monkeypatch.setattr(timing.fuser_dist, "compile", lambda f: lambda x: f(2 * x - x.detach()))
    outcome = command(WIDE, "--wide", "rms_norm", "--save", path := tmp_path / "wide.jsonl")
    forward, step = json.loads(outcome.stdout)["results"]
    assert outcome.status == 1 and step["failure"].startswith("wrong by")
    assert json.loads(path.read_text()) == forward


def test_a_norm_is_counted_as_one_pass():
    line = "bench --wide rms_norm --sizes large --passes forward --count --json"
    (row,) = command(line).report["results"]
    assert (row["launches"], row["moved"]) == (1, row["least"])
    assert row["least"] == (2 * 8 * 2048 + 1) * 4096 * torch.bfloat16.itemsize


def test_other_processes_compile_for_torch_compile_too(slow):
    outcome = command(WIDE, "torch.compile", "--wide", "rms_norm", "--jobs", 2)
    assert all(row["torch.compile"]["error"] < 1e-5 for row in outcome.report["results"])
    assert "over torch.compile" in outcome.stderr and "not compiled ahead" not in outcome.stderr
