"""Give an environment bytecode, so that a job need not compile torch at each start where it cannot write any.

Python trusts a file of bytecode only while its source has the recorded size and time. Installing keeps both, so one
environment's bytecode serves the next, and an edit makes it void.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.install.records import wheel_files
from dsenv.lock.model import Lock
from dsenv.util import process
from dsenv.util.files import cache_part, drafting, link_or_copy, walk
from dsenv.util.threads import cores, in_parallel

_FILES_IN_A_BATCH = 1000


def compile_all(environment: Environment, lock: Lock) -> None:
    """Compile what has no bytecode yet. Some packages ship files that are not Python, so a failure passes."""
    site_packages = environment.site_packages(lock.stack.python)
    paths = [entry.path for entry in walk(site_packages) if entry.name.endswith(".py")]
    batches = [paths[start : start + _FILES_IN_A_BATCH] for start in range(0, len(paths), _FILES_IN_A_BATCH)]
    command = [str(environment.python), "-I", "-S", "-m", "compileall", "-qq", "-i", "-"]
    in_parallel(lambda batch: process.run(command, stdin="\n".join(batch)), batches, cores())


def take_from_cache(environment: Environment, lock: Lock, only: Collection[str] | None = None) -> None:
    site_packages = environment.site_packages(lock.stack.python)
    for name, folder in _folders(lock).items():
        if folder.is_dir() and (only is None or name in only):
            for entry in walk(folder):
                if entry.is_file():
                    _put(entry.path, f"{site_packages}{entry.path.removeprefix(str(folder))}")


def keep_in_cache(environment: Environment, lock: Lock) -> None:
    site_packages, folders = environment.site_packages(lock.stack.python), _folders(lock)
    for name, path in _compiled(site_packages, lock):
        if name in folders:
            _put(f"{site_packages}/{path}", f"{folders[name]}/{path}")


def _folders(lock: Lock) -> dict[str, Path]:
    return {file.name: cache_part("bytecode") / f"{file.sha256}-{lock.stack.python}" for file in lock.pypi}


def _compiled(site_packages: Path, lock: Lock) -> Iterator[tuple[str, str]]:
    """Yield each file of bytecode that is there, after the name of its package."""
    ending = f".cpython-{lock.stack.python.replace('.', '')}.pyc"
    for file in wheel_files(site_packages):
        folder, name = os.path.split(file.path)
        path = os.path.join(folder, "__pycache__", name.removesuffix(".py") + ending)
        if name.endswith(".py") and not path.startswith("..") and os.path.exists(f"{site_packages}/{path}"):
            yield file.package, path


def _put(source: str, target: str) -> None:
    """Whatever fails here costs only time."""
    with contextlib.suppress(OSError):
        if os.path.exists(target) and os.stat(target).st_mtime_ns == os.stat(source).st_mtime_ns:
            return
        os.makedirs(os.path.dirname(target), exist_ok=True)
        with drafting(Path(target)) as draft:
            link_or_copy(source, draft)
            os.replace(draft, target)
