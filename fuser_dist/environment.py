"""The one place that reads or writes environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

DUMPS = ("fusion", "sharding", "segments", "host_ir", "kernel_ir", "cuda")
_OF_RANKS = re.compile(r"(\w+_)?(RANK|WORLD_SIZE)$|(TORCHELASTIC|SLURM|OMPI_COMM|PMI|JSM)_")


def dumps() -> frozenset[str]:
    """The stages that `FUSER_DUMP` asks to have printed."""
    asked = {name.strip() for name in os.environ.get("FUSER_DUMP", "").split(",")} - {""}
    if unknown := asked - {*DUMPS, "all"}:
        raise ValueError(
            f"FUSER_DUMP names {', '.join(sorted(unknown))}; choose from {', '.join(DUMPS)} and all"
        )
    return frozenset(DUMPS if "all" in asked else asked)


def dump_directory() -> Path | None:
    """Where each rank writes its dumps; None sends rank 0's to stderr."""
    directory = os.environ.get("FUSER_DUMP_DIR")
    return Path(directory) if directory else None


def cache_directory() -> Path:
    """Where plans and kernels are kept. It may not exist yet, or be writable."""
    if directory := os.environ.get("FUSER_CACHE_DIR"):
        return Path(directory)
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "fuser_dist"


def timeout() -> float:
    """The seconds that a rank waits for the others before it ends the job."""
    text = os.environ.get("FUSER_TIMEOUT") or "600"
    if not text.replace(".", "", 1).isdecimal() or float(text) == 0:
        raise ValueError(f"FUSER_TIMEOUT must be a positive number of seconds, not {text!r}")
    return float(text)


@dataclass(frozen=True)
class Launcher:
    """What started this process, and as which of how many."""

    name: str
    rank: int
    size: int
    is_on_one_host: bool = False
    """False too where the launcher does not say."""


def launcher() -> Launcher | None:
    """None in a process that was started on its own.

    Innermost first: torchrun may run under mpirun, and either of them in a Slurm step.
    """
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _launcher("torchrun", "RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE")
    if is_under_open_mpi():
        return _launcher(
            "mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"
        )
    # The ranks of Hydra (MPICH, Intel MPI) inherit the Slurm variables of their host's proxy, and
    # those of `srun --mpi=pmi2` have PMI's. Only Hydra counts the ranks on a host.
    if "SLURM_STEP_NUM_TASKS" in os.environ and "MPI_LOCALNRANKS" not in os.environ:
        is_lone = os.environ["SLURM_STEP_NUM_TASKS"] == "1" or _was_typed_in_a_slurm_shell()
        return None if is_lone else _launcher("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS")
    return _launcher("mpirun", "PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS")


@contextmanager
def without_launcher() -> Iterator[None]:
    """Within it, a library takes this process for one that was started on its own."""
    hidden = {name: os.environ.pop(name) for name in list(os.environ) if _OF_RANKS.match(name)}
    try:
        yield
    finally:
        os.environ.update(hidden)


def is_under_open_mpi() -> bool:
    return "OMPI_COMM_WORLD_RANK" in os.environ


def _launcher(name: str, rank: str, size: str, neighbours: str = "") -> Launcher | None:
    if rank not in os.environ or size not in os.environ:
        return None
    is_on_one_host = os.environ.get(neighbours) == os.environ[size]
    return Launcher(name, int(os.environ[rank]), int(os.environ[size]), is_on_one_host)


def _was_typed_in_a_slurm_shell() -> bool:
    """`srun --pty` gives task 0 a terminal, where a shell puts each command in its own group."""
    has_terminal = "SLURM_PTY_PORT" in os.environ and os.environ.get("SLURM_PROCID") == "0"
    return has_terminal and os.environ.get("SLURM_TASK_PID") != str(os.getpgrp())


@dataclass(frozen=True)
class StoreAddress:
    host: str
    port: int
    is_served: bool
    """Whether the launcher runs the store, as torchrun does; otherwise rank 0 must."""
    attempt: str


def store_address(launcher: Launcher) -> StoreAddress:
    """Where the ranks of torchrun or srun meet."""
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    if launcher.name == "srun":
        # The first name of a list such as "gpu[07-09,12],cpu3".
        nodes = re.sub(r"\[(\d+)[^]]*]", r"\1", os.environ.get("SLURM_STEP_NODELIST", ""))
        is_alone = os.environ.get("SLURM_STEP_NUM_NODES") == "1"
        host = host or ("127.0.0.1" if is_alone else nodes.partition(",")[0])
        job, step = (int(os.environ.get(name, 0)) for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
        port = port or str(15000 + (16 * job + step) % 16000)
    if not host or not port:
        raise ValueError("RANK and WORLD_SIZE are set, so MASTER_ADDR and MASTER_PORT must be too")
    is_served = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return StoreAddress(
        host, int(port), is_served, os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    )


def gloo_interface() -> str | None:
    """The first that the user has named."""
    return os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0] or None


def prefer_expandable_segments() -> None:
    """Before CUDA starts. Tiles that fill a GPU leave torch's fixed segments too full of holes."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        set_defaults({"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"})


def cublas_settings() -> dict[str, str]:
    """A program that asks for deterministic algorithms sets these, and other ranks need them."""
    return {name: value for name, value in os.environ.items() if name.startswith("CUBLAS")}


def set_defaults(settings: Mapping[str, str]) -> None:
    """Configures the libraries that take no other settings. The user's own values win."""
    for name, value in settings.items():
        os.environ.setdefault(name, value)
