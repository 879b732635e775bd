"""Estimate the disk space that some work needs, and refuse before it starts if there is too little."""

from __future__ import annotations

import shutil
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from dsenv.errors import SurroundingsError
from dsenv.fetch.downloads import PARTIAL, UNPACKED
from dsenv.install.environment import Environment
from dsenv.install.package_source import PackageSource
from dsenv.lock.locate import Download
from dsenv.lock.model import CondaFile, LockedFile
from dsenv.util.files import cache_dir, cache_part

# About how many times its size a file unpacks to.
_WHEEL_GROWTH = 1.8
_CONDA_GROWTH = 4.5
_TEXT_SHARE = 0.1  # of an environment


def check_room_to_install(
    files: Sequence[LockedFile], source: PackageSource, missing: Sequence[Download], environment: Environment
) -> None:
    """The cache takes the files and their contents. On the cache's filesystem, an environment shares its binaries."""
    missing_sizes = {download.file: download.size for download in missing}
    for_cache = whole_environment = 0.0
    for file in files:
        path = source.path(file)
        size = missing_sizes[file] if file in missing_sizes else path.stat().st_size
        unpacked_size = size * (_CONDA_GROWTH if isinstance(file, CondaFile) else _WHEEL_GROWTH)
        whole_environment += unpacked_size
        if file in missing_sizes:
            for_cache += _still_to_fetch(path, size) + unpacked_size
        elif not _is_unpacked(file, path):
            for_cache += unpacked_size
    share = _TEXT_SHARE if _filesystem(environment.prefix) == _filesystem(cache_dir()) else 1
    check_space([(cache_dir(), for_cache), (environment.prefix, whole_environment * share)])


def _still_to_fetch(path: Path, size: int) -> int:
    partial = path.with_name(PARTIAL)
    return max(0, size - partial.stat().st_size) if partial.exists() else size


def _is_unpacked(file: LockedFile, download: Path) -> bool:
    if isinstance(file, CondaFile):
        return any(cache_part("conda").glob(f"{file.name}-{file.version}-*/info"))
    return download.with_name(UNPACKED).exists()


def check_space(needs: Iterable[tuple[Path, float]]) -> None:
    """Each need is a path, which need not exist yet, and its bytes. Those on one filesystem add up."""
    totals: Counter[int] = Counter()
    folders = {}
    for path, size in needs:
        totals[_filesystem(path)] += int(size)
        folders[_filesystem(path)] = _nearest_existing(path)
    for filesystem, total in totals.items():
        folder = folders[filesystem]
        free = shutil.disk_usage(folder).free
        if free < total:
            raise SurroundingsError(
                "disk-full",
                f"About {total / 1e9:.2f} GB are needed at {folder}, and {free / 1e9:.2f} GB are free.",
                "Free some (`dsenv cache prune`), or move the cache with DSENV_CACHE_DIR and the environment with -p.",
            )


def _nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if folder.exists())


def _filesystem(path: Path) -> int:
    return _nearest_existing(path).stat().st_dev
