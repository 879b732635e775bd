"""What `solve -o FILE` takes over from the lock that is already there."""

from __future__ import annotations

import re
from dataclasses import fields, replace
from pathlib import Path

from dsenv.errors import InputError
from dsenv.lock.model import Lock
from dsenv.lock.read import BAD_LOCK, parse_lock
from dsenv.lock.schema import HEADER
from dsenv.model.request import Request
from dsenv.util.progress import Progress
from dsenv.util.text import read_text

_PACKAGE_INPUTS = ("requirements", "editables", "files", "conda")
_CONFLICT = re.compile(r"^<{7}.*\n((?:.*\n)*?)(?:\|{7}.*\n(?:.*\n)*?)?={7}\n(?:.*\n)*?>{7}.*\n?", re.MULTILINE)


def read_earlier(path: Path, progress: Progress) -> Lock | None:
    """None if there is nothing to keep. A file that is no lock at all is not ours to overwrite."""
    text = read_text(path, "lock") if path.is_file() else ""
    if not text.strip():
        return None
    if re.search(r"^>{7}", text, re.MULTILINE):
        progress.warn(
            f"{path} holds a merge conflict. Its first side is the starting point; check the inputs afterwards."
        )
        text = _CONFLICT.sub(r"\1", text)
    try:
        return parse_lock(text, str(path))
    except InputError as error:
        if error.code != BAD_LOCK:
            raise
        if not text.lstrip().startswith(HEADER[:24]):
            raise InputError(
                BAD_LOCK, error.message, "It was not overwritten. Remove it, or choose another file."
            ) from error
        progress.warn(f"{error.message} Nothing of it is kept.")
        return None


def carried_over(given: Request, earlier: Request, progress: Progress) -> Request:
    """Options change the earlier inputs. Naming any package or file replaces them all."""
    stated = {field.name: value for field in fields(Request) if (value := getattr(given, field.name))}
    if not stated.keys() & set(_PACKAGE_INPUTS):
        return replace(earlier, **stated)
    gone = []
    for field in fields(Request):
        before, now = getattr(earlier, field.name), getattr(given, field.name)
        if isinstance(before, tuple):
            gone += [entry for entry in before if entry not in now]
        elif before and not now:
            gone.append(f"{field.name} {before}")
    if gone:
        progress.warn(f"These inputs of the earlier lock were not given again, and are dropped: {', '.join(gone)}.")
    return given
