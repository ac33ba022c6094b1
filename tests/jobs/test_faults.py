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
from fuser_dist.launch import mpirun_command

SCRIPT = str(Path(__file__).with_name("faulty.py"))
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]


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


@pytest.mark.parametrize(
    ("launcher", "fault", "culprit", "report"),
    [
        ("mpirun", "raises", 1, r"(?s)rank 1 failed.*a planted fault"),
        ("torchrun", "raises", 0, r"(?s)rank 0 failed.*a planted fault"),
        ("mpirun", "exhausts", 1, r"(?s)rank 1 failed.*allocate memory"),
        ("mpirun", "killed", 1, r"rank 1\b"),
        ("torchrun", "killed", 1, r"rank\s*:? 1\b"),
        ("mpirun", "leaves", 0, "rank 0 left"),
        ("torchrun", "leaves", 1, "rank 1 left"),
    ],
)
def test_one_ranks_fault_ends_the_job(launcher, fault, culprit, report):
    with job(launcher, fault, culprit) as (process, ids):
        errors = assert_ended(process, ids)
    assert re.search(report, errors), errors
    assert errors.count("fuser_dist: rank") <= 1, errors


def test_a_stall_is_blamed_on_the_rank_that_stalled():
    with job("mpirun", "stalls", culprit=2, ranks=4, FUSER_TIMEOUT="15") as (process, ids):
        errors = assert_ended(process, ids)
    assert re.findall(r"fuser_dist: rank \d \w+", errors) == ["fuser_dist: rank 2 stalled"], errors


@pytest.mark.parametrize("launcher", ["mpirun", "torchrun"])
def test_two_jobs_side_by_side_listen_only_on_loopback_and_end_on_ctrl_c(launcher):
    with job(launcher, "runs") as first, job("mpirun", "runs") as second:
        addresses = {address for _, ids in (first, second) for n in ids for address in listening(n)}
        assert addresses == {"0100007F"}
        for process, ids in (first, second):
            os.killpg(process.pid, signal.SIGINT)
            assert_ended(process, ids)


def listening(process_id):
    sockets = {os.readlink(fd) for fd in Path(f"/proc/{process_id}/fd").iterdir()}
    for table in Path(f"/proc/{process_id}/net").glob("tcp*"):
        for _, local, _, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            if state == "0A" and f"socket:[{rest[5]}]" in sockets:
                yield local.partition(":")[0]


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


def test_two_hosts_and_a_link_that_is_cut():
    isolated = ["unshare", "--map-root-user", "--net", "--uts"]
    probe = subprocess.run(
        ["sh", "-c", '"$@" ip link add name a type veth peer name b', "-", *isolated],
        capture_output=True,
    )
    if probe.returncode:
        pytest.skip("needs network namespaces")
    script = str(Path(__file__).with_name("two_hosts.sh"))
    done = subprocess.run(
        [*isolated, "bash", script, sys.executable, SCRIPT],
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.stdout.split() == ["1", "1"], done.stderr
    assert "stalled or is cut off" in done.stderr
