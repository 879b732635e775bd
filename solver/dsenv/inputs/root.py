"""Find the project that a folder belongs to. It imports little, as every `dsenv run` pays for that."""

from __future__ import annotations

import os

LOCK = "env.lock"
PREFIX = ".dsenv"
MANIFEST = "dsenv.toml"
PYPROJECT = "pyproject.toml"
SETUP_FILES = ("setup.cfg", "setup.py")
_OTHERS_MAY_WRITE = 0o002


def find_root(start: str = ".") -> str:
    """Return the nearest folder, from `start` upwards, with a manifest, a lock or an environment. Else `start`."""
    start = folder = os.path.abspath(start)
    while not _is_root(folder, is_start=folder == start):
        if folder == os.path.dirname(folder):
            return start
        folder = os.path.dirname(folder)
    return folder


def _is_root(folder: str, *, is_start: bool) -> bool:
    """In a folder such as /tmp, another user could have put the files there."""
    paths = [path for path in (f"{folder}/{LOCK}", f"{folder}/{PREFIX}/.dsenv-state") if os.path.exists(path)]
    paths = paths or manifest_files(folder)
    if paths and not is_start and os.stat(folder).st_mode & _OTHERS_MAY_WRITE:
        return all(os.stat(path).st_uid in (os.getuid(), 0) for path in paths)
    return bool(paths)


def manifest_files(folder: str) -> list[str]:
    """Return the folder's dsenv.toml, and its pyproject.toml if that has a table for dsenv."""
    own, pyproject = f"{folder}/{MANIFEST}", f"{folder}/{PYPROJECT}"
    return [*([own] if os.path.isfile(own) else []), *([pyproject] if has_dsenv_table(pyproject) else [])]


def has_dsenv_table(path: str) -> bool:
    """The file is parsed only if it has the word in it. One that cannot be parsed counts, so that it is reported."""
    try:
        with open(path, "rb") as stream:
            raw = stream.read(1 << 22)
    except OSError:
        return False
    if b"dsenv" not in raw.replace(b"\0", b""):
        return False
    from pathlib import Path

    from dsenv.errors import InputError
    from dsenv.util.text import parse_toml, read_text

    try:
        tools = parse_toml(read_text(Path(path), "manifest"), path, "bad-manifest").get("tool")
    except InputError:
        return b"tool.dsenv" in raw.replace(b"\0", b"")
    return isinstance(tools, dict) and "dsenv" in tools


def top_around(path: str, base: str) -> str | None:
    """Return the top of the project that holds the file: that of a lock in `base`, or else the current folder's."""
    tops = (top_of(base), top_of("."))
    return next((top for top in tops if os.path.realpath(path).startswith(f"{top}/")), None)


def top_of(folder: str) -> str:
    """Return how far the project of a lock in `folder` reaches: to the top of its git repository, or to its own files.

    A home folder is no project's top, whatever lies in it.
    """
    start = os.path.realpath(folder)
    above = [start]
    while (parent := os.path.dirname(above[-1])) not in ("/", os.path.realpath(os.path.expanduser("~")), above[-1]):
        above.append(parent)
    for marks in ((".git",), (PYPROJECT, MANIFEST, "setup.py")):
        for candidate in above:
            if any(os.path.exists(f"{candidate}/{mark}") for mark in marks):
                return candidate
    return start
