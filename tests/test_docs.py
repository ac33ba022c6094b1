import math
import re
import shlex
import subprocess
import sys

import pytest
import torch

from fuser_dist import environment
from fuser_dist.cli import main
from fuser_dist.explain.dump import format_stage
from fuser_dist.lower.kernels import Backend
from tests.docs import PAGES, ROOT, examples
from tests.jobs.launchers import mpirun, run
from tests.ranks import S, compile_for


@pytest.mark.parametrize("source", examples("python"))
def test_an_example_runs(source, tmp_path):
    """As a user runs it: in fresh processes, with the README's command."""
    (tmp_path / "example.py").write_text(source)
    command = [sys.executable, "example.py"]
    if "mesh" in source:
        shape = re.search(r"init_mesh\(\((.*?)\)", source)
        ranks = math.prod(map(int, shape[1].split(","))) if shape else 2
        (options,) = re.findall(r"`mpirun -np 8 (.*)python", PAGES[0].read_text())
        command = mpirun("-np", ranks, *options.split(), *command)
    done = run(command, tmp_path, seconds=500)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("lines", examples("sh"))
def test_commands_run(lines, tmp_path):
    """The scripts and installs among them have tests of their own."""
    for line in re.findall(r"(?m)^fuser-dist (.*)", lines):
        command = [sys.executable, "-m", "fuser_dist.cli", *shlex.split(line, comments=True)]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_the_commands_behind_figures(page):
    for target in re.findall(r"\]\(([\w./]+)[)#]", page.read_text()):
        assert (page.parent / target).exists()
    for line in re.findall(r"`fuser-dist (\w+ --[^`]*)`", page.read_text()):
        assert main.parse(shlex.split(line)).command in main.COMMANDS


def test_the_dumps_of_the_worked_example_are_current():
    compilation, *_ = compile_for(
        lambda x: (x * x).sum(0), [torch.randn(6, 128)], [[S(0)]], (2,), Backend()
    )
    dumped = "\n".join(format_stage(compilation, stage) for stage in environment.DUMPS)
    words = " ".join(re.sub(r"(?m)^ *# .*", "", dumped).split())
    blocks = re.findall(r"(?s)```text\n(.*?)```", (ROOT / "docs/architecture.md").read_text())
    assert len(blocks) == len(environment.DUMPS)
    assert [block for block in blocks if " ".join(block.split()) not in words] == []


def test_the_table_of_ops_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/ops_table.py"], text=True)
    assert printed == (ROOT / "docs/ops.md").read_text()
