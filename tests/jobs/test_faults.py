"""Whole jobs, under their launchers. All traffic stays on this machine."""

import os
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from fuser_dist import environment
from fuser_dist.runtime.launch import mpirun_command
from tests.jobs.launchers import HERE, TORCHRUN, listening, on_two_hosts, run

SCRIPT = str(HERE / "faulty.py")


@contextmanager
def job(launcher, fault, culprit=1, ranks=2, **variables):
    """Yields the launcher's process and its ranks' ids, once all are running."""
    start = (
        [*mpirun_command(ranks), sys.executable]
        if launcher == "mpirun"
        else [*TORCHRUN, f"--nproc-per-node={ranks}"]
    )
    with subprocess.Popen(
        [*start, SCRIPT, fault, str(culprit)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | variables,
        start_new_session=True,
    ) as process:
        try:
            # A rank may be ended before it has spoken.
            lines = [process.stdout.readline() for _ in range(ranks)]
            yield process, [int(line.split()[1]) for line in lines if line]
        finally:
            process.terminate()


def assert_ended(process, ids):
    _, errors = process.communicate(timeout=30)
    deadline = time.monotonic() + 10
    while (alive := [n for n in ids if is_running(n)]) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert process.returncode != 0
    assert not alive
    return errors


def is_running(process_id):
    status = Path(f"/proc/{process_id}/status")
    return status.exists() and "zombie" not in status.read_text()


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize(
    ("launcher", "fault", "culprit", "report"),
    [
        ("mpirun", "raises", 1, r"(?s)rank 1 failed.*a planted fault"),
        ("torchrun", "raises", 0, r"(?s)rank 0 failed.*a planted fault"),
        ("mpirun", "exhausts", 1, r"(?s)rank 1 failed.*allocate memory"),
        ("mpirun", "killed", 1, r"rank 1\b"),
        ("torchrun", "killed", 1, r"rank\s*:? 1\b"),
        ("torchrun", "leaves", 1, "rank 1 left"),
        ("mpirun", "leaves", 0, "rank 0 left"),
        ("mpirun", "leaves late", 1, "rank 1 left"),
        ("torchrun", "differs", 0, "different copies of factor"),
        ("mpirun", "differs", 1, "different copies of factor"),
        ("torchrun", "strays late", 1, r"(?s)ranks disagree.*rank 0 has.*sum.*rank 1 has.*max"),
    ],
)
def test_one_ranks_fault_ends_the_job(launcher, fault, culprit, report):
    with job(launcher, fault, culprit) as (process, ids):
        errors = assert_ended(process, ids)
    assert re.search(report, errors), errors
    assert errors.count("fuser_dist: rank") <= 1, errors


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("fault", ["stalls late", "stalls"])
def test_a_stall_is_blamed_on_the_rank_that_stalled(fault):
    with job("mpirun", fault, culprit=2, ranks=4, FUSER_TIMEOUT="15") as (process, ids):
        errors = assert_ended(process, ids)
    assert re.findall(r"fuser_dist: rank \d \w+", errors) == ["fuser_dist: rank 2 stalled"], errors


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_two_jobs_side_by_side_listen_only_on_loopback_and_end_on_ctrl_c(launcher):
    with job(launcher, "runs") as first, job("mpirun", "runs") as second:
        addresses = {address for _, ids in (first, second) for n in ids for address in listening(n)}
        assert addresses == {"0100007F"}
        for process, ids in (first, second):
            os.killpg(process.pid, signal.SIGINT)
            assert_ended(process, ids)


def test_srun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = str(probe.getsockname()[1])
    step = {"SLURM_STEP_NUM_TASKS": "2", "SLURM_STEP_NUM_NODES": "1", "MASTER_PORT": port}
    command = [sys.executable, SCRIPT, "none", "0"]
    ranks = [subprocess.Popen(command, env=os.environ | step | {"SLURM_PROCID": n}) for n in "01"]
    assert [rank.wait(100) for rank in ranks] == [0, 0]


def test_the_first_host_of_a_slurm_step(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "gpu[07-09,12],cpu3")
    assert environment.store_address(environment.Launcher("srun", 0, 2)).host == "gpu07"


def test_two_hosts_and_a_link_that_is_cut(tmp_path):
    done = run(on_two_hosts("bash", HERE / "cut_link.sh", sys.executable, SCRIPT), tmp_path)
    assert re.findall(r"status (\d+)", done.stdout) == ["1", "1"], done.stdout
    assert "stalled or is cut off" in done.stdout
