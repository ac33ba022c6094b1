import re
import shlex
import subprocess
import sys

import pytest

from fuser_dist.cli import main
from tests.docs import PAGES, ROOT, examples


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


def test_the_table_of_ops_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/ops_table.py"], text=True)
    assert printed == (ROOT / "docs/ops.md").read_text()
