"""Start a generation as a copy of another. Its files are hard links, apart from those that hold its own path."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from collections.abc import Collection
from pathlib import Path

from dsenv.install.environment import Environment
from dsenv.util.files import MARKER, link_or_copy, walk
from dsenv.util.threads import for_each_in_parallel

_LARGEST_SCRIPT = 1 << 20


def clone(old: Environment, new: Environment, left_out: Collection[str]) -> None:
    """Link all but the paths in `left_out`, and but those of dsenv's own files that are rewritten.

    The two environments' paths must be of one length.
    """
    anew = (
        old.prefix / MARKER,
        *(old.lock, old.settings, old.misrecorded, old.own / "project"),
        *old.changing,
    )
    skipped = {*map(str, anew), *(f"{old.prefix}/{path}" for path in left_out)}
    with_path = _files_with_own_path(old) - skipped
    skipped |= with_path

    def counterpart(path: str) -> str:
        return str(new.prefix) + path.removeprefix(str(old.prefix))

    def link(entry: os.DirEntry[str]) -> None:
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path).replace(str(old.prefix), str(new.prefix)), counterpart(entry.path))
        elif entry.is_file():
            with contextlib.suppress(FileNotFoundError):  # a job's Python has just renamed a draft of bytecode
                link_or_copy(entry.path, counterpart(entry.path))

    files = []
    for entry in walk(old.prefix, lambda entry: entry.path in skipped):
        if entry.is_dir(follow_symlinks=False):
            os.mkdir(counterpart(entry.path))
        else:
            files.append(entry)
    for_each_in_parallel(link, files)
    for path in with_path:
        copy = Path(counterpart(path))
        copy.write_bytes(Path(path).read_bytes().replace(bytes(old.prefix), bytes(new.prefix)))
        shutil.copymode(path, copy)
    if old.misrecorded.exists():
        shutil.copyfile(old.misrecorded, new.misrecorded)
    _remove_folders_of(new, left_out)


def _remove_folders_of(environment: Environment, paths: Collection[str]) -> None:
    """Remove the folders that held only these paths. Python would take an empty one for a package."""
    folders = {folder for path in paths for folder in Path(path).parents[:-1]}
    for folder in sorted(folders, reverse=True):
        place = environment.prefix / folder
        if place.is_dir() and set(os.listdir(place)) <= {"__pycache__"}:
            shutil.rmtree(place)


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
