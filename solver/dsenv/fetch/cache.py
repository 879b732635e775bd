"""List what the cache holds, and prune it. No environment depends on it."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR
from typing import Literal, get_args

from packaging.utils import canonicalize_name

from dsenv.fetch import uv
from dsenv.fetch.downloads import UNPACKED
from dsenv.util.file_locks import exclusive_lock, shared_lock
from dsenv.util.files import cache_dir, cache_part, remove
from dsenv.util.log import log
from dsenv.util.progress import Progress

Section = Literal["downloads", "unpacked", "built", "indexes", "logs"]
SECTIONS: tuple[Section, ...] = get_args(Section)
_HEX = "[0-9a-f]"
_SHA256 = _HEX * 64


def _sections() -> dict[Section, tuple[str, ...]]:
    """Return each section's entries, which are removed one by one. No pattern may match a file of the user's."""
    parts = ("uv", "conda", "bytecode", "repodata", "logs")
    uv_files, conda, bytecode, repodata, logs = (cache_part(name).name for name in parts)
    return {
        "downloads": (f"files/{_SHA256}", "files/incoming-????????", "packing-????????", f"git/{_HEX * 16}"),
        "unpacked": (uv_files, f"{conda}/*-*-*/info/..", f"{bytecode}/{_SHA256}-*"),
        "built": (f"built/{_HEX * 32}", f"building/{_HEX * 32}", f"ops/{_SHA256}", f"extensions/{_HEX * 16}-*"),
        "indexes": (repodata, f"answers/{_SHA256}"),
        "logs": (f"{logs}/*.log",),
    }


@dataclass(frozen=True)
class CacheEntry:
    section: Section
    path: Path
    own: int  # bytes that removing it frees
    shared: int  # bytes that environments hold too, as hard links
    used: float  # when it was last written or used


def in_use(progress: Progress) -> AbstractContextManager[None]:
    """Return a context in which nothing is pruned."""
    return shared_lock(cache_dir() / "in-use", "the cache", progress)


def entries() -> list[CacheEntry]:
    found = []
    for section, patterns in _sections().items():
        for pattern in patterns:
            found += [_measure(section, Path(os.path.normpath(path))) for path in cache_dir().glob(pattern)]
    return found


def prune(days: float | None, keep: Collection[str], progress: Progress) -> list[CacheEntry]:
    """Remove what was not used for `days`, or with None everything, and return it. `keep` names entries to spare."""
    with exclusive_lock(cache_dir() / "in-use", "the cache", progress):
        gone = [entry for entry in entries() if entry.path.name not in keep and _is_due(entry, days)]
        packages = {package for entry in gone if entry.section != "unpacked" for package in _wheels_in(entry.path)}
        waste = cache_part("being-pruned")
        waste.mkdir(exist_ok=True)
        for entry in gone:
            log.debug("decided: remove %s", entry.path)
            # Renamed first, as a folder that an interruption left half empty might be trusted.
            entry.path.rename(waste / os.urandom(8).hex())
        remove(waste)
        if packages and uv.uv_cache_dir().exists():
            gone.append(_prune_unpacked_wheels(packages))
        for note in cache_dir().glob(f"files/{_SHA256}/{UNPACKED}"):
            if not uv.uv_cache_dir().exists() or packages & _wheels_in(note.parent):
                note.unlink()
        return gone


def _is_due(entry: CacheEntry, days: float | None) -> bool:
    """What environments mostly share would free little, so only `--all` removes it."""
    if days is None:
        return True
    return entry.used < time.time() - days * 86400 and entry.shared <= entry.own


def _wheels_in(folder: Path) -> set[str]:
    """Return the package names of the wheels under `folder`."""
    return {canonicalize_name(wheel.name.partition("-")[0]) for wheel in folder.rglob("*.whl")}


def _prune_unpacked_wheels(packages: set[str]) -> CacheEntry:
    """Have uv drop its copies of these packages, and return an entry for what that freed."""
    before = _measure("unpacked", uv.uv_cache_dir())
    uv.forget_packages(packages)
    after = _measure("unpacked", uv.uv_cache_dir())
    return CacheEntry("unpacked", before.path, before.own - after.own, before.shared - after.shared, before.used)


def _measure(section: Section, path: Path) -> CacheEntry:
    stats = list(_stats(path))
    files = [stat for stat in stats if not S_ISDIR(stat.st_mode)]
    own = sum(stat.st_size for stat in files if stat.st_nlink <= 1)
    shared = sum(stat.st_size for stat in files if stat.st_nlink > 1)
    # Linking a file into an environment, or out of it, shows in its ctime.
    times = [stat.st_ctime if section == "unpacked" else stat.st_mtime for stat in stats]
    return CacheEntry(section, path, own, shared, max(times, default=0))


def _stats(path: str | Path) -> Iterator[os.stat_result]:
    try:
        stat = os.lstat(path)
        names = os.listdir(path) if S_ISDIR(stat.st_mode) else []
    except FileNotFoundError:  # another dsenv is at work
        return
    yield stat
    for name in names:
        yield from _stats(os.path.join(path, name))
