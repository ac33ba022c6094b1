import json
import os
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.command import eager_losses

TRAIN = [sys.executable, "-m", "fuser_dist.cli", "train", "--tokens=7", "--channels=8"]


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(("before", "after"), [("1x1x2", "1x1x1"), ("2x2x2", "1x1x3")])
def test_a_run_that_is_killed_continues_eagers_curve_on_another_mesh(tmp_path, before, after):
    path = tmp_path / "run"
    command = [*TRAIN, "--dtype=fp64", "--json", f"--checkpoint={path}", "--save-every=50"]
    first = [*command, f"--mesh={before}", "--steps=99"]
    with subprocess.Popen(first, stderr=subprocess.DEVNULL, start_new_session=True) as process:
        while not path.exists():
            assert process.poll() is None
            time.sleep(0.02)
        os.killpg(process.pid, signal.SIGTERM)
    report = json.loads(subprocess.check_output([*command, f"--mesh={after}", "--steps=55"]))
    assert report["resumed_at"] == 50
    assert report["losses"] == pytest.approx(eager_losses(55, tokens=7, channels=8), rel=1e-6)
