import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from fuser_dist.cli.chains import DistanceModel, distance_maps
from fuser_dist.cli.files import checkpoint, reading
from tests.cli.command import command, eager_losses

TRAIN = "train --tokens 7 --channels 8 --dtype fp64 --json"
FORMAT_1 = Path(__file__).with_name("checkpoint_v1.safetensors")
"""Written by release 0.1: 4 steps of train --tokens 1 --channels 1 --blocks 1 --batch 1."""

pytestmark = pytest.mark.usefixtures("scratch")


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


def restored_format_1():
    model = DistanceModel(channels=1, blocks=1)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    return model, optimizer, checkpoint.load(FORMAT_1).restore(model, optimizer)


def test_format_1_opens_whole():
    model, optimizer, losses = restored_format_1()
    settings = checkpoint.load(FORMAT_1).settings
    assert settings == checkpoint.Settings(1, 1, 1, 1, learning_rate=3e-3, seed=0)
    assert losses == pytest.approx([0.3600273, 0.3550000, 0.3499935, 0.3450055])
    checkpoint.save(Path("again"), settings, model, optimizer, losses)
    torch.testing.assert_close(
        safetensors.torch.load_file("again"), safetensors.torch.load_file(FORMAT_1), rtol=0, atol=0
    )
    assert reading.read_metadata(Path("again")) == reading.read_metadata(FORMAT_1)


def test_format_1_resumes():
    model, optimizer, expected = restored_format_1()
    for step in (4, 5, 6):
        loss = model(*distance_maps(1, 1, seed=step))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        expected.append(loss.item())
    shutil.copy(FORMAT_1, "run")
    report = command("train --dtype fp32 --json --steps 7 --checkpoint run").report
    assert report["resumed_at"] == 4
    assert report["losses"] == pytest.approx(expected, rel=1e-5)
    assert safetensors.torch.load_file("run")["losses"].tolist() == report["losses"]


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        ({"exp_avg.embed.bias": None}, {}, "lacks exp_avg.embed.bias"),
        ({"losses": None}, {}, "lacks losses"),
        ({"exp_avg.embed.bias": torch.ones(2)}, {}, "has the shape [2], not [1]"),
        ({}, {"tokens": "many"}, "damaged settings"),
        ({}, {"learning_rate": -1}, "damaged settings"),
    ],
)
def test_an_edited_checkpoint_is_refused_and_kept(tensors, settings, message):
    metadata = reading.read_metadata(FORMAT_1)
    metadata["settings"] = json.dumps(json.loads(metadata["settings"]) | settings)
    edited = safetensors.torch.load_file(FORMAT_1) | tensors
    content = safetensors.torch.save({k: t for k, t in edited.items() if t is not None}, metadata)
    Path("run").write_bytes(content)
    assert message in command("train --checkpoint run").error
    assert Path("run").read_bytes() == content


def test_a_checkpoint_that_was_cut_short_is_refused_and_kept():
    content = FORMAT_1.read_bytes()[:-10]
    Path("run").write_bytes(content)
    assert "damaged or incomplete" in command("train --checkpoint run").error
    assert Path("run").read_bytes() == content
