"""What the user has put into an environment: files of their own, and packages that they installed by hand.

dsenv deletes only what it made, so these go along from each generation into the next.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from functools import cached_property
from importlib.metadata import PathDistribution
from pathlib import Path

from packaging.utils import canonicalize_version

from dsenv.errors import InputError
from dsenv.install.environment import Environment
from dsenv.install.records import conda_files, installed_wheels, wheel_files
from dsenv.lock.format.read import read_lock
from dsenv.lock.model import Lock, locked_versions, python_of
from dsenv.model.requirements import marker_applies, parse_declared
from dsenv.runtime.settings import GENERATIONS
from dsenv.util.files import MARKER, link_or_copy
from dsenv.util.progress import Progress

_SITE_PACKAGES = re.compile(r"^lib/python[\d.]+/site-packages(?=/)")
# dsenv, Python and conda write these, and no package's record lists them.
_UNRECORDED = re.compile(
    rf"{re.escape(MARKER)}|{re.escape(GENERATIONS)}|\.gitignore|\.lock|CACHEDIR\.TAG|dsenv|conda-meta|bin/activate"
    r"|etc/conda/(de)?activate\.d/zz-dsenv\.sh|lib/python[\d.]+/site-packages/(_dsenv_\w+\.py|0-dsenv\.pth)"
    r"|(.*/)?__pycache__"
)
_KEPT = ".yours"  # ends the name of a file whose place a package has taken


class Belongings:
    """Every path here is relative to the environment."""

    def __init__(self, environment: Environment) -> None:
        self.environment = environment
        self.prefix = environment.prefix

    @cached_property
    def packages(self) -> dict[str, str]:
        """The version of each package that was installed by hand. One of conda's is known by its record's name."""
        if not self._lock:
            return {}
        locked = {package.name for package in self._lock.python_packages}
        locked |= {file.record_name for file in self._lock.conda}
        found = {name: wheel.version for name, wheel in installed_wheels(self._site_packages).items()}
        found |= {record.stem: "(conda)" for record in self.prefix.glob("conda-meta/*.json")}
        return {name: version for name, version in found.items() if name not in locked}

    def replaced(self) -> list[str]:
        """Return the locked packages of which another release has been installed by hand."""
        installed = installed_wheels(self._site_packages)
        files = [file for file in (self._lock.pypi if self._lock else ()) if file.name in installed]
        return [file.name for file in files if _release(installed[file.name].version) != _release(file.version)]

    def files(self) -> Iterator[str]:
        """Return each file, link and empty folder that belongs to no package."""
        return self._foreign_below("")

    def note_leaving(self) -> None:
        """Note when another generation takes this one's place, and which of the user's files the two share."""
        statuses = [(self.prefix / path).lstat() for path in self.files()]
        self.environment.left.write_text(" ".join(str(status.st_ino) for status in statuses if status.st_nlink > 1))

    def is_late(self, path: str) -> bool:
        """Return whether a job has written the file since then, and no later generation has seen that."""
        left = self.environment.left
        if not left.exists() or _time_of(self.prefix / path) <= _time_of(left) or path in self._recorded:
            return False
        return str((self.prefix / path).lstat().st_ino) not in self._shared_inodes

    @cached_property
    def _shared_inodes(self) -> set[str]:
        return set(self.environment.left.read_text("ascii", "replace").split())

    def paths(self) -> set[str]:
        """Return the user's files, and those of the packages that were installed by hand."""
        return {*self.files(), *(path for name in self.packages for path in self._files_of_packages.get(name, ()))}

    def carry_to(self, new: Environment, progress: Progress, *, with_packages: bool) -> None:
        """Give `new` the user's files, and `with_packages` those packages that do not clash with its lock."""
        theirs = Belongings(new)
        self.carry_files(self.files(), theirs, progress)
        if not with_packages or not theirs._lock:
            return
        for name in sorted(self.packages.keys() - theirs.packages.keys()):
            if why := self._clash(name, theirs._lock):
                progress.warn(f"{name} {self.packages[name]} was installed by hand, and is dropped: {why}.")
            elif name not in locked_versions(theirs._lock):
                self._carry_package(name, new)

    def carry_files(self, paths: Iterable[str], theirs: Belongings, progress: Progress) -> None:
        """An earlier state of a file gives way. Where the other may be the better one, this one is put beside it."""
        for path in paths:
            source = self.prefix / path
            place = _SITE_PACKAGES.sub(os.path.relpath(theirs._site_packages, theirs.prefix), path)
            target = theirs.prefix / place
            if _is_same(source, target):
                continue
            is_contested = os.path.lexists(target) and (self.is_late(path) or theirs.is_late(place))
            if is_contested or place in theirs._recorded or (target.is_dir() and not target.is_symlink()):
                target = target.with_name(target.name + _KEPT)
                other = "A job has written another" if is_contested else "A package now has"
                progress.warn(f"{other} {place}, so one of the two is kept as {place}{_KEPT}.")
            _make_folder_like(source.parent, target.parent)
            _put(source, target)

    def _carry_package(self, name: str, new: Environment) -> None:
        for path in self._files_of_packages.get(name, ()):
            source, target = self.prefix / path, new.prefix / path
            if os.path.lexists(target) or not os.path.lexists(source):
                continue
            _make_folder_like(source.parent, target.parent)
            if path.startswith("bin/") and not source.is_symlink() and source.read_bytes().startswith(b"#!"):
                target.write_bytes(source.read_bytes().replace(bytes(self.prefix) + b"/", bytes(new.prefix) + b"/"))
                shutil.copymode(source, target)
            else:
                _put(source, target)

    def _clash(self, name: str, lock: Lock) -> str:
        """Return why a package that was installed by hand cannot stay beside the lock, or ""."""
        assert self._lock
        versions = locked_versions(lock)
        wheel = installed_wheels(self._site_packages).get(name)
        if name in versions:
            return ""  # the lock has taken it over
        if any(file.name == name.rsplit("-", 2)[0] for file in lock.conda) and not wheel:
            return "the lock has its own"
        if lock.stack.python != self._lock.stack.python:
            return f"the lock has Python {lock.stack.python}"
        declared = PathDistribution(wheel.dist_info).requires if wheel else None
        for need in filter(None, map(parse_declared, declared or ())):
            if not marker_applies(need.marker, lock.target.platform, python_of(lock)):
                continue
            if need.name not in versions and need.name in locked_versions(self._lock):
                return f"it needs {need.name}, which the lock no longer has"
            if versions.get(need.name) and not need.specifier.contains(versions[need.name], prereleases=True):
                return f"it needs {need.name}{need.specifier}, and the lock has {versions[need.name]}"
        return ""

    def _foreign_below(self, folder: str) -> Iterator[str]:
        with os.scandir(self.prefix / folder) as listing:
            entries = list(listing)
        if folder and not entries and not _SITE_PACKAGES.match(f"{folder}/"):
            yield folder.rstrip("/")
        for entry in entries:
            path = folder + entry.name
            if path in self._recorded or _UNRECORDED.fullmatch(path) or self._is_cuda_link(path):
                continue
            if entry.is_dir(follow_symlinks=False):
                yield from self._foreign_below(f"{path}/")
            elif entry.is_symlink() or entry.is_file():
                yield path

    def _is_cuda_link(self, path: str) -> bool:
        """dsenv links CUDA's libraries into lib/, and into a folder of its own without their versions."""
        found = re.fullmatch(r"lib/(lib[^/]+\.so)(\.\d+)+", path)
        return found is not None and os.path.lexists(self.environment.own / "lib" / found[1])

    @cached_property
    def _recorded(self) -> set[str]:
        return {path for paths in self._files_of_packages.values() for path in paths}

    @cached_property
    def _files_of_packages(self) -> dict[str, list[str]]:
        files: dict[str, list[str]] = {}
        site_packages = os.path.relpath(self._site_packages, self.prefix)
        for file in wheel_files(self._site_packages):
            files.setdefault(file.package, []).append(os.path.normpath(f"{site_packages}/{file.path}"))
        for name, wheel in installed_wheels(self._site_packages).items():
            if name not in files:  # it has no RECORD
                files[name] = [
                    os.path.relpath(path, self.prefix) for path in (wheel.dist_info, *wheel.dist_info.rglob("*"))
                ]
        for record in self.prefix.glob("conda-meta/*.json"):
            with contextlib.suppress(InputError):
                paths = [file.path for file in conda_files(self.prefix, record.stem)]
                files[record.stem] = [*paths, f"conda-meta/{record.name}"]
        return files

    @cached_property
    def _lock(self) -> Lock | None:
        try:
            return read_lock(self.environment.lock)
        except InputError:
            return None

    @cached_property
    def _site_packages(self) -> Path:
        """conda's Python may also have it under a shorter version, by a link."""
        found = self.prefix.glob("lib/python3.*/site-packages")
        return max(found, key=lambda path: len(path.parent.name), default=self.prefix / "lib/site-packages")


def _release(version: str) -> str:
    return canonicalize_version(version.partition("+")[0])


def _time_of(path: Path) -> int:
    return path.lstat().st_mtime_ns if os.path.lexists(path) else 0


def _is_same(source: Path, target: Path) -> bool:
    if source.is_symlink() or target.is_symlink():
        return source.is_symlink() and target.is_symlink() and os.readlink(source) == os.readlink(target)
    if source.is_dir():
        return target.is_dir()
    return target.is_file() and (source.samefile(target) or filecmp.cmp(source, target))


def _make_folder_like(source: Path, folder: Path) -> None:
    """Make the folder and those above it, each as private as the one that it stands for."""
    if not folder.is_dir():
        _make_folder_like(source.parent, folder.parent)
        if os.path.lexists(folder):
            raise InputError("bad-environment", f"Your folder {source} has the name of a package's file.", "Rename it.")
        folder.mkdir()
        folder.chmod(source.stat().st_mode | 0o700)


def _put(source: Path, target: Path) -> None:
    if source.is_dir() and not source.is_symlink():
        _make_folder_like(source, target)
        return
    target.unlink(missing_ok=True)
    if source.is_symlink():
        target.symlink_to(os.readlink(source))
    else:
        link_or_copy(source, target)
