"""Keep a copy of each lock that is read or written. With `dsenv solve > env.lock`, the shell empties the file first."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from dsenv.errors import DsenvError
from dsenv.runtime.hook import GENERATIONS
from dsenv.util import process
from dsenv.util.files import cache_dir, text_digest, write_privately


def keep_copy(path: Path, text: str) -> None:
    """Keep the text that the lock at `path` has now, with that file's time."""
    if not path.is_file() or GENERATIONS in path.parts:
        return
    with contextlib.suppress(OSError, DsenvError):  # commands that only read must work without a cache
        copy, changed = _copy_of(path), path.stat().st_mtime_ns
        if not copy.exists() or copy.read_text(encoding="utf-8") != text:
            write_privately(copy, text)
        os.utime(copy, ns=(changed, changed))


def earlier_text(path: Path) -> str:
    """Return what an emptied lock last held: dsenv's copy, or git's if that is newer. It is "" if there is neither."""
    copy, folder = _copy_of(path), path.resolve().parent
    name = f"./{path.resolve().name}"
    in_git = process.run(["git", "show", f":{name}"], cwd=folder)
    if not copy.exists() or not copy.stat().st_size:
        return in_git.stdout if in_git.ok else ""
    # git notes the time that a file had when it last checked it out or staged it.
    noted = re.search(r"mtime: (\d+):(\d+)", process.run(["git", "ls-files", "--debug", name], cwd=folder).stdout)
    if in_git.ok and in_git.stdout and noted and int(noted[1]) * 10**9 + int(noted[2]) > copy.stat().st_mtime_ns:
        return in_git.stdout
    return copy.read_text(encoding="utf-8")


def _copy_of(path: Path) -> Path:
    return cache_dir() / "locks" / text_digest(str(path.resolve()))
