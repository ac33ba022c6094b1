from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.cli.command import command, eager_losses

TRAIN = "train --tokens 7 --channels 8 --dtype fp64 --json"


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_resumed_run_keeps_its_settings_and_follows_eager():
    assert command(f"{TRAIN} --steps 3 --checkpoint run").status == 0
    assert "trained with tokens 7, not 8" in command("train --tokens 8 --checkpoint run").error
    report = command("train --dtype fp64 --json --steps 6 --checkpoint run").report
    assert report["resumed_at"] == 3
    assert report["losses"] == pytest.approx(eager_losses(6, tokens=7, channels=8), rel=1e-9)


def test_bfloat16_trains_under_autocast():
    losses = command(f"{TRAIN} --steps 4 --dtype bf16").report["losses"]
    expected = eager_losses(4, tokens=7, channels=8)
    assert losses == pytest.approx(expected, rel=0.03) and losses != pytest.approx(expected)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"my notes", "not a checkpoint"),
        (safetensors.torch.save({"z": torch.ones(2)}), "not a checkpoint"),
        (safetensors.torch.save({"z": torch.ones(2)}, {"fuser_dist_checkpoint": "2"}), "format 2"),
    ],
    ids=["text", "tensors", "newer"],
)
def test_another_file_is_not_overwritten(content, message):
    Path("run").write_bytes(content)
    assert message in command(f"{TRAIN} --checkpoint run").error
    assert Path("run").read_bytes() == content


def test_a_diverged_run_keeps_the_last_good_checkpoint():
    outcome = command(f"{TRAIN} --learning-rate 1e30 --save-every 1 --checkpoint run")
    assert outcome.status == 2 and "not finite" in outcome.stderr
    assert safetensors.torch.load_file("run")["losses"].isfinite().all()
