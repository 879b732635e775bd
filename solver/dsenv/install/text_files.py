"""Give an environment its own copy of each text file. People edit those, and a hard link would reach other projects."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsenv.util.files import walk
from dsenv.util.threads import for_each_in_parallel

_SAMPLE_BYTES = 8000  # as for git, a file is text unless these have a null byte


def unshare_text(paths: Iterable[str]) -> None:
    """Replace each of these that is a text file with other hard links by a copy."""
    for_each_in_parallel(_unshare_if_text, list(dict.fromkeys(paths)))


def files_under(folder: Path) -> Iterator[str]:
    return (entry.path for entry in walk(folder) if entry.is_file(follow_symlinks=False))


def _unshare_if_text(path: str) -> None:
    """No job uses the environment yet, so the file may be missing for a moment. It keeps its time, for its bytecode."""
    try:
        status = os.lstat(path)
    except FileNotFoundError:
        return
    if not stat.S_ISREG(status.st_mode) or status.st_nlink == 1:
        return
    with open(path, "rb", buffering=0) as original:
        start = original.read(_SAMPLE_BYTES)
        if b"\0" in start:
            return
        text = start + original.read() if status.st_size > len(start) else start
    os.unlink(path)
    with open(path, "xb") as copy:
        copy.write(text)
    os.chmod(path, stat.S_IMODE(status.st_mode))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
