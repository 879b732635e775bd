"""What is installed in an environment: each package's modules, and the package that a file or module belongs to."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.metadata.record import read_record
from dsenv.metadata.wheel import is_library, main_modules

_IN_SITE_PACKAGES = re.compile(r"(?:site|dist)-packages/(.+)")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    files: tuple[str, ...]  # of code, from site-packages
    top_level: tuple[str, ...]  # as its build listed them. For an editable package, nothing else tells.
    libraries: tuple[str, ...] = ()  # from site-packages
    site_packages: Path = Path()

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Installed:
    def __init__(self, prefix: Path, python: str, path: Sequence[str] = ()) -> None:
        """`path` is the sys.path of an environment that dsenv did not make."""
        self.prefix = prefix
        self.python = Version(python)
        found = map(_read, distributions(path=list(path) or [str(prefix / f"lib/python{python}/site-packages")]))
        self.packages: dict[str, Package] = {}
        for package in found:
            if package.name:
                self.packages.setdefault(package.name, package)

    def modules_of(self, name: str) -> list[str]:
        """Return what a user of the package imports. A package of data or programs has nothing."""
        package = self.packages[name]
        return main_modules(name, package.files, package.top_level)

    def of_conda_package(self, record_name: str) -> list[str]:
        """Return the Python packages that a conda package installed."""
        record = self.prefix / f"conda-meta/{record_name}.json"
        names = map(canonicalize_name, re.findall(r'site-packages/([^/"-]+)-[^/"]*\.(?:dist|egg)-info', _text(record)))
        return [name for name in dict.fromkeys(names) if name in self.packages]

    def owner_of_file(self, path: str) -> str | None:
        inside = _IN_SITE_PACKAGES.search(path)
        return self._owners.get(inside[1]) if inside else None

    def owner_of_module(self, module: str) -> str | None:
        """Return the package that has the module, or else the nearest module above it."""
        names = module.split(".")
        for depth in range(len(names), 0, -1):
            path = "/".join(names[:depth])
            if owner := self._owners.get(f"{path}/__init__.py") or self._owners.get(f"{path}.py"):
                return owner
        return None

    def defines(self, package: str, name: str) -> bool:
        """Return whether one of the package's files has a class or a function of that name at its top."""
        found, definition = self.packages[package], re.compile(rf"(?m)^(class|def) {re.escape(name)}\b")
        return any(definition.search(_text(found.site_packages / file)) for file in found.files if file.endswith(".py"))

    def owners_of_top(self, module: str) -> list[str]:
        """Return the packages that have a part of a top-level module."""
        return [name for name, tops in self._tops.items() if module in tops]

    @cached_property
    def _tops(self) -> dict[str, set[str]]:
        return {
            name: {*package.top_level, *(re.split(r"[/.]", file)[0] for file in package.files)}
            for name, package in sorted(self.packages.items())
        }

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {file: package.name for package in self.packages.values() for file in package.files}


def _read(distribution: Distribution) -> Package:
    text = _text_in(distribution, "METADATA") or _text_in(distribution, "PKG-INFO")
    name, version = (re.search(rf"(?m)^{key}: *(\S+)", text) for key in ("Name", "Version"))
    record = list(read_record(_text_in(distribution, "RECORD")))
    files = tuple(path for path in record if path.endswith((".py", ".so")) and not path.startswith((".", "/")))
    top_level = _text_in(distribution, "top_level.txt").split() or _in_editable_folders(distribution, record)
    top_level = [module for module in top_level if module.isidentifier()]
    if files and not _is_editable(distribution):
        top_level = []
    return Package(
        name=canonicalize_name(name[1]) if name else "",
        version=version[1] if version else "",
        files=files,
        top_level=tuple(top_level),
        libraries=tuple(path for path in record if is_library(path) and not path.startswith((".", "/"))),
        site_packages=Path(str(distribution.locate_file(""))),
    )


def _is_editable(distribution: Distribution) -> bool:
    return bool(re.search(r'"editable": *true', _text_in(distribution, "direct_url.json")))


def _in_editable_folders(distribution: Distribution, record: list[str]) -> list[str]:
    """Return the packages in the folders that an editable package's .pth files name."""
    if not _is_editable(distribution):
        return []
    texts = [_text(Path(str(distribution.locate_file(name)))) for name in record if name.endswith(".pth")]
    folders = [Path(line) for text in texts for line in text.splitlines() if line.startswith("/")]
    return sorted(path.parent.name for folder in folders for path in folder.glob("*/__init__.py"))


def _text(path: Path) -> str:
    """A missing or damaged file is for the comparison with the lock to report."""
    return path.read_text("utf-8", "replace") if path.is_file() else ""


def _text_in(distribution: Distribution, name: str) -> str:
    try:
        return distribution.read_text(name) or ""
    except UnicodeDecodeError:
        return ""
