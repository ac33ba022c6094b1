"""Outside the checkout, with the dependencies that are already here."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from tests.docs import ROOT

PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs(source, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    for name in ("fuser_dist", "host_ir"):
        shutil.copytree(ROOT / name, tmp_path / "tree" / name)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tmp_path / "tree")
    if source == "wheel":
        run(*PIP, "wheel", "--no-deps", "./tree")
        (wanted,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", "tree", "-c", "user.name=test", "-c", "user.email=test@localhost"]
        for step in (["init"], ["add", "."], ["commit", "-m", "all"]):
            run(*git, *step)
        wanted = f"git+{(tmp_path / 'tree').as_uri()}"
    run(*PIP, "install", "--no-deps", "--target", "site", wanted)

    for pattern in ("fuser_dist/kernel/headers/*", "fuser_dist/explain/*.css"):
        names = [sorted(x.name for x in root.glob(pattern)) for root in (ROOT, tmp_path / "site")]
        assert names[0] == names[1]
    installed = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    report = run(
        "site/bin/fuser-dist", "run", "--tokens=6", "--dtype=fp64", "--json", env=installed
    )
    assert json.loads(report)["error"] < 1e-10
