"""Tell quickly whether an environment's files have changed, by their names, sizes, modes and times."""

from __future__ import annotations

import contextlib
import os

from dsenv.errors import SurroundingsError
from dsenv.install.environment import Environment
from dsenv.util.files import MARKER, text_digest, write_atomically


def note(environment: Environment) -> None:
    """Record the files as they are. They must be known to be the lock's."""
    with contextlib.suppress(SurroundingsError):
        write_atomically(environment.fingerprint, _fingerprint(environment))


def is_unchanged(environment: Environment) -> bool:
    """Return whether the files are as they were noted. Only `verify` reads their contents."""
    try:
        return environment.fingerprint.read_text() == _fingerprint(environment)
    except (OSError, ValueError):
        return False


def _fingerprint(environment: Environment) -> str:
    changing = (
        environment.prefix / MARKER,
        environment.extensions,
        environment.kept_ops,
        environment.last_report,
        environment.fingerprint,
        environment.jobs,
        environment.predecessor,
        environment.origin,
        environment.left,
    )
    skipped = set(map(str, changing))
    lines = []
    folders = [str(environment.prefix)]
    while folders:
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                if entry.name == "__pycache__" or entry.path in skipped:
                    continue
                if entry.is_dir(follow_symlinks=False):
                    folders.append(entry.path)
                    lines.append(entry.path)
                else:
                    stat = entry.stat(follow_symlinks=False)
                    lines.append(f"{entry.path} {stat.st_size} {stat.st_mode} {stat.st_mtime_ns}")
    return text_digest("\n".join(sorted(lines)))
