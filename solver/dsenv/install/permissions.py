"""Make an environment as readable as the umask says. Its files are links into caches from other days."""

from __future__ import annotations

import os
import re
import stat
from pathlib import Path

from dsenv.util.files import unlink_from_others, walk


def open_up(prefix: Path) -> None:
    """Let the group and others read and run what the owner can, as far as the umask allows. Nothing is taken away."""
    allowed = 0o055 & ~_umask()
    if not allowed:
        return
    for entry in walk(prefix):
        mode = entry.stat(follow_symlinks=False).st_mode
        of_owner = mode >> 6 & 0o5
        if missing := (of_owner << 3 | of_owner) & allowed & ~mode:
            _change_mode(entry.path, stat.S_IMODE(mode) | missing)


def _change_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except PermissionError:  # it is a teammate's file in a shared cache
        unlink_from_others(path)
        os.chmod(path, mode)


def _umask() -> int:
    """os.umask would have to change it for a moment, under the feet of other threads."""
    found = re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))
    return int(found[1], 8) if found else 0o022
