"""List the releases of a package that could be installed on the target."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

from packaging.version import Version

from dsenv.fetch.index import IndexFile
from dsenv.model.cutoff import last_day
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import PYPI
from dsenv.model.wheel_tags import best_wheel
from dsenv.resolve.uv.indexes import Indexes
from dsenv.stack.problem import Problem


@dataclass(frozen=True)
class Release:
    version: Version
    day: str  # "" where the index does not tell
    wheel: IndexFile | None = None


def list_releases(indexes: Indexes, problem: Problem, name: str, python: Version) -> list[Release]:
    """Return the final releases, oldest first. Those of torch and DeepSpeed are the table's."""
    if name in PACKAGE_PARTS:
        rows = [row for row in problem.torches if row.index == PYPI] if name == "torch" else problem.deepspeeds
        releases = [Release(row.release, row.released) for row in rows]
    else:
        by_version = files_by_version(indexes.files(indexes.index_of(name), name))
        found = [_release(problem, version, files, python) for version, files in by_version.items()]
        releases = [release for release in found if release]
    day = last_day(problem.request.exclude_newer)
    in_time = [release for release in releases if not day or release.day <= day]
    return sorted(in_time, key=lambda release: release.version)


def files_by_version(files: list[IndexFile]) -> dict[Version, list[IndexFile]]:
    """Return the files of the final releases that were not yanked."""
    by_version = defaultdict(list)
    for file in files:
        if file.version and not file.version.is_prerelease and not file.yanked:
            by_version[file.version].append(file)
    return by_version


def _release(problem: Problem, version: Version, files: list[IndexFile], python: Version) -> Release | None:
    """Return None for a release that has wheels, and none that fits."""
    wheels = {file.name: file for file in files if file.name.endswith(".whl")}
    best = best_wheel(wheels, problem.target.platform, problem.target.glibc, python)
    if wheels and not best:
        return None
    return Release(version, min(file.uploaded for file in files), wheels[best] if best else None)


def series_of(version: Version) -> tuple[int, ...]:
    """0.0.27 is a series of its own, and 1.2.3 belongs to 1.2."""
    return version.release[:3] if version.release[:2] == (0, 0) else version.release[:2]


def short(version: Version) -> str:
    """Spell a version for a range: 2.0.0 is 2."""
    text = version.public
    while text.endswith(".0"):
        text = text.removesuffix(".0")
    return text
