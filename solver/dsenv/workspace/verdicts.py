"""Remember that `dsenv run` has found an environment in step, until one of the files behind that changes.

It imports little, as every run pays for that. Losing a verdict costs only time.
"""

from __future__ import annotations

import os
import zlib

from dsenv.runtime.settings import cache_folder

_SEPARATOR = "\0"


def load(prefix: str, folder: str) -> str | None:
    """Return the note on a generation that is in step, which may be "". Return None if that is not known.

    `folder` holds the environment or the link to it. A copy of a project may still have the original's link.
    """
    try:
        with open(_path(prefix), "rb") as stream:
            saved_for, note, states, *paths = os.fsdecode(stream.read()).split(_SEPARATOR)
    except (OSError, ValueError):
        return None
    return note if saved_for == f"{prefix} in {folder}" and states == _states(paths) else None


def save(prefix: str, folder: str, note: str, paths: list[str]) -> None:
    from pathlib import Path

    from dsenv.util.files import write_to_cache

    fields = [f"{prefix} in {folder}", note, _states(paths), *paths]
    write_to_cache(Path(_path(prefix)), os.fsencode(_SEPARATOR.join(fields)))


def _path(prefix: str) -> str:
    return f"{cache_folder()}/answers/run-{zlib.crc32(os.fsencode(prefix)):08x}"


def _states(paths: list[str]) -> str:
    states = []
    for path in paths:
        try:
            stat = os.stat(path)
            states.append(f"{stat.st_ino} {stat.st_size} {stat.st_mtime_ns} {stat.st_ctime_ns}")
        except OSError:
            states.append("none")
    return ",".join(states)
