"""Tell whether an environment is behind its lock, or that lock behind its inputs."""

from __future__ import annotations

import shlex
from pathlib import Path

from dsenv.errors import DsenvError
from dsenv.install.build_settings import read_settings
from dsenv.install.environment import Environment
from dsenv.install.origin import read_origin
from dsenv.lock.check import why_stale
from dsenv.lock.read import read_lock, read_locks
from dsenv.lock.write import dump_lock
from dsenv.project.manifest import REQUIREMENTS, SETUP_FILES
from dsenv.project.root import LOCK, MANIFEST, PREFIX, PYPROJECT
from dsenv.table.load import load_table
from dsenv.util.text import noting_reads
from dsenv.workspace import verdicts


def lock_file_of(environment: Environment) -> Path | None:
    """Return the lock that the environment was made from. A copy of a project does not follow the original's."""
    origin = read_origin(environment)
    if origin and not _was_moved(environment):
        return Path(origin.lock_file) if origin.lock_file else None
    return environment.home.with_name(LOCK) if environment.home.name == PREFIX else None


def _was_moved(environment: Environment) -> bool:
    return read_settings(environment).get("prefix") not in (None, str(environment.prefix), str(environment.home))


def warning_for(environment: Environment) -> str:
    """Return a line for the user, or "" if all is in step. It is kept for as long as the files are unchanged."""
    lock_file = lock_file_of(environment)
    watched = [environment.origin, environment.settings]
    warning = ""
    if lock_file:
        watched += [
            lock_file,
            *(lock_file.with_name(name) for name in (MANIFEST, PYPROJECT, REQUIREMENTS, *SETUP_FILES)),
        ]
        with noting_reads() as paths:
            warning = _warning(environment, lock_file) if lock_file.exists() else ""
        watched += paths
    verdicts.save(str(environment.prefix), warning, list(map(str, watched)))
    return warning


def _warning(environment: Environment, lock_file: Path) -> str:
    origin = read_origin(environment)
    is_usual = environment.home == lock_file.with_name(PREFIX)
    name = lock_file.name if is_usual else str(lock_file)
    sync = "dsenv run --sync" if is_usual else f"dsenv run -p {shlex.quote(str(environment.home))} --sync"
    if _was_moved(environment):
        return f"The environment was made in another folder, and still uses that. `{sync} true` makes it anew."
    try:
        locks = read_locks(lock_file)
        if why := why_stale(lock_file, locks, load_table()):
            return f"{name} is behind its inputs: {why}. `{sync} true` updates it and the environment."
        wanted = [lock for lock in locks.values() if len(locks) == 1 or not origin or origin.env in ("", lock.name)]
        if dump_lock(read_lock(environment.lock)) not in map(dump_lock, wanted):
            return f"The environment is behind {name}. `{sync} true` updates it."
    except DsenvError as error:
        return f"Whether the environment is up to date is not known: {' '.join(error.message.split())}"
    except OSError as error:
        return f"Whether the environment is up to date is not known: {error.strerror}."
    return ""
