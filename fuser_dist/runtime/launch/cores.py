"""The CPU cores that a rank may use."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path


def unbind() -> None:
    """Gives a rank that is bound to one core all those of its launcher.

    Open MPI binds so by default, and then Python, autograd, NCCL's proxy and NVRTC take turns.
    """
    own = os.sched_getaffinity(0)
    with suppress(OSError):
        if len({_core_of(cpu) for cpu in own}) == 1:
            allowed = os.sched_getaffinity(_launcher())
            for thread in os.listdir("/proc/self/task"):
                os.sched_setaffinity(int(thread), allowed | own)


def _core_of(cpu: int) -> str:
    return Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list").read_text()


def _launcher() -> int:
    """The nearest ancestor that is not part of this rank, as a wrapper script would be."""
    process = os.getppid()
    while b"OMPI_COMM_WORLD_RANK=" in Path(f"/proc/{process}/environ").read_bytes():
        # The parent is the second field after the name, which may hold any character.
        process = int(Path(f"/proc/{process}/stat").read_bytes().rpartition(b")")[2].split()[1])
    return process
