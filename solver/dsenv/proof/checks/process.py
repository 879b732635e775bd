"""The process that a check runs in: what it inherits, where its ranks meet, and how it ends."""

from __future__ import annotations

import contextlib
import glob
import importlib
import os
import re
import shutil
import socket
import sys
from importlib.machinery import SourceFileLoader
from typing import Any, NoReturn

_OF_LAUNCHERS = re.compile(
    r"(SLURM|PMI|PMIX|ACCELERATE|TORCHELASTIC|MASTER|LOCAL|GROUP|ROLE|CROSS|MV2_COMM|OMPI_COMM|HYDRA)_.*"
    r"|RANK|NODE_RANK|WORLD_SIZE|MPI_LOCAL.*"
)
# On a CPU, DeepSpeed gives each rank a buffer of 66 MiB in /dev/shm. A tiny model does with less, as under Docker.
_LEAST_BUFFER = 60 << 20
_own_ports: list[int] = []


class Skipped(Exception):
    """Raised by a check that cannot be made here, with the reason."""


def keep_bytecode_out_of_projects() -> None:
    """Write bytecode only for the environment's own files. A project's folder stays as it is."""
    write, own = SourceFileLoader.set_data, os.path.join(sys.prefix, "")

    def write_if_own(loader: SourceFileLoader, path: str, *arguments: Any, **options: Any) -> None:
        if path.startswith(own):
            write(loader, path, *arguments, **options)

    SourceFileLoader.set_data = write_if_own  # type: ignore[assignment, method-assign]


def forget_launcher() -> None:
    """Make this process no part of the job in which dsenv was started."""
    is_under_mpirun = "OMPI_COMM_WORLD_SIZE" in os.environ  # otherwise, OMPI_ variables are the user's settings
    for name in list(os.environ):
        if _OF_LAUNCHERS.fullmatch(name) or (is_under_mpirun and name.startswith("OMPI_")):
            del os.environ[name]


def free_local_port() -> int:
    """Return a port for a job's ranks to meet at. Skip if there is none, as torch would wait ten minutes for it."""
    try:
        with socket.socket() as listener:
            listener.bind(("127.0.0.1", 0))
            listener.listen()
            socket.create_connection(listener.getsockname(), timeout=10).close()
            _own_ports.append(listener.getsockname()[1])
    except OSError as error:
        raise Skipped(f"a job needs the loopback interface, which does not work here ({error})") from error
    return _own_ports[-1]


def room_for_cpu_ranks() -> int:
    """Return how many of DeepSpeed's ranks on a CPU fit into /dev/shm. One more would crash."""
    return shutil.disk_usage("/dev/shm").free // _LEAST_BUFFER if os.path.isdir("/dev/shm") else 0


def become_rank_0() -> None:
    """Set what a launcher sets for a job with one rank."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", LOCAL_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_local_port()))


def leave(status: int) -> NoReturn:
    """Exit at once, end what this process has started, and free the memory that DeepSpeed would leave in /dev/shm.

    No destructor runs: that of a half-built optimizer would print the misleading `ds_opt_adam` error.
    """
    with contextlib.suppress(Exception):
        sys.stdout.flush()
        sys.stderr.flush()
    with contextlib.suppress(Exception):
        psutil = importlib.import_module("psutil")
        children = psutil.Process().children(recursive=True)
        for child in children:  # ninja passes this on to its compilers
            child.terminate()
        for child in psutil.wait_procs(children, timeout=0.5)[1]:
            child.kill()
    for port in _own_ports:
        for buffer in glob.glob(f"/dev/shm/deepspeed_allreduce_buffer_{os.getuid()}_127.0.0.1_{port}_*"):
            with contextlib.suppress(OSError):
                os.unlink(buffer)
    os._exit(status)
