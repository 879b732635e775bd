"""Tell whether a job may still run from an environment.

Each process that starts from a generation adds a line to a note for its node. File locks would not do: on many cluster
filesystems, no other node sees them.
"""

from __future__ import annotations

import contextlib
import os
import stat
import time
from pathlib import Path

from dsenv.errors import NoFitError
from dsenv.install.environment import Environment
from dsenv.runtime.settings import host_key, start_time
from dsenv.util.variables import number_in

_LONGEST_JOB_DAYS = 30


def start_noting(generation: Environment) -> None:
    """Make the folder for the notes. Whoever may read the environment may leave one, as they may run a job from it."""
    generation.jobs.mkdir(exist_ok=True)
    mode = stat.S_IMODE(generation.jobs.stat().st_mode)
    with contextlib.suppress(OSError):  # it may be a colleague's
        generation.jobs.chmod(mode | (mode & 0o044) >> 1 | stat.S_ISVTX)


def possible_user(generation: Environment) -> str:
    """Return a process or a node that may still use the generation, or "" if there is none."""
    if process := local_process(generation) or _process_with_path_to(generation):
        return f"process {process}"
    for note in generation.jobs.glob("*"):
        host = note.name.rpartition(".")[0]
        if host == host_key() and os.access(note, os.R_OK) and stat.S_ISREG(note.lstat().st_mode):
            if running := next(filter(_is_running, note.read_text(errors="replace").splitlines()), ""):
                return f"process {running.split()[0]}"
        elif time.time() - note.lstat().st_mtime < longest_job_seconds():  # whether it has ended cannot be seen
            return f"a job on {host.rpartition('.')[0]}"
    return ""


def refuse_while_used(environment: Environment) -> None:
    """Guard a change that the environment's processes would not survive: a move, or the switch away from format 1."""
    if process := local_process(environment):
        message = (
            f"Process {process} runs from {environment.home}, and this update would take its files away. "
            "Nothing was changed."
        )
        raise NoFitError("environment-in-use", message, "Wait for the process, or choose another place with -p.")


def longest_job_seconds() -> int:
    return int(number_in("DSENV_LONGEST_JOB_DAYS", _LONGEST_JOB_DAYS, "days") * 86400)


def local_process(environment: Environment) -> int | None:
    """Return a process on this machine whose program is in the environment. It may have left no note."""
    for link in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.readlink(link / "exe").startswith(f"{environment.prefix}/"):
                return int(link.name)
    return None


def _process_with_path_to(generation: Environment) -> int | None:
    """Return a process on this machine that would start the generation's programs, such as a script between two."""
    programs = os.fsencode(f"{generation.prefix}/bin")
    for variables in Path("/proc").glob("[0-9]*/environ"):
        with contextlib.suppress(OSError):
            if programs in variables.read_bytes():
                return int(variables.parent.name)
    return None


def _is_running(line: str) -> bool:
    process, _, started = line.partition(" ")
    if not process.isdecimal() or len(process) > 8:
        return False
    try:
        os.kill(int(process), 0)
    except ProcessLookupError:
        return False
    except PermissionError:  # another user's, and /proc may hide it
        pass
    return start_time(int(process)) in (started, "")
