"""Decide which results of an earlier proof still hold after some packages have changed.

A result holds if its check needs no changed package, and its process never looked for one.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import asdict, dataclass
from importlib.metadata import Distribution, distributions
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name

from dsenv.lock.graph import with_needs
from dsenv.lock.model import Lock
from dsenv.metadata.record import read_record
from dsenv.proof.checks.job import Check
from dsenv.util.files import text_digest
from dsenv.util.log import log

_SCRIPT_GROUPS = ("console_scripts", "gui_scripts")
_OF_OPS = ("torch", "deepspeed", "setuptools")


@dataclass(frozen=True)
class PackageChange:
    """How two environments with the same toolchain differ."""

    locks: tuple[Lock, Lock]
    packages: frozenset[str]
    modules: frozenset[str]  # their top-level modules, before and after, in the canonical form of names
    plugin_groups: frozenset[str]  # their groups of entry points, such as "fsspec.specs"
    has_libraries: bool

    def affects(self, subjects: Collection[str], looked_for: Iterable[str]) -> bool:
        """Return whether the change can affect a check of the packages `subjects`, which looked for these names."""
        old, new = self.locks
        names = set(map(canonicalize_name, looked_for)) | with_needs(old, subjects) | with_needs(new, subjects)
        if names & (self.packages | self.modules):
            return True
        # An editable package's code may have come to import anything since.
        only_adds = self.packages.isdisjoint(package.name for package in old.python_packages)
        if not only_adds and any(package.editable and package.name in names for package in new.direct):
            return True
        return any(re.split(r"[-\d]", group)[0] in names for group in self.plugin_groups)


def change_between(
    old_prefix: Path, old: Lock, new_prefix: Path, new: Lock, packages: Collection[str]
) -> PackageChange | None:
    """Describe the change of the Python `packages`. Return None if the change can affect anything."""
    same_ops = (old.stack.ops, old.target.gpus) == (new.stack.ops, new.target.gpus)
    if set(old.conda) != set(new.conda) or not same_ops or not (old.has_links and new.has_links):
        return None
    folders = [f"{prefix}/lib/python{new.stack.python}/site-packages" for prefix in (old_prefix, new_prefix)]
    found = [distribution for name in packages for distribution in distributions(name=name, path=folders)]
    files = [path for distribution in found for path in _files(distribution)]
    if any(path.endswith(".pth") or path.startswith("sitecustomize") for path in files):
        log.debug("decided: prove everything again, as a changed package runs whenever Python starts")
        return None
    groups = {entry.group for distribution in found for entry in distribution.entry_points}
    return PackageChange(
        locks=(old, new),
        packages=frozenset(packages),
        modules=frozenset(canonicalize_name(re.split(r"[/.]", path)[0]) for path in files if path[0] != "."),
        plugin_groups=frozenset(canonicalize_name(group) for group in groups if group not in _SCRIPT_GROUPS),
        has_libraries=any(re.search(r"\.so(\.|$)", path) for path in files),
    )


def _files(distribution: Distribution) -> list[str]:
    paths = read_record(distribution.read_text("RECORD") or "")
    return [path for path in paths if not path.startswith("__pycache__/")]


def check_key(check: Check) -> str:
    """Return what a check's result is kept under. It covers the config that the check trains with."""
    return text_digest(repr(asdict(check)))[:32]


@dataclass(frozen=True)
class EarlierProof:
    results: dict[str, Any]  # as a report has them
    change: PackageChange
    only_for_printing: Collection[str]  # packages that can affect an import, and no op or training run

    def result_of(self, check: Check, subjects: Collection[str]) -> dict[str, Any] | None:
        """Return the check's earlier result, if it still holds."""
        result: dict[str, Any] | None = self.results["checks"].get(check_key(check))
        if not result:
            return None
        looked_for = set(result["looked_for"]).difference(self.only_for_printing if check.framework else ())
        return None if self.change.affects(subjects, looked_for) else result

    def ops(self, for_cpu: Collection[str]) -> dict[str, Any] | None:
        """Return the earlier build of the ops, if it still holds. `for_cpu` names the ops that training here needs."""
        build: dict[str, Any] = self.results["ops"]
        of_stack = [result for result in self.results["checks"].values() if set(result["subjects"]) <= set(_OF_OPS)]
        looked_for = {name for result in of_stack for name in result["looked_for"]}.difference(self.only_for_printing)
        is_affected = not looked_for or self.change.affects(_OF_OPS, looked_for)
        return None if is_affected or build["asked_for_cpu"] != sorted(for_cpu) else build
