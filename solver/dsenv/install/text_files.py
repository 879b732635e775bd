"""Give an environment its own copy of each text file. People edit those, and a hard link would reach other projects."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path

from dsenv.util.threads import check_stopped, cores, in_parallel

_SAMPLE_BYTES = 8000  # as for git, a file is text unless these have a null byte


def unshare_text(paths: Iterable[str]) -> None:
    """Replace each of these that is a text file with other hard links by a copy."""
    listed = list(dict.fromkeys(paths))
    count = min(cores(), 8)
    in_parallel(_unshare_each, [listed[start::count] for start in range(count)], count)


def files_under(folder: Path) -> Iterator[str]:
    for parent, _, names in os.walk(folder):
        yield from (f"{parent}/{name}" for name in names)


def _unshare_each(paths: list[str]) -> None:
    for path in paths:
        check_stopped()
        if _is_shared_text(path):
            shutil.copy2(path, f"{path}.dsenv-copy")
            os.replace(f"{path}.dsenv-copy", path)


def _is_shared_text(path: str) -> bool:
    if not os.path.lexists(path):
        return False
    status = os.lstat(path)
    if not stat.S_ISREG(status.st_mode) or status.st_nlink == 1:
        return False
    with open(path, "rb", buffering=0) as stream:
        return b"\0" not in stream.read(_SAMPLE_BYTES)
