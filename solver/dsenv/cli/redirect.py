"""Make `dsenv solve > env.lock` as safe as `-o env.lock`. The shell has emptied the file before dsenv starts."""

from __future__ import annotations

import contextlib
import os
import stat
from pathlib import Path

from dsenv.errors import DsenvError
from dsenv.lock.copies import earlier_text
from dsenv.lock.format.schema import HEADER

_STDOUT = 1


def is_redirected_to_file() -> bool:
    return stat.S_ISREG(os.fstat(_STDOUT).st_mode)


def redirected_lock() -> Path | None:
    """Return the file that standard output goes to, if that is empty or holds a lock. A log is no such file."""
    path = Path(os.path.realpath(f"/proc/self/fd/{_STDOUT}"))
    if not is_redirected_to_file() or not path.is_file() or os.path.sameopenfile(_STDOUT, 2):
        return None
    with contextlib.suppress(OSError), path.open("rb") as stream:
        start = stream.read(1024)
        if not start or HEADER[:24].encode() in start:
            return path
    return None


def put_lock_back() -> None:
    """Give an emptied lock its old text. That comes first of all, so that no failure can leave it empty."""
    with contextlib.suppress(DsenvError, OSError):
        path = redirected_lock()
        if path and not path.stat().st_size:
            text = earlier_text(path)
            if HEADER[:24] in text[:1024]:
                overwrite_stdout(path, text)


def overwrite_stdout(path: Path, text: str) -> None:
    """Replace what the file at `path` holds. It stays the same file, as dsenv's caller may still have it open."""
    os.ftruncate(_STDOUT, 0)
    os.lseek(_STDOUT, 0, os.SEEK_SET)
    with open(_STDOUT, "w", encoding="utf-8", closefd=False) as stream:
        stream.write(text)
