"""Give an environment its own copy of each text file. People edit those, and a hard link would reach other projects."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsenv.util.files import unlink_from_others, walk
from dsenv.util.threads import for_each_in_parallel

_SAMPLE_BYTES = 8000  # as for git, a file is text unless these have a null byte


def unshare_text(paths: Iterable[str]) -> None:
    """Replace each of these that is a text file with other hard links by a copy."""
    for_each_in_parallel(_unshare_if_text, list(dict.fromkeys(paths)))


def files_under(folder: Path) -> Iterator[str]:
    return (entry.path for entry in walk(folder) if entry.is_file(follow_symlinks=False))


def _unshare_if_text(path: str) -> None:
    if _is_shared_text(path):
        unlink_from_others(path)


def _is_shared_text(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink == 1:
        return False
    with open(path, "rb", buffering=0) as stream:
        return b"\0" not in stream.read(_SAMPLE_BYTES)
