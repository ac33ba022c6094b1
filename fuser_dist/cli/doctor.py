"""Test a machine: its libraries, a sharded step of each strategy, and the speed of its links."""

from __future__ import annotations

import argparse
import importlib.metadata
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Callable

import torch

import fuser_dist
from fuser_dist import environment
from fuser_dist.cli import acceptance, links, ranks
from fuser_dist.cli import options as shared
from fuser_dist.cli.benchmarks import measure
from fuser_dist.codegen import current_target
from fuser_dist.codegen.nvrtc import architecture, compiler_version
from fuser_dist.errors import FuserError
from fuser_dist.explain.units import format_mesh
from fuser_dist.problem import squarest
from fuser_dist.runtime.launch import init_mesh, mpirun_command, team_of

_PATIENCE = {"FUSER_TIMEOUT": "180"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_mesh(parser, default="the ranks that were launched, or all the GPUs, or two")


def main(options: argparse.Namespace) -> int:
    """A lone process checks the libraries, and then starts this command on the ranks."""
    environment.set_defaults(_PATIENCE)
    if environment.launcher():
        return not _check_ranks(ranks.mesh_shape(options.mesh))
    shape = options.mesh or squarest(max(torch.cuda.device_count(), 2))
    return not (_check_libraries() and _start_ranks(shape))


def _report(name: str, finding: str) -> None:
    if ranks.is_first():
        print(f"{name:<12}{finding}", flush=True)


def _check_libraries() -> bool:
    """Only a GPU needs NCCL and NVRTC, and torchrun can stand in for MPI."""
    has_gpu = torch.cuda.is_available()
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("torch", lambda: f"{torch.__version__}, Python {sys.version.split()[0]}", True),
        ("MPI", _mpi, False),
        ("GPUs", _gpus, has_gpu),
        ("NCCL", _nccl, has_gpu),
        ("NVRTC", lambda: ".".join(map(str, compiler_version())), has_gpu),
        ("cache", lambda: str(environment.cache_directory()), False),
        ("kernel", _kernel, True),
    ]
    failed = False
    for name, check, is_needed in checks:
        try:
            finding = check()
        except Exception as error:
            finding = f"{'FAILED' if is_needed else 'absent'}: {' '.join(str(error).split())}"
            failed |= is_needed
        _report(name, finding)
    return not failed


def _start_ranks(shape: shared.MeshShape) -> bool:
    size = math.prod(shape)
    try:
        launcher = [*mpirun_command(size), sys.executable]
    except FuserError:
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        launcher = [*torchrun, "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={size}"]
    command = ["-m", "fuser_dist.cli", "doctor", "--mesh", format_mesh(shape)]
    if status := subprocess.call([*launcher, *command], stdin=subprocess.DEVNULL):
        _report("ranks", f"FAILED: they ended with status {status}")
    return status == 0


def _check_ranks(shape: shared.MeshShape) -> bool:
    mesh = init_mesh(shape)
    models = Counter(ranks.from_all(measure.device_name(torch.device(mesh.device_type))))
    hosts = len(set(team_of(mesh).communicator.hosts))
    devices = ", ".join(f"{count} on {model}" for model, count in models.items())
    _report("ranks", f"{format_mesh(shape)} on {hosts} host{'s' * (hosts > 1)}: {devices}")
    failed = False
    for name, finding, is_right in acceptance.steps(mesh):
        _report(name, finding if is_right else f"FAILED: {finding}")
        failed |= not is_right
    for finding in links.bandwidths(mesh):
        _report("link", finding)
    return not failed


def _mpi() -> str:
    mpirun = mpirun_command(2)[0]
    version = subprocess.check_output([mpirun, "--version"], text=True).splitlines()[0]
    return f"{version}, mpi4py {importlib.metadata.version('mpi4py')}"


def _gpus() -> str:
    devices = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    found = (
        f"{torch.cuda.get_device_name(x)} ({architecture(current_target(x).capability)})"
        for x in devices
    )
    return (
        ", ".join(found) or "none, so ATen evaluates the kernels and Gloo carries the collectives"
    )


def _nccl() -> str:
    if not torch.distributed.is_nccl_available():
        raise FuserError("this build of torch has none")
    return ".".join(map(str, torch.cuda.nccl.version()))


def _kernel() -> str:
    x = torch.randn(33, 65, device="cuda" if torch.cuda.is_available() else "cpu")
    torch.testing.assert_close(fuser_dist.compile(torch.softmax)(x, -1), x.softmax(-1))
    return f"a softmax is right, {'in a generated kernel' if x.is_cuda else 'by ATen'}"
