"""The commands that start jobs, as users type them. All traffic stays on this machine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fuser_dist.runtime.launch import mpirun_command

HERE = Path(__file__).parent
# scripts/test puts these aside, where they change no one's mpirun or libmpi.
MPICH, SLURM = Path(sys.prefix, "mpich"), Path(sys.prefix, "slurm")
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]

_NAMESPACES = ["unshare", "--net", "--uts", "--mount", "--pid", "--kill-child", "--mount-proc"]
_OPEN_MPI = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
}


def mpirun(*options):
    """With none of the options that our own commands give it."""
    return [mpirun_command(1)[0], *map(str, options)]


def mpich(*options, library=True):
    """Without its `library`, mpi4py loads Open MPI's."""
    if not MPICH.exists():
        pytest.skip("needs MPICH, which scripts/test installs")
    settings = [f"MPI4PY_LIBMPI={MPICH}/lib/libmpi.so"] if library else []
    return ["env", *settings, f"{MPICH}/bin/mpiexec", *map(str, options)]


def on_two_hosts(*command):
    isolated = [*_NAMESPACES, *(["--map-root-user"] if os.geteuid() else [])]
    link = ["sh", "-c", "ip link add name a type veth peer name b"]
    if subprocess.run([*isolated, *link], capture_output=True).returncode:
        pytest.skip("needs network namespaces")
    return [*isolated, "bash", HERE / "two_hosts.sh", *command]


def with_slurm(*command):
    if not SLURM.exists() or os.geteuid():
        pytest.skip("needs root, and Slurm, which scripts/test --all unpacks")
    return on_two_hosts("bash", HERE / "slurm.sh", SLURM, *command)


def run(command, folder, seconds=240, **variables):
    """The finished process, with all that it printed in `stdout`."""
    # An earlier test may have called `init_mesh` in this process.
    inherited = {name: x for name, x in os.environ.items() if not name.endswith("_SOCKET_IFNAME")}
    with subprocess.Popen(
        command,
        cwd=folder,
        env=inherited | _OPEN_MPI | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        try:
            printed, _ = process.communicate(timeout=seconds)
        finally:
            # A launcher must have the time to end its ranks, while unshare heeds only SIGKILL.
            process.kill() if command[0] == "unshare" else process.terminate()
    return subprocess.CompletedProcess(command, process.returncode, printed)


def listening(process_id):
    """The addresses, as the kernel writes them: loopback is 0100007F."""
    sockets = {fd.resolve().name for fd in Path(f"/proc/{process_id}/fd").iterdir()}
    for table in Path(f"/proc/{process_id}/net").glob("tcp*"):
        for _, local, _, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            if state == "0A" and f"socket:[{rest[5]}]" in sockets:
                yield local.partition(":")[0]
