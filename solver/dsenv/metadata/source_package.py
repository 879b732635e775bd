"""Read what a source package says about itself, without running its setup.py."""

from __future__ import annotations

import ast
import configparser
import contextlib
import re
import tarfile
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from email.parser import HeaderParser
from pathlib import Path
from typing import Any, BinaryIO

from dsenv.errors import SurroundingsError
from dsenv.util.text import parse_toml

_WANTED = re.compile(r"pyproject\.toml|setup\.py|setup\.cfg|PKG-INFO|([^/]+/)?[^/]+\.egg-info/requires\.txt")
_DEFAULT_TOOLS = ("setuptools>=40.8.0", "wheel")


@dataclass(frozen=True)
class Project:
    name: str
    version: str
    requires: tuple[str, ...] | None  # None where only running setup.py would tell
    requires_python: str
    build_requires: tuple[str, ...]
    imports_torch: bool
    imports_pkg_resources: bool


def read_project(path: Path, subdirectory: str = "") -> Project:
    """`path` is a source tree or an sdist."""
    files = read_files(path, _WANTED, subdirectory)
    pyproject = parse_toml(files.get("pyproject.toml", ""), f"pyproject.toml of {path.name}", "bad-package")
    declared = pyproject.get("project", {})
    info = HeaderParser().parsestr(files.get("PKG-INFO", ""))
    setup = _setup_arguments(files.get("setup.py", ""))
    config = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error):
        config.read_string(files.get("setup.cfg", ""))

    def field(key: str) -> str:
        return str(info[key] or declared.get(key) or setup.get(key) or config.get("metadata", key, fallback=""))

    requires = _recorded_requires(files, info.get_all("Requires-Dist") or [])
    if requires is None and "name" in declared and "dependencies" not in declared.get("dynamic", ()):
        requires = _with_extras(declared.get("dependencies", []), declared.get("optional-dependencies", {}))
    elif requires is None and setup and "setup.cfg" not in files and setup.get("install_requires", []) is not None:
        requires = _with_extras(setup.get("install_requires", []), setup.get("extras_require") or {})
    tools = pyproject.get("build-system", {}).get("requires", _DEFAULT_TOOLS)
    return Project(
        name=field("name"),
        version=field("version"),
        requires=requires,
        requires_python=str(info["Requires-Python"] or declared.get("requires-python") or ""),
        build_requires=(*tools, *_as_list(setup.get("setup_requires") or [])),
        imports_torch=_imports(files, "torch"),
        imports_pkg_resources=_imports(files, "pkg_resources"),
    )


def _imports(files: Mapping[str, str], module: str) -> bool:
    return bool(re.search(rf"^[ \t]*(import|from) {module}\b", files.get("setup.py", ""), re.MULTILINE))


def wheel_requirements(wheel: BinaryIO) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        name = next(name for name in archive.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", name))
        return HeaderParser().parsestr(archive.read(name).decode(errors="replace")).get_all("Requires-Dist") or []


def read_files(path: Path, wanted: re.Pattern[str], subdirectory: str = "") -> dict[str, str]:
    """The files that match `wanted`, by their path under the top folder of a tree or an archive."""
    files = {}
    below = f"{subdirectory.strip('/')}/" if subdirectory else ""

    def take(member: str, read: Callable[[], bytes]) -> None:
        name = member.removeprefix("./").partition("/")[2]
        if name.startswith(below) and wanted.fullmatch(name.removeprefix(below)):
            files[name.removeprefix(below)] = read().decode("utf-8-sig", errors="replace")

    try:
        if path.is_dir():
            for file in (file for depth in ("*", "*/*") for file in (path / below).glob(depth) if file.is_file()):
                # A tree's egg-info is left over from some earlier build.
                if ".egg-info" not in file.parent.name:
                    take(f"top/{file.relative_to(path)}", file.read_bytes)
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as bundle:
                for name in bundle.namelist():
                    take(name, lambda name=name: bundle.read(name))  # type: ignore[misc]
        else:
            with tarfile.open(path) as archive:
                for entry in archive:
                    if entry.isfile() and (stream := archive.extractfile(entry)):
                        take(entry.name, stream.read)
    except (tarfile.TarError, zipfile.BadZipFile, EOFError) as error:
        raise SurroundingsError("unreadable-artifact", f"{path.name} is not a source archive.") from error
    return files


def _recorded_requires(files: Mapping[str, str], in_pkg_info: list[str]) -> tuple[str, ...] | None:
    """What setup.py gave on the machine that made the sdist."""
    if in_pkg_info:
        return tuple(in_pkg_info)
    text = next((text for name, text in files.items() if name.endswith("requires.txt")), None)
    if text is None:
        return () if "PKG-INFO" in files and "install_requires" not in files.get("setup.py", "") else None
    requires, marker = [], ""
    for line in filter(None, map(str.strip, text.splitlines())):
        if line.startswith("["):
            extra, _, condition = line.strip("[]").partition(":")
            marker = " and ".join([f"({condition})"] * bool(condition) + [f"extra == '{extra}'"] * bool(extra))
        else:
            requires.append(f"{line} ; {marker}" if marker else line)
    return tuple(requires)


def _with_extras(requires: Any, extras: Mapping[str, Any]) -> tuple[str, ...]:
    found = _as_list(requires)
    for extra, entries in extras.items():
        for entry in _as_list(entries):
            requirement, _, marker = entry.partition(";")
            found.append(f"{requirement} ; {f'({marker}) and ' if marker else ''}extra == '{extra}'")
    return tuple(found)


def _as_list(value: Any) -> list[str]:
    return [entry.strip() for entry in (value.splitlines() if isinstance(value, str) else value) if entry.strip()]


def _setup_arguments(source: str) -> dict[str, Any]:
    """The arguments of `setup()`: their value if it is a literal or a name for one, else None."""
    try:
        module = ast.parse(source)
    except (SyntaxError, ValueError):
        return {}
    assigned = {ast.unparse(node.targets[0]): node.value for node in module.body if isinstance(node, ast.Assign)}
    arguments: dict[str, Any] = {}
    for call in ast.walk(module):
        if isinstance(call, ast.Call) and ast.unparse(call.func) in ("setup", "setuptools.setup"):
            for keyword in call.keywords:
                name = keyword.arg or "install_requires"  # **arguments may hold anything
                written = ast.unparse(keyword.value)
                changed_later = keyword.arg is None or re.search(
                    rf"\b{re.escape(written)}( \+=|\.append|\.extend)", source
                )
                try:
                    arguments[name] = None if changed_later else ast.literal_eval(assigned.get(written, keyword.value))
                except (ValueError, TypeError):
                    arguments[name] = None
    return arguments
