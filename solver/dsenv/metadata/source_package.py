"""Read what a package says about itself, without running its setup.py."""

from __future__ import annotations

import configparser
import contextlib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from email.parser import HeaderParser
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any
from zipfile import ZipFile

from dsenv.metadata.setup_py import FromFile, Unknown, setup_arguments
from dsenv.metadata.source_files import list_files, read_files
from dsenv.metadata.wheel import read_wheel
from dsenv.util.schema import Element
from dsenv.util.text import clean_text, parse_toml

_WANTED = re.compile(r"pyproject\.toml|setup\.py|setup\.cfg|PKG-INFO|([^/]+/)?[^/]+\.egg-info/requires\.txt")
_INSTALLED_FACTS = (
    "project.version project.scripts project.gui-scripts project.entry-points tool.setuptools tool.hatch.build "
    "tool.poetry.version tool.poetry.scripts tool.poetry.packages tool.pdm.build tool.flit tool.uv.build-backend"
)
_DEFAULT_TOOLS = ("setuptools>=40.8.0", "wheel")


@dataclass(frozen=True)
class SourcePackage:
    name: str
    version: str
    requires: tuple[str, ...] | None  # None where only running setup.py would tell
    requires_python: str
    build_requires: tuple[str, ...]
    imports_torch: bool  # in its setup.py, like the next
    imports_pkg_resources: bool


def read_source_package(path: Path, subdirectory: str = "", drafts: Mapping[Path, str] | None = None) -> SourcePackage:
    """Read a source tree or an sdist. `drafts` has texts that stand in for files, by their resolved paths."""
    files = read_files(path, _WANTED, subdirectory)
    if drafts and (draft := drafts.get((path / subdirectory / "pyproject.toml").resolve())):
        files["pyproject.toml"] = clean_text(draft)
    return source_package_of(files, os.path.relpath(path) if path.is_dir() else path.name, is_tree=path.is_dir())


def installed_facts(folder: Path) -> list[object]:
    """Return what decides a source tree's version, commands and packages. Its requirements in TOML are left out."""
    files = read_files(folder, _WANTED) if folder.is_dir() else {}
    pyproject = parse_toml(files.get("pyproject.toml", ""), os.path.relpath(folder / "pyproject.toml"), "bad-package")
    root = Element(pyproject, "pyproject.toml", "bad-package")
    facts = [reduce(getitem, keys.split("."), root).value for keys in _INSTALLED_FACTS.split()]
    return [*facts, files.get("setup.py"), files.get("setup.cfg")]


def modules_in(path: Path, subdirectory: str) -> list[str]:
    """Return the top-level packages of a source tree, an sdist or a wheel, as far as its folders tell."""
    if path.suffix == ".whl":
        with ZipFile(path) as wheel:
            return list(read_wheel(wheel).modules)
    names = list_files(path, subdirectory)
    found = (re.fullmatch(r"(?:src/|python/|lib/)?(\w+)/__init__\.py", name) for name in names)
    return [match[1] for match in found if match]


def source_package_of(files: Mapping[str, str], origin: str, *, is_tree: bool = False) -> SourcePackage:
    """Read the texts of a package's files, which are given by their paths.

    In a tree that was unpacked from an sdist, pyproject.toml may have been edited since PKG-INFO was written.
    """
    pyproject = _checked_pyproject(files.get("pyproject.toml", ""), f"{origin}/pyproject.toml")
    project = pyproject.get("project", {})
    info = HeaderParser().parsestr(files.get("PKG-INFO", ""))
    setup_py = files.get("setup.py", "")
    setup = _setup_arguments(setup_py)
    setup_cfg = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        setup_cfg.read_string(files.get("setup.cfg", ""))

    def first_stated(key: str) -> str:
        return str(info[key] or project.get(key) or setup.get(key) or setup_cfg.get("metadata", key, fallback=""))

    requires = None if is_tree and project else _recorded_requires(files, info.get_all("Requires-Dist") or [])
    if requires is None:
        requires = _stated_requires(files, project, setup)
    tools = pyproject.get("build-system", {}).get("requires", _DEFAULT_TOOLS)
    setup_requires = setup.get("setup_requires") or setup_cfg.get("options", "setup_requires", fallback="")
    return SourcePackage(
        name=first_stated("name"),
        version=first_stated("version"),
        requires=requires,
        requires_python=str(info["Requires-Python"] or project.get("requires-python") or ""),
        build_requires=(*tools, *_as_list(setup_requires)),
        imports_torch=_imports(setup_py, "torch"),
        imports_pkg_resources=_imports(setup_py, "pkg_resources"),
    )


def _checked_pyproject(text: str, origin: str) -> dict[str, Any]:
    data = parse_toml(text, origin, "bad-package")
    root = Element(data, origin, "bad-package")
    extras = [entries for _, entries in root["project"]["optional-dependencies"].items()]
    for entries in (
        root["project"]["dependencies"],
        root["project"]["dynamic"],
        root["build-system"]["requires"],
        *extras,
    ):
        entries.texts()
    return data


def _imports(source: str, module: str) -> bool:
    return bool(re.search(rf"^[ \t]*(import|from) {module}\b", source, re.MULTILINE))


def _recorded_requires(files: Mapping[str, str], in_pkg_info: list[str]) -> tuple[str, ...] | None:
    """Return what setup.py gave on the machine that made the sdist, or None if that was not recorded."""
    if in_pkg_info:
        return tuple(in_pkg_info)
    for name, text in files.items():
        if name.endswith("requires.txt"):
            return _read_requires_txt(text)
    if "PKG-INFO" in files and "install_requires" not in files.get("setup.py", ""):
        return ()
    return None


def _read_requires_txt(text: str) -> tuple[str, ...]:
    """Read an egg-info's requirements. A heading `[extra:marker]` applies to the lines below it."""
    requires = []
    extra = marker = ""
    for line in map(str.strip, text.splitlines()):
        if line.startswith("["):
            extra, _, marker = line.strip("[]").partition(":")
        elif line:
            requires.append(_with_conditions(line, marker, extra))
    return tuple(requires)


def _stated_requires(
    files: Mapping[str, str], project: Mapping[str, Any], setup: Mapping[str, Any]
) -> tuple[str, ...] | None:
    """Return the requirements that stand as literals in pyproject.toml or setup.py, or None if they are computed."""
    if "name" in project and "dependencies" not in project.get("dynamic", ()):
        return with_extras(project.get("dependencies", []), project.get("optional-dependencies", {}))
    if setup and "setup.cfg" not in files and setup.get("install_requires", []) is not None:
        return with_extras(setup.get("install_requires", []), setup.get("extras_require") or {})
    return None


def with_extras(requires: Any, extras: Mapping[str, Any]) -> tuple[str, ...]:
    found = _as_list(requires)
    for extra, entries in extras.items():
        for entry in _as_list(entries):
            requirement, _, marker = entry.partition(";")
            found.append(_with_conditions(requirement, marker, extra))
    return tuple(found)


def _with_conditions(requirement: str, marker: str, extra: str) -> str:
    conditions = []
    if marker:
        conditions.append(f"({marker})")
    if extra:
        conditions.append(f"extra == '{extra}'")
    return f"{requirement} ; {' and '.join(conditions)}" if conditions else requirement


def _as_list(value: Any) -> list[str]:
    """setuptools takes a list of requirements, or one text with a line for each."""
    entries = value.splitlines() if isinstance(value, str) else value
    texts = [entry.strip() for entry in entries if isinstance(entry, str)]
    return [text for text in texts if text and not text.startswith("#")]


def _setup_arguments(source: str) -> dict[str, Any]:
    """Return the arguments of `setup()`. The value of one that its literals do not tell in full is None."""
    try:
        arguments = setup_arguments(source) or {}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return {}
    return {key: value if _is_known(value) else None for key, value in arguments.items()}


def _is_known(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_known, value.values()))
    if isinstance(value, list):
        return all(map(_is_known, value))
    return not isinstance(value, Unknown | FromFile)
