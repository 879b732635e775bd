"""Make an environment as readable as the umask says. Its files are links into caches from other days."""

from __future__ import annotations

import os
import re
import shutil
import stat
from pathlib import Path

from dsenv.util.threads import check_stopped


def open_up(prefix: Path) -> None:
    """Let the group and others read and run what the owner can, as far as the umask allows. Nothing is taken away."""
    allowed = 0o055 & ~_umask()
    folders = [str(prefix)] if allowed else []
    while folders:
        check_stopped()
        with os.scandir(folders.pop()) as entries:
            for entry in entries:
                mode = entry.stat(follow_symlinks=False).st_mode
                of_owner = mode >> 6 & 0o5
                if missing := (of_owner << 3 | of_owner) & allowed & ~mode:
                    _change_mode(entry.path, stat.S_IMODE(mode) | missing)
                if stat.S_ISDIR(mode):
                    folders.append(entry.path)


def _change_mode(path: str, mode: int) -> None:
    try:
        os.chmod(path, mode)
    except PermissionError:  # it is a teammate's file in a shared cache
        shutil.copy2(path, f"{path}.dsenv-copy")
        os.chmod(f"{path}.dsenv-copy", mode)
        os.replace(f"{path}.dsenv-copy", path)


def _umask() -> int:
    """os.umask would have to change it for a moment, under the feet of other threads."""
    found = re.search(r"Umask:\s*(\d+)", Path("/proc/self/status").read_text(errors="replace"))
    return int(found[1], 8) if found else 0o022
