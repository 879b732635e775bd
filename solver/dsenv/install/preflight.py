"""What `create` checks about the folder and the machine before it downloads anything."""

from __future__ import annotations

import os
import re
from pathlib import Path

from dsenv.errors import InputError, NoFitError, SurroundingsError
from dsenv.install.environment import Environment
from dsenv.lock.check.manifest import command_to_add
from dsenv.lock.model import Lock
from dsenv.lock.suitability import locked_rows, misfits
from dsenv.machine.detect import detect_machine
from dsenv.machine.forward_compat import as_cuda_sees_it
from dsenv.machine.host import host_glibc, host_platform
from dsenv.metadata.nvcc import nvcc_version
from dsenv.model.machine import Machine, Target
from dsenv.stack.cautions import Cautions
from dsenv.table.model import Table
from dsenv.util.text import bullet_list

# conda packages have 255 bytes of room for the prefix in their binaries.
_LONGEST_PREFIX = 200


def check_folder(environment: Environment) -> None:
    """Refuse a path that compilers cannot use, and a folder that holds something other than a dsenv environment."""
    prefix = environment.prefix
    if why := why_unusable(prefix):
        raise InputError("bad-prefix", f"The path {prefix} {why}.", "Choose another place with -p.")
    if prefix.parent.is_dir() and not os.access(prefix.parent, os.W_OK):
        message = f"{prefix.parent} is not writable, and dsenv works beside the environment as well as in it."
        raise SurroundingsError("permission-denied", message, "Choose a place inside a folder of your own with -p.")
    for place in (environment, environment.sibling("new"), environment.sibling("old")):
        if not place.is_ours and not _is_free(place.prefix):
            message = f"{place.prefix} is not empty, and dsenv did not make it. Nothing was changed."
            raise InputError("prefix-not-empty", message, "Choose another place with -p, or remove it yourself.")


def why_unusable(prefix: Path) -> str:
    if odd := re.search(r"[^\w./+@~-]", str(prefix)):
        return f"holds {odd[0]!r}. g++, nvcc and torch's build files split or misread such paths"
    if len(bytes(prefix)) > _LONGEST_PREFIX:
        return f"is over {_LONGEST_PREFIX} bytes, more than conda packages can be moved to"
    return ""


def _is_free(path: Path) -> bool:
    return not path.exists() or (path.is_dir() and not any(path.iterdir()))


def check_platform(target: Target) -> None:
    if target.platform != host_platform():
        raise NoFitError("wrong-machine", f"The target is {target.platform}, which this machine is not.")


def check_machine(lock: Lock, table: Table, lock_file: str, *, ignore_gpu: bool) -> Machine:
    """Refuse a machine that the lock does not fit. Return this machine, with its GPUs if they were looked at."""
    platform, glibc = host_platform(), host_glibc()
    if not platform or not glibc:
        message = f"The lock is for {lock.target.platform} with glibc, which this machine is not."
        raise NoFitError("wrong-machine", message)
    machine = Machine(platform, glibc)
    _require_fit(lock, machine, table, lock_file)
    if ignore_gpu or not lock.stack.cuda:
        return machine
    try:
        machine = detect_machine(table)
    except (InputError, SurroundingsError) as error:
        hint = "To create the environment all the same, pass --ignore-gpu."
        raise type(error)(error.code, error.message, hint) from error
    if misfits(lock, machine, table):
        machine = as_cuda_sees_it(machine, table)
    _require_fit(lock, machine, table, lock_file)
    return machine


def new_cautions(lock: Lock, machine: Machine, table: Table) -> list[str]:
    """Return the warnings about this machine's GPUs that `solve` could not give, as the lock is for other models."""
    torch = locked_rows(lock, table).get("torch")
    if not torch or any(Cautions.of(table, lock.target.machines, lock.request.overrides).against(torch)):
        return []
    return list(Cautions.of(table, [machine], lock.request.overrides).warnings(torch))


def _require_fit(lock: Lock, machine: Machine, table: Table, lock_file: str) -> None:
    problems = misfits(lock, machine, table)
    if not problems:
        return
    hint = "Solve again for this machine."
    if lock_file:
        flags = "--gpu auto" if lock.target.gpus else "--gpu none"
        hint = f"To add an environment for this machine: {command_to_add(os.path.relpath(lock_file), 'here', flags)}"
    if machine.gpus:
        hint = f"To create the environment for other nodes, pass --ignore-gpu. {hint}"
    raise NoFitError("wrong-machine", f"The lock does not fit this machine:{bullet_list(problems)}", hint)


def check_site_toolkit(lock: Lock, cuda_home: str) -> None:
    found = nvcc_version(Path(cuda_home))
    if str(found) != lock.stack.cuda:
        raise NoFitError(
            "toolkit-changed",
            f"The lock was solved around nvcc {lock.stack.cuda}, and {cuda_home} now holds nvcc {found}.",
            f"Point --cuda-home at a {lock.stack.cuda} toolkit, or solve again.",
        )
