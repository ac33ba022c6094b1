"""The one place that reads or writes environment variables."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

DUMPS = ("fusion", "sharding", "segments", "host_ir", "kernel_ir", "cuda")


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
    """Where compiled kernels are kept. It may not exist yet, or be writable."""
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


# Innermost first: torchrun may run under mpirun, and either of them in a Slurm allocation.
_LAUNCHERS = (
    ("torchrun", "RANK", "WORLD_SIZE"),
    ("mpirun", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
    ("mpirun", "PMI_RANK", "PMI_SIZE"),
)


def launcher() -> Launcher | None:
    """None in a process that was started on its own."""
    for name, rank, size in _LAUNCHERS:
        if rank in os.environ and size in os.environ:
            return Launcher(name, int(os.environ[rank]), int(os.environ[size]))
    return None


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


def set_defaults(settings: Mapping[str, str]) -> None:
    """Configures the libraries that take no other settings. The user's own values win."""
    for name, value in settings.items():
        os.environ.setdefault(name, value)
