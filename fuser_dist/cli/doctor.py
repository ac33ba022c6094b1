"""Report MPI, NCCL, the GPUs and NVRTC, and run a small collective and a kernel."""

from __future__ import annotations

import argparse
import importlib.metadata
import subprocess
import sys
from collections.abc import Callable

import torch

import fuser_dist
from fuser_dist import environment
from fuser_dist.codegen import current_target
from fuser_dist.codegen.nvrtc import architecture, compiler_version
from fuser_dist.errors import FuserError
from fuser_dist.launch import mpirun_command

_SECONDS = 180


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It has none."""


def main(options: argparse.Namespace) -> int:
    """Only a GPU needs NCCL and NVRTC, and torchrun can stand in for MPI."""
    if launcher := environment.launcher():
        raise FuserError(f"doctor starts its own ranks: run it without {launcher.name}")
    has_gpu = torch.cuda.is_available()
    checks: list[tuple[str, Callable[[], str], bool]] = [
        ("torch", lambda: f"{torch.__version__}, Python {sys.version.split()[0]}", True),
        ("MPI", _mpi, False),
        ("GPUs", _gpus, False),
        ("NCCL", _nccl, has_gpu),
        ("NVRTC", lambda: ".".join(map(str, compiler_version())), has_gpu),
        ("cache", lambda: str(environment.cache_directory()), False),
        ("kernel", _kernel, True),
        ("collective", _collective, True),
    ]
    failed = False
    for name, check, is_needed in checks:
        try:
            finding = check()
        except Exception as error:
            finding = f"{'FAILED' if is_needed else 'absent'}: {' '.join(str(error).split())}"
            failed |= is_needed
        print(f"{name:<12}{finding}", flush=True)
    return failed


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


def _collective() -> str:
    try:
        launcher = [*mpirun_command(2), sys.executable]
    except FuserError:
        launcher = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
    update = ["-m", "fuser_dist.cli", "run", "--tokens", "6", "--channels", "4", "--dtype", "fp32"]
    done = subprocess.run([*launcher, *update], capture_output=True, text=True, timeout=_SECONDS)
    if done.returncode:
        raise FuserError(done.stderr[-600:])
    return "a triangle update on two ranks is right"
