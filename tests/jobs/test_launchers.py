"""Jobs start, and MPI stays usable, under each launcher and on two hosts."""

import json
import os
import re
import sys
import time
from ipaddress import IPv4Interface

import pytest
import torch

import fuser_dist
from fuser_dist import environment
from fuser_dist.runtime.launch import job
from fuser_dist.runtime.launch.hosts import Host, Interface
from tests.docs import ROOT, examples
from tests.jobs.launchers import HERE, mpich, mpirun, on_two_hosts, run, with_slurm

USES_MPI = ["env", f"PYTHONPATH={ROOT}", sys.executable, HERE / "uses_mpi.py"]
SUMS = [sys.executable, HERE / "faulty.py", "none", "0"]
CLI = [sys.executable, "-m", "fuser_dist.cli"]
LAUNCHERS = {"Open MPI": mpirun, "MPICH": mpich}
SLURM_STEP = {"SLURM_PROCID": "0", "SLURM_STEP_NUM_TASKS": "1", "SLURM_STEP_NUM_NODES": "1"}


def facts_of(done):
    facts = [json.loads(line) for line in re.findall(r'\{"ranks.*?\}', done.stdout)]
    assert [each["ranks"] for each in facts] == [[0, 1]] * 2, done.stdout
    return facts


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_job_that_uses_mpi_and_whose_ranks_finish_apart(launcher, tmp_path):
    """In a Slurm step, whose variables the ranks inherit."""
    command = LAUNCHERS[launcher]("-np", 2, *USES_MPI, "sys.exit(0)")
    done = run(command, tmp_path, FUSER_TIMEOUT="7200", **SLURM_STEP)
    assert (done.returncode, done.stdout.split()[-1]) == (0, "finished"), done.stdout
    for facts in facts_of(done):
        assert facts["cpus"] == len(os.sched_getaffinity(0))
        assert facts["listening"] == ["0100007F"]
        assert facts["timeouts"] == [7200, 7200]


@pytest.mark.sampled(every=4)
@pytest.mark.parametrize(
    ("launcher", "ending", "first"),
    [
        ("Open MPI", "raise SystemExit(3)", []),
        ("Open MPI", "raise ValueError", []),
        ("MPICH", "sys.exit(3)", []),
        ("MPICH", "raise ValueError", ["first"]),
        ("Open MPI", "sys.exit(3)", ["first"]),
        ("MPICH", "sys.exit(3)", ["first"]),
        ("MPICH", "os.kill(os.getpid(), 9)", []),
    ],
)
def test_a_failed_rank_ends_a_job_that_waits_for_it_in_mpi(launcher, ending, first, tmp_path):
    done = run(LAUNCHERS[launcher]("-np", 2, *USES_MPI, ending, *first), tmp_path)
    assert time.time() - facts_of(done)[0]["time"] < 30
    assert done.returncode != 0
    if launcher == "Open MPI" and "3" in ending:
        assert done.returncode == 3


def test_pytest_mpi_with_init_mesh_in_a_conftest(tmp_path):
    (tmp_path / "conftest.py").write_text("import fuser_dist\nfuser_dist.init_mesh()\n")
    test = "import pytest\n@pytest.mark.mpi(min_size=2)\ndef test_it(mpi_tmp_path): pass\n"
    (tmp_path / "test_it.py").write_text(test)
    done = run(mpirun("-np", 2, sys.executable, "-m", "pytest", "--with-mpi"), tmp_path)
    assert (done.returncode, done.stdout.count("1 passed")) == (0, 2), done.stdout


def test_one_mpis_launcher_with_anothers_library(tmp_path):
    done = run(mpich("-np", 2, *SUMS, library=False), tmp_path, seconds=90)
    assert done.returncode != 0
    assert "started 2 ranks, but Open MPI, which mpi4py loaded, sees 1" in done.stdout


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("", None),
        ("SLURM_PROCID=0", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1 PMI_RANK=0 PMI_SIZE=1", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 SLURM_TASK_PID=-1", None),
        ("SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=8 SLURM_PTY_PORT=1 SLURM_TASK_PID={}", "srun 0 8"),
        ("SLURM_PROCID=3 SLURM_STEP_NUM_TASKS=8 PMI_RANK=3 PMI_SIZE=8", "srun 3 8"),
        (
            "SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 PMI_RANK=3 PMI_SIZE=4 MPI_LOCALNRANKS=2",
            "mpirun 3 4",
        ),
        ("SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 RANK=9 WORLD_SIZE=16", "torchrun 9 16"),
    ],
)  # fmt: skip
def test_the_innermost_launcher_counts(variables, expected, monkeypatch):
    settings = dict(each.split("=") for each in variables.format(os.getpgrp()).split())
    monkeypatch.setattr(os, "environ", settings)
    found = environment.launcher()
    assert (found and f"{found.name} {found.rank} {found.size}") == expected


def test_a_command_starts_its_own_ranks_in_a_slurm_shell(tmp_path):
    done = run([*CLI, "run", "--mesh=1x2", "--tokens=4", "--channels=4"], tmp_path, **SLURM_STEP)
    assert done.returncode == 0, done.stdout


def test_a_named_gpu_is_taken(monkeypatch):
    taken = []

    def stop(launcher, device):
        raise InterruptedError(str(device))

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", taken.append)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: False)
    monkeypatch.setattr(job, "_start", stop)
    with pytest.raises(InterruptedError, match="cuda:3"):
        fuser_dist.init_mesh(device="cuda:3")
    assert taken == [3]
    with pytest.raises(fuser_dist.FuserError, match="the last here is cuda:3"):
        fuser_dist.init_mesh(device="cuda:4")


def test_a_group_of_the_mesh_gives_up_at_the_timeout(slow, tmp_path):
    script = """
import time, torch, fuser_dist
mesh = fuser_dist.init_mesh((2, 2), device="cpu")
time.sleep(600 * mesh.get_rank())
torch.distributed.all_reduce(torch.zeros(1), group=mesh.get_group(1))
"""
    done = run(mpirun("-np", 4, sys.executable, "-c", script), tmp_path, FUSER_TIMEOUT="20")
    assert "Timed out waiting 20000ms" in done.stdout


def host(name, **addresses):
    return Host(name, tuple(Interface(each, IPv4Interface(ip)) for each, ip in addresses.items()))


def test_the_interface_that_faces_the_other_hosts():
    bridge = {"docker0": "172.17.0.1/16"}
    first = host("a", **bridge, wan="192.0.2.7/24", ib0="10.0.0.1/24")
    near, far = (host("a", **bridge, ib0=ip) for ip in ("10.0.0.2/24", "10.0.9.2/24"))
    assert first.facing([first, near]).name == "ib0"
    assert first.facing([first, far]).name == "wan"
    with pytest.raises(fuser_dist.FuserError, match="/etc/hosts"):
        host("b", **bridge).facing([first])


@pytest.mark.sampled(every=2)
@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_two_hosts_find_each_other(launcher, tmp_path):
    start = (
        mpirun("--host", "first,second")
        if launcher == "Open MPI"
        else mpich("-hosts", "first,second", "-iface", "here", "-launcher", "ssh", "-np", 2)
    )
    done = run(on_two_hosts(*start, *SUMS), tmp_path)
    assert (done.returncode, done.stdout.count("ready")) == (0, 2), done.stdout


@pytest.mark.parametrize("options", ["-N1 -n2", "-N2", "-N2 --mpi=pmi2"])
def test_srun(slow, options, tmp_path):
    done = run(with_slurm("srun", *options.split(), *SUMS), tmp_path)
    assert (done.returncode, done.stdout.count("ready")) == (0, 2), done.stdout


@pytest.mark.parametrize("fault", ["raises", "killed"])
def test_a_failed_rank_ends_a_slurm_step(slow, fault, tmp_path):
    done = run(with_slurm("srun", "-N2", *SUMS[:2], fault, "1"), tmp_path, seconds=120)
    assert done.returncode != 0
    assert re.search("fuser_dist: rank 1 (failed|left)", done.stdout), done.stdout


def test_mpich_in_a_slurm_allocation(slow, tmp_path):
    """Both ranks inherit SLURM_PROCID=0 from the one proxy that srun starts."""
    start = mpich("-iface", "here", "-np", 2, *USES_MPI, "sys.exit(0)")
    done = run(with_slurm("salloc", "--nodelist=second", "-N1", "-n2", *start), tmp_path)
    assert facts_of(done)
    assert done.returncode == 0


def lightning_example():
    """On two ranks."""
    (source,) = (text for each in examples("python") if "Trainer" in (text := each.values[0]))
    return source.replace("(1, 2, 4)", "(1, 1, 2)")


def test_lightning_finds_mpi_by_itself(tmp_path):
    source = lightning_example().replace("plugins=LightningEnvironment(), ", "")
    done = run(mpirun("-np", 2, sys.executable, "-c", source), tmp_path)
    assert done.returncode == 0, done.stdout


def test_the_lightning_example_under_srun(slow, tmp_path):
    command = with_slurm("srun", "--ntasks=2", sys.executable, "-c", lightning_example())
    done = run(command, tmp_path)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("tasks", [1, 4])
def test_doctor_in_an_interactive_slurm_shell(slow, tasks, tmp_path):
    # Only the first task has the terminal.
    (tmp_path / "typed").write_text(f"[ $SLURM_PROCID != 0 ] || {' '.join(CLI)} doctor; exit $?")
    shell = f"srun --ntasks {tasks} --pty bash --norc -i typed"
    done = run(with_slurm("script", "--quiet", "--return", "--command", shell), tmp_path)
    assert done.returncode == 0, done.stdout
    assert "1x1x2 on 1 host" in done.stdout


def test_doctor_on_two_hosts(slow, tmp_path):
    done = run(with_slurm("srun", "-N2", *CLI, "doctor"), tmp_path)
    assert done.returncode == 0, done.stdout
    assert "1x1x2 on 2 hosts" in done.stdout
    assert "45 GB/s in the model" in done.stdout
