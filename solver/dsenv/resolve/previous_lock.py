"""Read the lock that `solve -o FILE` is about to replace, and take over its inputs."""

from __future__ import annotations

import re
import shlex
from dataclasses import replace
from pathlib import Path

from dsenv.errors import InputError
from dsenv.lock import schema
from dsenv.lock.model import Locks
from dsenv.lock.read import BAD_LOCK, parse_locks
from dsenv.model.request import Request
from dsenv.util.log import log
from dsenv.util.progress import Progress
from dsenv.util.text import read_text

_MERGE_CONFLICT = re.compile(
    r"^<{7}.*\n(?P<first_side>(?:.*\n)*?)(?:\|{7}.*\n(?:.*\n)*?)?={7}\n(?:.*\n)*?>{7}.*\n?", re.MULTILINE
)


def read_previous_locks(path: Path, progress: Progress) -> Locks:
    """Return the environments at `path`, or none if it is missing or empty. Refuse a file that cannot be read."""
    text = read_text(path, "lock") if path.is_file() else ""
    if not text.strip():
        return {}
    if re.search(r"^>{7}", text, re.MULTILINE):
        progress.warn(
            f"{path} holds a merge conflict. Its first side is the starting point; check the inputs afterwards."
        )
        text = _MERGE_CONFLICT.sub(r"\g<first_side>", text)
    try:
        return parse_locks(text, str(path))
    except InputError as error:
        if error.code != BAD_LOCK:
            raise
        hint = "It was not overwritten. Remove it, or choose another file."
        if text.lstrip().startswith(schema.HEADER[:24]):
            hint = "It was not overwritten, as its inputs and pins would be lost. Mend it, restore it, or remove it."
        raise InputError(BAD_LOCK, error.message, hint) from error


def replaces_inputs(given: Request) -> bool:
    return bool(given.requirements or given.editables or given.files or given.conda)


def with_previous_inputs(given: Request, previous: Request, progress: Progress) -> Request:
    """Return the inputs to solve for.

    Options change the previous inputs. Naming any package or file replaces them all.
    """
    if not replaces_inputs(given):
        log.debug("decided: keep the inputs of the previous lock")
        return replace(previous, **{key: getattr(given, key) for key in schema.INPUT_KEYS if getattr(given, key)})
    dropped = []
    for key in schema.INPUT_KEYS:
        before, now = getattr(previous, key), getattr(given, key)
        if key in schema.INPUT_LISTS:
            dropped += [entry for entry in before if entry not in now]
        elif before and not now:
            dropped.append(f"{key} {before}")
    if dropped:
        warning = f"These inputs of the earlier lock were not given again, and are dropped: {', '.join(dropped)}."
        if named := given.requirements or [word for spec in given.conda for word in ("--conda", spec)]:
            warning += f" To add to a project, use `dsenv add {shlex.join(named)}`."
        else:
            warning += " To add a package to a project, use `dsenv add`."
        progress.warn(warning)
    return given
