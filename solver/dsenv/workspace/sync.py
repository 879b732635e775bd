"""Tell whether an environment is behind its lock, or that lock behind its inputs."""

from __future__ import annotations

import os
from pathlib import Path

from dsenv.errors import DsenvError
from dsenv.inputs.manifest import CONDA_FILES, REQUIREMENTS
from dsenv.inputs.root import MANIFEST, PYPROJECT, SETUP_FILES
from dsenv.install.environment import Environment
from dsenv.install.generations.belongings import Belongings
from dsenv.install.generations.folder import Generations
from dsenv.install.place import former_place, lock_file_of
from dsenv.install.state import read_origin
from dsenv.install.toolkit.build_settings import editables_digest, read_settings
from dsenv.lock.check.whole import why_stale
from dsenv.lock.format.read import read_lock, read_locks
from dsenv.lock.format.write import dump_lock
from dsenv.lock.model import own_folders
from dsenv.table.model import Table
from dsenv.util.text import comma_list, noting_reads
from dsenv.workspace import verdicts


def why_behind(generations: Generations, table: Table) -> str:
    """Return why the environment is not what the files describe, or "".

    That it is in step is remembered, with a note on what was installed by hand, for as long as the files are unchanged.
    """
    environment = generations.require_current()
    if former := former_place(generations, environment):
        return f"The environment was made as {former}."
    lock_file = lock_file_of(generations, environment)
    watched = [environment.origin, environment.settings, environment.prefix / "conda-meta"]
    watched += environment.prefix.glob("lib/python3.*/site-packages")
    if lock_file:
        watched += [
            lock_file,
            *map(lock_file.with_name, (MANIFEST, PYPROJECT, REQUIREMENTS, *SETUP_FILES, *CONDA_FILES)),
        ]
    if lock_file and lock_file.exists():
        with noting_reads() as paths:
            why = _why_behind(environment, lock_file, table)
        if why:
            return why
        folders = [lock_file.parent / package.path for package in own_folders(read_lock(environment.lock))]
        watched += [*paths, *(folder / name for folder in folders for name in (PYPROJECT, *SETUP_FILES))]
    verdicts.save(str(environment.prefix), str(generations.named.parent), note_on(environment), list(map(str, watched)))
    return ""


def note_on(environment: Environment) -> str:
    """Return a line that names the packages that were installed by hand, or ""."""
    listed = [f"{name} {version}" for name, version in Belongings(environment).packages.items()]
    return f"Installed by hand, and not in the lock: {comma_list(listed)}." if listed else ""


def _why_behind(environment: Environment, lock_file: Path, table: Table) -> str:
    origin = read_origin(environment)
    name = os.path.relpath(lock_file)
    try:
        locks, installed = read_locks(lock_file), read_lock(environment.lock)
        if why := why_stale(lock_file, locks, table):
            return f"{name} is behind its inputs: {why}."
        wanted = [lock for lock in locks.values() if len(locks) == 1 or not origin or origin.env in ("", lock.name)]
        if dump_lock(installed) not in map(dump_lock, wanted):
            return f"The environment is behind {name}."
        installed_as = read_settings(environment).get("project")
        if installed_as and installed_as != editables_digest(installed, lock_file.resolve().parent):
            return "A package that is installed in place has another version, other commands or other packages."
        if replaced := Belongings(environment).replaced():
            return f"Another release of {comma_list(replaced)} was installed by hand than {name} has."
    except DsenvError as error:
        return f"Whether the environment is up to date is not known: {' '.join(error.message.split())}"
    except OSError as error:
        return f"Whether the environment is up to date is not known: {error.strerror}."
    return ""
