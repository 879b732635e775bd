"""What the cache holds, and pruning it. No environment depends on it."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from stat import S_ISDIR

from dsenv.util.file_locks import exclusive_lock, shared_lock
from dsenv.util.files import cache_dir, remove
from dsenv.util.progress import Progress

_SHA256 = "[0-9a-f]" * 64
# Each part's entries, which are removed one by one. The patterns are narrow, as DSENV_CACHE_DIR may hold other things.
PARTS = {
    "downloads": (f"files/{_SHA256}", "files/incoming-*", "packing-????????", f"git/{'[0-9a-f]' * 16}"),
    "unpacked": ("uv/archive-v*/*", "conda/*-*-*/info/.."),
    "built": (f"built/{'[0-9a-f]' * 32}", f"ops/{_SHA256}", f"reuse/{_SHA256}", f"extensions/{'[0-9a-f]' * 16}-*"),
    "indexes": ("repodata", "uv/simple-v*", f"answers/{_SHA256}"),
    "logs": ("logs/smoke-*.log", "logs/build-*.log", "logs/doctor-*.log"),
}


@dataclass(frozen=True)
class Entry:
    part: str
    path: Path
    own: int  # bytes that removing it frees
    shared: int  # bytes that environments hold too, as hard links
    used: float  # when it was last written or used


def in_use(progress: Progress) -> AbstractContextManager[None]:
    """Nothing is pruned meanwhile."""
    return shared_lock(cache_dir() / "in-use", "the cache", progress)


def entries() -> list[Entry]:
    root = cache_dir()
    return [
        _entry(part, Path(os.path.normpath(path)))
        for part, patterns in PARTS.items()
        for pattern in patterns
        for path in root.glob(pattern)
    ]


def prune(days: float | None, keep: Collection[str], progress: Progress) -> list[Entry]:
    """Remove what was not used for `days`, or everything, and return it. `keep` names downloads by their sha256."""
    with exclusive_lock(cache_dir() / "in-use", "the cache", progress):
        gone = [
            entry
            for entry in entries()
            if entry.path.name not in keep
            and (days is None or (entry.used < time.time() - days * 86400 and entry.shared <= entry.own))
        ]
        waste = cache_dir() / "being-pruned"
        waste.mkdir(exist_ok=True)
        for entry in gone:
            # Renamed first: uv would trust a folder that an interruption left half empty.
            entry.path.rename(waste / os.urandom(8).hex())
        remove(waste)
        return gone


def _entry(part: str, path: Path) -> Entry:
    stats = list(_stats(path))
    files = [stat for stat in stats if not S_ISDIR(stat.st_mode)]
    shared = sum(stat.st_size for stat in files if stat.st_nlink > 1)
    # Linking a file into an environment, or out of it, shows in its ctime.
    used = max((stat.st_ctime if part == "unpacked" else stat.st_mtime for stat in stats), default=0)
    return Entry(part, path, sum(stat.st_size for stat in files) - shared, shared, used)


def _stats(path: str | Path) -> Iterator[os.stat_result]:
    try:
        yield (stat := os.lstat(path))
        names = os.listdir(path) if S_ISDIR(stat.st_mode) else []
    except FileNotFoundError:  # another dsenv is at work
        return
    for name in names:
        yield from _stats(os.path.join(path, name))
