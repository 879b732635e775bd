"""What `create` checks before it downloads anything."""

from __future__ import annotations

import os
import re
import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from dsenv.errors import InputError, NoFitError, SurroundingsError
from dsenv.install.environment import Prefix
from dsenv.install.package_source import LockedFile, Remote, Supply, remote_files
from dsenv.install.swap import beside
from dsenv.lock.fit import misfits
from dsenv.lock.model import CondaFile, Lock
from dsenv.machine.detect import detect_machine
from dsenv.machine.host import host_glibc, host_platform
from dsenv.metadata.nvcc import nvcc_version
from dsenv.model.machine import Machine
from dsenv.table.model import Table
from dsenv.util.files import cache_dir

# conda packages have 255 bytes of room for the prefix in their binaries.
_LONGEST_PREFIX = 200
# About how many times its size a file unpacks to.
_UNPACKED_WHEEL, _UNPACKED_CONDA = 1.8, 4.5


def check_folder(prefix: Prefix) -> None:
    if odd := re.search(r"[^\w./+@~-]", str(prefix.root)):
        raise InputError(
            "bad-prefix",
            f"The path {prefix.root} holds {odd[0]!r}. g++, nvcc and torch's build files split or misread such paths.",
            "Choose another place with -p.",
        )
    if len(bytes(prefix.root)) > _LONGEST_PREFIX:
        message = f"The path {prefix.root} is over {_LONGEST_PREFIX} bytes, more than conda packages can be moved to."
        raise InputError("bad-prefix", message, "Choose a shorter one with -p.")
    if prefix.root.parent.is_dir() and not os.access(prefix.root.parent, os.W_OK):
        message = f"{prefix.root.parent} is not writable, and dsenv works beside the environment as well as in it."
        raise SurroundingsError("permission-denied", message, "Choose a place inside a folder of your own with -p.")
    for place in (prefix, beside(prefix, "new"), beside(prefix, "old")):
        if place.root.exists() and not place.is_ours and (not place.root.is_dir() or any(place.root.iterdir())):
            message = f"{place.root} is not empty, and dsenv did not make it. Nothing was changed."
            raise InputError("prefix-not-empty", message, "Choose another place with -p, or remove it yourself.")


def check_replaceable(prefix: Prefix) -> None:
    if os.path.ismount(prefix.root):
        message = f"{prefix.root} is a mount point, so a successor cannot take its place. Nothing was changed."
        raise InputError("bad-prefix", message, f"Use a folder inside it, such as -p {prefix.root}/env.")


def check_machine(lock: Lock, table: Table, *, ignore_gpu: bool) -> Machine:
    """Return this machine, as far as it was looked at."""
    platform, glibc = host_platform(), host_glibc()
    if not platform or not glibc:
        raise NoFitError(
            "wrong-machine", f"The lock is for {lock.target.platform} with glibc, which this machine is not."
        )
    machine = Machine(platform, glibc)
    if problems := misfits(lock, machine, table):
        raise NoFitError(
            "wrong-machine", _listed(problems), "Solve again on this machine, or with its --platform and --glibc."
        )
    if lock.stack.cuda and not ignore_gpu:
        hint = "Solve again for this machine. To create the environment for other nodes, pass --ignore-gpu."
        try:
            machine = detect_machine(table)
        except (InputError, SurroundingsError) as error:
            raise type(error)(
                error.code, error.message, "To create the environment all the same, pass --ignore-gpu."
            ) from error
        if problems := misfits(lock, machine, table):
            raise NoFitError("wrong-machine", _listed(problems), hint)
    return machine


def _listed(problems: list[str]) -> str:
    return "The lock does not fit this machine:" + "".join(f"\n  - {problem}" for problem in problems)


def check_site_toolkit(lock: Lock, cuda_home: str) -> None:
    found = nvcc_version(Path(cuda_home))
    if str(found) != lock.stack.cuda:
        raise NoFitError(
            "toolkit-changed",
            f"The lock was solved around nvcc {lock.stack.cuda}, and {cuda_home} now holds nvcc {found}.",
            f"Point --cuda-home at a {lock.stack.cuda} toolkit, or solve again.",
        )


def check_room(lock: Lock, supply: Supply, missing: Sequence[Remote], prefix: Prefix) -> None:
    """The cache takes the files and their contents. On its filesystem an environment is only hard links."""
    cache, parent = cache_dir(), prefix.root if prefix.root.exists() else prefix.root.parent
    sizes = {remote.file: remote.size for remote in missing}
    unpacked_names = {path.parent.name for path in cache.glob("conda/*/info")}
    to_fetch = to_unpack = whole = 0.0
    for file in remote_files(lock):
        path = supply.path(file)
        unpacked = (sizes[file] if file in sizes else path.stat().st_size) * (
            _UNPACKED_CONDA if isinstance(file, CondaFile) else _UNPACKED_WHEEL
        )
        whole += unpacked
        if file in sizes:
            partial = path.with_name("partial")
            to_fetch += max(0, sizes[file] - (partial.stat().st_size if partial.exists() else 0))
        if file in sizes or not _is_unpacked(file, unpacked_names):
            to_unpack += unpacked
    apart = cache.stat().st_dev != parent.stat().st_dev
    check_space([(cache, to_fetch + to_unpack), (parent, whole if apart else 0)])


def _is_unpacked(file: LockedFile, names: set[str]) -> bool:
    start = f"{file.name}-{file.version}-"
    return any(name.startswith(start) for name in names)


def check_space(needs: Iterable[tuple[Path, float]]) -> None:
    """Each need is a place and its bytes. Those on one filesystem add up."""
    totals: Counter[int] = Counter()
    places = {}
    for path, size in needs:
        existing = next(folder for folder in (path, *path.parents) if folder.exists())
        totals[existing.stat().st_dev] += int(size)
        places[existing.stat().st_dev] = existing
    for device, total in totals.items():
        free = shutil.disk_usage(places[device]).free
        if free < total:
            raise SurroundingsError(
                "disk-full",
                f"About {total / 1e9:.2f} GB are needed at {places[device]}, and {free / 1e9:.2f} GB are free.",
                "Free some (`dsenv cache prune`), or move the cache with DSENV_CACHE_DIR and the environment with -p.",
            )
