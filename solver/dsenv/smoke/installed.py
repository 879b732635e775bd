"""What is installed in an environment: each package's modules, and the package that a file or module belongs to."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from importlib.metadata import Distribution, distributions
from pathlib import Path

from packaging.utils import canonicalize_name

# Many packages ship these by mistake.
_STRAY = re.compile(
    r"tests?|testing|docs?|examples?|benchmarks?|scripts?|tools|setup|conftest|build|src|bin|demos?|_.*"
)
_IN_SITE_PACKAGES = re.compile(r"site-packages/(.+)")


@dataclass(frozen=True)
class Package:
    name: str
    version: str
    files: tuple[str, ...]  # of code, from site-packages
    top_level: tuple[str, ...]  # as its build listed them. For an editable package, nothing else tells.

    def __str__(self) -> str:
        return f"{self.name} {self.version}"


class Installed:
    def __init__(self, prefix: Path, python: str) -> None:
        self.prefix = prefix
        self.site_packages = prefix / f"lib/python{python}/site-packages"
        found = [_read(one) for one in distributions(path=[str(self.site_packages)])]
        self.packages = {package.name: package for package in found if package.name}

    def modules_of(self, name: str) -> list[str]:
        """Return what a user of the package imports. A package of data or programs has nothing."""
        package = self.packages[name]
        modules = _importable(package.files) or list(package.top_level)
        own = [module for module in modules if _squeezed(module) == _squeezed(name)]
        return own or [module for module in modules if not _STRAY.fullmatch(module.partition(".")[0])]

    def of_conda_package(self, record_name: str) -> list[str]:
        """Return the Python packages that a conda package installed."""
        record = self.prefix / f"conda-meta/{record_name}.json"
        files = "\n".join(json.loads(record.read_bytes()).get("files", ())) if record.exists() else ""
        names = map(canonicalize_name, re.findall(r"(?m)site-packages/([^/-]+)-[^/]*\.(?:dist|egg)-info", files))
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

    @cached_property
    def _owners(self) -> dict[str, str]:
        return {file: package.name for package in self.packages.values() for file in package.files}


def _read(distribution: Distribution) -> Package:
    text = distribution.read_text("METADATA") or distribution.read_text("PKG-INFO") or ""
    name, version = (re.search(rf"(?m)^{key}: *(\S+)", text) for key in ("Name", "Version"))
    record = distribution.read_text("RECORD") or ""
    files = tuple(re.findall(r"(?m)^(\w[^,\n]*\.(?:py|so)),", record))
    top_level = (distribution.read_text("top_level.txt") or "").split() or _in_editable_folders(distribution, record)
    top_level = [module for module in top_level if module.isidentifier()]
    if files and not _is_editable(distribution):
        top_level = []
    return Package(canonicalize_name(name[1]) if name else "", version[1] if version else "", files, tuple(top_level))


def _is_editable(distribution: Distribution) -> bool:
    return bool(re.search(r'"editable": *true', distribution.read_text("direct_url.json") or ""))


def _in_editable_folders(distribution: Distribution, record: str) -> list[str]:
    """Return the packages in the folders that an editable package's .pth files name."""
    if not _is_editable(distribution):
        return []
    texts = [Path(str(distribution.locate_file(name))).read_text() for name in re.findall(r"(?m)^(.+\.pth),", record)]
    folders = [Path(line) for text in texts for line in text.splitlines() if line.startswith("/")]
    return sorted(path.parent.name for folder in folders for path in folder.glob("*/__init__.py"))


def _importable(files: Iterable[str]) -> list[str]:
    """Return the outermost packages and modules. Of a namespace such as `google`, the packages inside it count."""
    paths = [file.split("/") for file in files]
    packages = {tuple(path[:-1]) for path in paths if path[-1] == "__init__.py"}
    modules: set[tuple[str, ...]] = {(path[0].partition(".")[0],) for path in paths if len(path) == 1}
    modules |= {names for names in packages if not any(names[:depth] in packages for depth in range(1, len(names)))}
    valid = [names for names in modules if all(map(str.isidentifier, names)) and not names[0].startswith("__editable")]
    return sorted(".".join(names) for names in valid if not names[0].startswith(("_editable_impl", "__pycache__")))


def _squeezed(name: str) -> str:
    return re.sub(r"[-_.]", "", name.lower())
