"""Read a few files from a source tree or an archive, without unpacking it."""

from __future__ import annotations

import os
import re
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from dsenv.errors import SurroundingsError

# A file's path below the top folder, and a function that returns its content.
_Member = tuple[str, Callable[[], bytes]]


def read_files(path: Path, wanted: re.Pattern[str], subdirectory: str = "") -> dict[str, str]:
    """Return the text of the files that match `wanted`, by their path below `subdirectory` of the top folder."""
    below = _as_folder(subdirectory)
    files = {}
    try:
        for member, read in _members(path, below):
            name = member.removeprefix(below)
            if member.startswith(below) and wanted.fullmatch(name):
                files[name] = read().decode("utf-8-sig", errors="replace")
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise SurroundingsError("unreadable-artifact", f"{path.name} is not a source archive.") from error
    return files


def list_files(path: Path, subdirectory: str = "") -> list[str]:
    """Return the path of every file below `subdirectory` of the top folder. Call `read_files` first, to check it."""
    if path.is_dir():
        return list(_walk(path / subdirectory))
    below = _as_folder(subdirectory)
    return [member.removeprefix(below) for member, _ in _members(path, below) if member.startswith(below)]


def _as_folder(subdirectory: str) -> str:
    return f"{subdirectory.strip('/')}/" if subdirectory else ""


def _walk(root: Path) -> Iterator[str]:
    """Hidden folders and environments are left out. A project's folder often holds its environment."""
    for parent, folders, files in os.walk(root):
        if "pyvenv.cfg" in files or "conda-meta" in folders:
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith(".")]
        yield from (os.path.relpath(os.path.join(parent, name), root) for name in files)


def _members(path: Path, below: str) -> Iterator[_Member]:
    if path.is_dir():
        return _tree_members(path, below)
    if zipfile.is_zipfile(path):
        return _zip_members(path)
    return _tar_members(path)


def _tree_members(root: Path, below: str) -> Iterator[_Member]:
    """Only the top two levels are looked at. A tree's egg-info is left over from some earlier build."""
    for file in (*(root / below).glob("*"), *(root / below).glob("*/*")):
        if file.is_file() and ".egg-info" not in file.parent.name:
            yield str(file.relative_to(root)), file.read_bytes


def _zip_members(path: Path) -> Iterator[_Member]:
    with zipfile.ZipFile(path) as archive:
        for name in archive.namelist():
            yield _without_top_folder(name), partial(archive.read, name)


def _tar_members(path: Path) -> Iterator[_Member]:
    with tarfile.open(path) as archive:
        for entry in archive:
            if entry.isfile() and (stream := archive.extractfile(entry)):
                yield _without_top_folder(entry.name), stream.read


def _without_top_folder(name: str) -> str:
    return name.removeprefix("./").partition("/")[2]
