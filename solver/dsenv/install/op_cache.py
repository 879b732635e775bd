"""Carry what a smoke build compiled, ops and bytecode, through the cache to the next environment that can use it."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import zipfile
from collections.abc import Iterable
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Prefix
from dsenv.install.toolchain import toolchain_digest
from dsenv.lock.model import Lock
from dsenv.util.files import cache_dir, replacing

_WORTH_KEEPING = 50  # newly compiled modules


def _folder(lock: Lock) -> Path:
    return cache_dir() / "ops" / toolchain_digest(lock)


def _bytecode(lock: Lock) -> Path:
    """For exactly these packages."""
    packages = " ".join(sorted(f"{package.source} {package.sha256}" for package in lock.python_packages))
    return _folder(lock) / f"bytecode-{hashlib.sha256(packages.encode()).hexdigest()[:32]}.zip"


def lend(prefix: Prefix, lock: Lock) -> None:
    """Neither is taken on trust: the environment checks an object's key and hash, and Python a source's time."""
    with contextlib.suppress(OSError):
        os.utime(_folder(lock))  # pruning goes by last use
        shutil.copytree(_folder(lock) / "ops", prefix.ops, dirs_exist_ok=True)
    with contextlib.suppress(OSError, zipfile.BadZipFile), zipfile.ZipFile(_bytecode(lock)) as archive:
        for name in archive.namelist():
            if (
                name.endswith(".pyc")
                and ".." not in name
                and (path := prefix.root / name.lstrip("/")).parents[1].is_dir()
            ):
                content = archive.read(name)  # which checks it
                path.parent.mkdir(exist_ok=True)
                path.unlink(missing_ok=True)  # it may be a hard link into the cache
                path.write_bytes(content)


def collect(prefix: Prefix, lock: Lock, since: float) -> None:
    """`since` is when the smoke build began."""
    with contextlib.suppress(OSError):
        _folder(lock).mkdir(parents=True, exist_ok=True)
        shutil.copytree(prefix.ops, _folder(lock) / "ops", dirs_exist_ok=True)
    files = list(_bytecode_of_linked_sources(prefix.site_packages(lock.stack.python).parent))
    if sum(os.stat(path).st_mtime > since for path in files) > _WORTH_KEEPING:
        with (
            contextlib.suppress(SurroundingsError),
            replacing(_bytecode(lock)) as draft,
            zipfile.ZipFile(draft, "w", strict_timestamps=False) as archive,
        ):
            for path in files:
                archive.write(path, os.path.relpath(path, prefix.root))


def _bytecode_of_linked_sources(folder: Path) -> Iterable[str]:
    """Only a source that is a hard link into the cache will be the same, with the same time, in the next one."""
    for parent, _, names in os.walk(folder):
        for name in names if parent.endswith("/__pycache__") else ():
            with contextlib.suppress(FileNotFoundError):
                source = os.stat(f"{parent}/../{name.partition('.')[0]}.py")
                if name.endswith(".pyc") and source.st_nlink > 1 and os.stat(f"{parent}/{name}").st_nlink == 1:
                    yield f"{parent}/{name}"
