"""Start a generation as a copy of another. Its files are hard links, apart from those that hold its own path."""

from __future__ import annotations

import errno
import json
import os
import shutil
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.util.files import MARKER
from dsenv.util.threads import check_stopped, cores, in_parallel

_LARGEST_SCRIPT = 1 << 20
_NO_LINK = (errno.EPERM, errno.EACCES, errno.EXDEV, errno.EMLINK, errno.ENOSYS, errno.EOPNOTSUPP)
_SPLIT_AT_DEPTH = 5  # below each package's own folders, where the work is shared out


def clone(old: Environment, new: Environment) -> None:
    """The two paths must be of one length. Of dsenv's own files, only those come along that are never rewritten."""
    anew = (
        old.prefix / MARKER,
        *(old.lock, old.settings, old.misrecorded, old.own / "project"),
        *(old.extensions, old.last_report, old.fingerprint, old.jobs, old.predecessor, old.origin),
    )
    with_path = _files_with_own_path(old)
    linker = _Linker(str(old.prefix), str(new.prefix), {*map(str, anew), *with_path})
    folders = [str(old.prefix)]
    for _ in range(_SPLIT_AT_DEPTH):
        folders = [inner for folder in folders for inner in linker.link_entries(folder)]
    in_parallel(linker.link_tree, folders, min(cores(), 8))
    for path in with_path:
        copy = Path(linker.counterpart(path))
        copy.write_bytes(Path(path).read_bytes().replace(bytes(old.prefix), bytes(new.prefix)))
        shutil.copymode(path, copy)
    if old.misrecorded.exists():
        shutil.copyfile(old.misrecorded, new.misrecorded)


def _files_with_own_path(environment: Environment) -> set[str]:
    """conda lists the files into which it wrote the path. The others are scripts."""
    prefix = environment.prefix
    found = set()
    for record in prefix.glob("conda-meta/*.json"):
        text = record.read_bytes()
        if b"prefix_placeholder" in text:
            entries = json.loads(text)["paths_data"]["paths"]
            found |= {prefix / entry["_path"] for entry in entries if entry.get("prefix_placeholder")}
    for script in prefix.glob("bin/*"):
        if script.is_file() and script.stat().st_size < _LARGEST_SCRIPT and bytes(prefix) in script.read_bytes():
            found.add(script)
    return {str(path) for path in found if path.is_file() and not path.is_symlink()}


class _Linker:
    def __init__(self, old: str, new: str, skipped: set[str]) -> None:
        self.old = old
        self.new = new
        self.skipped = skipped

    def counterpart(self, path: str) -> str:
        return self.new + path[len(self.old) :]

    def link_tree(self, top: str) -> None:
        folders = [top]
        while folders:
            check_stopped()
            folders += self.link_entries(folders.pop())

    def link_entries(self, folder: str) -> list[str]:
        """Link the folder's files and make its subfolders. Return those subfolders."""
        subfolders = []
        with os.scandir(folder) as entries:
            for entry in entries:
                if entry.path in self.skipped:
                    continue
                copy = self.counterpart(entry.path)
                if entry.is_symlink():
                    os.symlink(os.readlink(entry.path).replace(self.old, self.new), copy)
                elif entry.is_dir():
                    os.mkdir(copy)
                    subfolders.append(entry.path)
                else:
                    _link(entry.path, copy)
        return subfolders


def _link(path: str, copy: str) -> None:
    try:
        os.link(path, copy)
    except FileNotFoundError:  # a running job's Python has just renamed a draft of bytecode
        pass
    except OSError as error:
        if error.errno not in _NO_LINK:
            raise
        shutil.copy2(path, copy)
