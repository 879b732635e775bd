"""Compare what is installed with the lock."""

from __future__ import annotations

import os
from dataclasses import dataclass

from packaging.utils import canonicalize_version

from dsenv.errors import InputError
from dsenv.install.environment import Environment
from dsenv.install.records import RecordedFile, altered_files, conda_files, installed_wheels, wheel_files
from dsenv.lock.model import DirectPackage, Lock, PypiFile


@dataclass(frozen=True)
class Drift:
    changed: tuple[str, ...]  # a sentence for each locked package that is gone, replaced or edited
    added: tuple[str, ...]  # the packages that the lock does not have


def find_drift(environment: Environment, lock: Lock) -> Drift:
    files = list(wheel_files(environment.site_packages(lock.stack.python)))
    pypi = _pypi_drift(environment, lock, files)
    conda = _conda_drift(environment, lock, files)
    return Drift(pypi.changed + conda.changed, pypi.added + conda.added)


def _pypi_drift(environment: Environment, lock: Lock, files: list[RecordedFile]) -> Drift:
    site_packages = environment.site_packages(lock.stack.python)
    others = installed_wheels(site_packages)
    changed = []
    in_locked_version = set()
    recorded = {file.package for file in files}
    for package in lock.python_packages:
        installed = others.pop(package.name, None)
        if installed is None:
            changed.append(f"{package.name} is gone")
        elif not _is_locked_version(installed.version, package):
            changed.append(f"{package.name} is {installed.version}, and the lock has {package.version}")
        elif package.name not in recorded:
            changed.append(f"{package.name}: its RECORD is damaged")
        else:
            in_locked_version.add(package.name)
    notes = environment.misrecorded
    misrecorded = notes.read_text("utf-8", "replace").splitlines() if notes.exists() else []
    altered = altered_files(site_packages, files)
    edited = {path: name for path, name in altered.items() if name in in_locked_version and path not in misrecorded}
    added = [f"{name} {wheel.version}" for name, wheel in others.items()]
    return Drift((*changed, *_one_sentence_each(edited)), tuple(added))


def _is_locked_version(installed: str, package: PypiFile | DirectPackage) -> bool:
    if isinstance(package, DirectPackage):  # its build decides its version
        return True
    locked = package.version
    if "+" not in locked or "+" not in installed:  # a build may add a local part, and so may a file's name
        locked, installed = locked.partition("+")[0], installed.partition("+")[0]
    return canonicalize_version(installed) == canonicalize_version(locked)


def _conda_drift(environment: Environment, lock: Lock, of_wheels: list[RecordedFile]) -> Drift:
    prefix = environment.prefix
    installed = {path.stem for path in prefix.glob("conda-meta/*.json")}
    locked = {file.record_name for file in lock.conda}
    changed = [f"{name} (conda) is gone or replaced" for name in sorted(locked - installed)]
    # Wheels are installed later, and may overwrite a conda package's file.
    site_packages = environment.site_packages(lock.stack.python)
    overwritten = {os.path.normpath(f"{site_packages}/{file.path}") for file in of_wheels}
    files = []
    for name in sorted(locked & installed):
        try:
            files += conda_files(prefix, name)
        except InputError:
            changed.append(f"{name} (conda): its record in conda-meta is damaged")
    edited = altered_files(prefix, (file for file in files if f"{prefix}/{file.path}" not in overwritten))
    added = [f"{name} (conda)" for name in sorted(installed - locked)]
    return Drift((*changed, *_one_sentence_each(edited)), tuple(added))


def _one_sentence_each(package_by_path: dict[str, str]) -> list[str]:
    """Name one edited file for each package."""
    example = {package: path for path, package in package_by_path.items()}
    return [f"{package}: {path} was edited or removed" for package, path in sorted(example.items())]
