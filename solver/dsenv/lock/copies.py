"""Keep a copy of each lock that is read or written. With `dsenv solve > env.lock`, the shell empties the file first."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

from dsenv.errors import DsenvError
from dsenv.runtime.settings import GENERATIONS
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
    path, copy = path.resolve(), _copy_of(path)
    ours, theirs = _from_git(path, ":2"), _from_git(path, ":3")
    if ours and theirs:
        return f"<<<<<<< ours\n{ours}=======\n{theirs}>>>>>>> theirs\n"
    known = [(_time_in_git(path), _from_git(path, ""))]
    if copy.exists():
        known.insert(0, (copy.stat().st_mtime_ns, copy.read_text(encoding="utf-8")))
    seen, text = max(known, key=lambda pair: (bool(pair[1]), pair[0]))
    born = _time_of_birth(path)
    if seen < born == path.stat().st_mtime_ns:  # the shell has made the file, so the lock had been removed
        copy.unlink(missing_ok=True)
        return ""
    return text


def _from_git(path: Path, stage: str) -> str:
    shown = process.run(["git", "show", f"{stage}:./{path.name}"], cwd=path.parent)
    return shown.stdout if shown.ok else ""


def _time_in_git(path: Path) -> int:
    """git notes the time that a file had when it last checked it out or staged it."""
    listed = process.run(["git", "ls-files", "--debug", f"./{path.name}"], cwd=path.parent)
    noted = re.search(r"mtime: (\d+):(\d+)", listed.stdout)
    return int(noted[1]) * 10**9 + int(noted[2]) if noted else 0


def _time_of_birth(path: Path) -> int:
    """Python cannot ask Linux for it. It is 0 where the filesystem does not tell."""
    digits = re.sub(r"\D", "", process.run(["stat", "--format=%.9W", path]).stdout)
    return int(digits or 0)


def _copy_of(path: Path) -> Path:
    return cache_dir() / "locks" / text_digest(str(path.resolve()))
