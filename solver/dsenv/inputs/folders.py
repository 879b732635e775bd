"""List the files of a local folder that belong to its project."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from dsenv.util import process
from dsenv.util.files import MARKER

_MARKS_OF_ENVIRONMENT_OR_CACHE = (MARKER, "pyvenv.cfg", "conda-meta", "CACHEDIR.TAG")


def all_files(root: Path) -> Iterator[str]:
    """Yield the relative path of every file, link and empty folder."""
    for parent, folders, files in os.walk(root):
        links = [name for name in folders if Path(parent, name).is_symlink()]
        for name in (*files, *links):
            yield os.path.relpath(os.path.join(parent, name), root)
        if not folders and not files and parent != str(root):
            yield os.path.relpath(parent, root)


def project_files(root: Path) -> Iterator[str]:
    """Yield the files of a project's folder, without what git ignores, and without environments and caches."""

    @cache
    def is_unwanted(folder: PurePosixPath) -> bool:
        return folder.name == ".git" or any((root / folder / mark).exists() for mark in _MARKS_OF_ENVIRONMENT_OR_CACHE)

    for name in _known_to_git(root) or all_files(root):
        path = root / name
        folders_below_root = PurePosixPath(name).parents[:-1]
        if not os.path.lexists(path) or any(map(is_unwanted, folders_below_root)):
            continue
        if path.is_dir() and not path.is_symlink():  # a submodule
            yield from (os.path.join(name, inner) for inner in project_files(path))
        else:
            yield name


def tracked_files(root: Path) -> list[str] | None:
    """Return the files under a folder that git tracks, those of submodules too. It is None outside a repository."""
    listed = process.run(["git", "ls-files", "-z", "--recurse-submodules"], cwd=root)
    if not listed.ok:
        return None
    return [name for name in listed.stdout.split("\0") if (root / name).is_file() or (root / name).is_symlink()]


def _known_to_git(root: Path) -> list[str]:
    listed = process.run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"], cwd=root)
    if not listed.ok:
        return []
    return [name for name in listed.stdout.split("\0") if name not in ("", "./")]  # ./ is an empty submodule
