"""What a command may overwrite, and what a save that fails leaves behind."""

import errno
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from fuser_dist.cli.files import drafts, outputs
from tests.cli.command import FILES, assert_output, command

pytestmark = pytest.mark.usefixtures("pairs", "update")

KILLED_SAVE = """
import os, signal
from fuser_dist.cli.main import main

os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
main("run --input z.pt --output out.safetensors".split())
"""


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def litter():
    return list(Path().glob(".*"))


@pytest.mark.parametrize("given", ["z.pt", "weights.pt"])
@pytest.mark.parametrize("link", [None, os.symlink, os.link])
def test_the_output_is_none_of_the_inputs(given, link):
    if link:
        link(given, "alias")
    before = contents()
    output = "alias" if link else Path(given).absolute()
    assert "is the same file as" in command(FILES, "--output", output).error
    assert contents() == before


@pytest.mark.parametrize(
    "line",
    [
        "run --output weights.pt",
        "run --output z.pt",
        "run --output model.pt",
        "run --output notes.txt",
        "train --checkpoint weights.pt",
        "explain --html weights.pt",
    ],
)
def test_a_file_of_another_kind_is_kept(line):
    torch.save(torch.nn.Linear(2, 2), "model.pt")
    Path("notes.txt").write_text("my notes")
    before = contents()
    assert "is not overwritten" in command(line).error
    assert contents() == before


def test_a_read_only_result_is_kept(pairs):
    torch.save({"z": pairs["z"]}, "out.pt")
    Path("out.pt").chmod(0o444)
    assert "out.pt: it is read-only" in command(FILES).error


def test_an_earlier_result_is_replaced_through_its_link(pairs, update):
    torch.save({"z": pairs["z"]}, "first")
    Path("first").chmod(0o640)
    Path("out.pt").symlink_to("first")
    assert command(FILES).status == 0
    assert_output(update(**pairs), "first")
    assert Path("out.pt").is_symlink() and Path("first").stat().st_mode & 0o777 == 0o640


def test_a_full_disk_keeps_the_earlier_result(pairs, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    torch.save({"z": pairs["z"]}, "out.pt")
    before = contents()
    monkeypatch.setattr(os, "fsync", fail)
    outcome = command(FILES)
    assert outcome.status == 2 and "cannot write out.pt: No space left" in outcome.stderr
    assert contents() == before


def test_an_interrupted_write_leaves_the_old_file():
    before = contents()
    with pytest.raises(KeyboardInterrupt), drafts.replacing(Path("z.pt")) as draft:
        draft.write_text("half")
        raise KeyboardInterrupt
    assert contents() == before


def test_the_next_run_clears_what_a_killed_save_left():
    killed = subprocess.run([sys.executable, "-c", KILLED_SAVE], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert len(litter()) == 1
    assert command(FILES).status == 0
    assert sorted(os.listdir()) == ["out.pt", "weights.pt", "z.pt"]


def test_a_save_in_progress_is_left_alone():
    with drafts.replacing(Path("run")) as draft:
        draft.write_text("whole")
        outputs.prepare(Path("run"))
    assert Path("run").read_text() == "whole"


def test_another_hosts_draft_is_cleared_by_a_run_on_the_same_file(monkeypatch):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(socket, "gethostname", lambda: "elsewhere")
        elsewhere.setattr(drafts.shutil, "rmtree", lambda *_, **__: None)
        with pytest.raises(KeyboardInterrupt), drafts.replacing(Path("run")):
            raise KeyboardInterrupt
    outputs.prepare(Path("other"))
    assert len(litter()) == 1
    outputs.prepare(Path("run"))
    assert not litter()


def test_a_draft_with_no_lock_is_cleared_once_it_is_idle():
    """Release 0.1 leaves such files."""
    old, fresh, foreign = (
        Path(f".fuser-dist-{name}.part") for name in ("0123abcd", "4567abcd", "notes")
    )
    for path in (old, fresh, foreign):
        path.touch()
    for path in (old, foreign):
        os.utime(path, (0, 0))
    outputs.prepare(Path("run"))
    assert set(litter()) == {fresh, foreign}
