"""Gather the declarations from a request and from each file that it names."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal

from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.errors import InputError
from dsenv.fetch.urls import LINKS_ALIAS, local_path
from dsenv.inputs.conda_specs import CondaSpecReader, read_channel
from dsenv.inputs.declarations import BAD_INPUT, Declarations, Location
from dsenv.inputs.formats import conda_files
from dsenv.inputs.formats.pyproject import ListKind, Pyproject
from dsenv.inputs.formats.requirements_file import PipReader
from dsenv.inputs.formats.setuptools_files import SetupReader
from dsenv.inputs.formats.uv_lock import UvLock
from dsenv.inputs.requirement import read_requirement
from dsenv.inputs.root import PYPROJECT, SETUP_FILES
from dsenv.metadata.source_package import read_source_package, with_extras
from dsenv.model.request import Request
from dsenv.model.requirements import USUAL_PYTHON, extras_in
from dsenv.util.log import log
from dsenv.util.text import clean_text, read_text, refuse_merge_conflict

FileKind = Literal[
    "requirements.txt", "pyproject.toml", "setup.py", "setup.cfg", "uv.lock", "environment.yml", "conda list"
]
_MOST_INCLUDES = 50


def gather(
    given: Request, base: Path, platform: str, drafts: Mapping[Path, str], python: Version = USUAL_PYTHON
) -> Declarations:
    """`drafts` has texts that stand in for files, by their resolved paths."""
    declared = Declarations(platform, python)
    command_line = Location(base)
    _read_options(given, command_line, declared)
    reader = _FileReader(given, declared, drafts)
    for name in given.files:
        reader.include(base / name, command_line, False)
    for name in given.constraint_files:
        reader.include(base / name, command_line, True)
    _check_offered("extra", given.extras, reader.offered["extra"] | _ask_folders(given, declared, reader))
    if not reader.offered["group"].issuperset(map(canonicalize_name, given.groups)):
        for folder in editable_folders(declared):
            reader.include_groups_of(folder / PYPROJECT)
    _check_offered("group", given.groups, reader.offered["group"])
    return declared


def editable_folders(declared: Declarations) -> list[Path]:
    return [folder for entry in declared.requirements if entry.editable and (folder := local_path(entry.address))]


def gather_package(folder: Path, drafts: Mapping[Path, str], extras: tuple[str, ...] = ()) -> Declarations | None:
    """Read what the package in `folder` requires, from its own files. Return None if only running it would tell."""
    readable = []
    for name in (PYPROJECT, *SETUP_FILES):
        with suppress(InputError):
            readable.append(gather(Request(files=(name,), extras=extras), folder, "linux-64", drafts))
    return max(readable, key=lambda declared: bool(declared.requirements), default=None)


def requires_of_package(folder: Path, drafts: Mapping[Path, str], extras: Iterable[str]) -> list[str] | None:
    """Do as `gather_package` does, and return the requirements as the package's metadata would have them."""
    declared = gather_package(folder, drafts)
    if declared is None:
        return None
    requires = [entry.text for entry in declared.requirements if not entry.unnamed]
    for extra in extras:
        with_extra = gather_package(folder, drafts, (extra,)) or declared
        texts = [entry.text for entry in with_extra.requirements if not entry.unnamed]
        requires += with_extras([], {extra: texts})
    return requires


def _read_options(given: Request, location: Location, declared: Declarations) -> None:
    for text in given.requirements:
        declared.requirements.append(read_requirement(text, location, declared))
    for text in given.editables:
        declared.requirements.append(read_requirement(text, location, declared, editable=True))
    for text in given.constraints:
        declared.constraints.append(read_requirement(text, location, declared))
    for text in given.overrides:
        declared.overrides.append(read_requirement(text, location, declared))
    conda = CondaSpecReader(declared)
    for spec in given.conda:
        conda.read(spec, location)
    conda.finish()
    for channel in given.channels:
        read_channel(channel, location, declared)
    for place in given.find_links:
        if not LINKS_ALIAS.fullmatch(place):
            declared.add_links(place, location)
    declared.indexes |= dict.fromkeys(given.indexes, location)
    for pair in given.pinned_indexes:
        package, _, alias = pair.partition("=")
        declared.pinned_indexes[canonicalize_name(package)] = alias


def _ask_folders(given: Request, declared: Declarations, reader: _FileReader) -> set[str]:
    """Have the local folders take each extra that no file has. Return those that they offer."""
    unclaimed = [name for name in map(canonicalize_name, given.extras) if name not in reader.offered["extra"]]
    offered: set[str] = set()
    for at, entry in enumerate(declared.requirements if unclaimed else ()):
        folder = local_path(entry.address)
        if folder and folder.is_dir():
            requires = read_source_package(folder, drafts=reader.drafts).requires
            own = set(unclaimed) if requires is None else extras_in(requires)  # else only its build could tell
            declared.requirements[at] = entry.with_extras([name for name in unclaimed if name in own])
            offered |= own
    return offered


def _check_offered(kind: ListKind, asked: tuple[str, ...], offered: set[str]) -> None:
    for name in asked:
        if canonicalize_name(name) not in offered:
            message = f"None of the input files has the {kind} {name!r}."
            raise InputError(BAD_INPUT, message, f"They have: {', '.join(sorted(offered)) or 'none'}.")


class _FileReader:
    """Reads input files, which may include others."""

    def __init__(self, given: Request, declared: Declarations, drafts: Mapping[Path, str]) -> None:
        self.drafts = drafts
        self.given = given
        self.declared = declared
        self.offered: dict[ListKind, set[str]] = {"extra": set(), "group": set()}
        self._open: list[Path] = []
        self._done: set[tuple[Path, Path, bool]] = set()

    def include(self, path: Path, named_at: Location, holds_constraints: bool) -> None:
        if path.resolve() in self._open or len(self._open) > _MOST_INCLUDES:
            named_at.fail(f"including {path.name} leads in a circle, or more than {_MOST_INCLUDES} files deep")
        # A link's own includes start in the link's folder.
        reading = (path.resolve(), path.parent.resolve(), holds_constraints)
        if reading in self._done:
            return
        self._done.add(reading)
        location = Location(path.parent, os.path.relpath(path))
        text = self.drafts.get(path.resolve())
        try:
            text = read_text(Path(location.file), "input file") if text is None else clean_text(text)
        except InputError as error:
            message = f"{named_at}: {error.message}" if named_at.file else error.message
            raise InputError(error.code, message, error.hint) from error
        refuse_merge_conflict(text, location.file, BAD_INPUT)
        if not text.strip() and path.resolve() not in self.drafts:
            self.declared.warn(location, "is empty")
        if not holds_constraints:
            self.declared.files.append(path.resolve())
        self._open.append(path.resolve())
        self._read(text, path.name, location, holds_constraints)
        self._open.pop()

    def include_groups_of(self, path: Path) -> None:
        """Read only the groups of a package that is installed in place. Its own requirements come with it."""
        if path.is_file() and path.resolve() not in self.declared.files:
            text = clean_text(self.drafts.get(path.resolve()) or read_text(path, "input file"))
            reader = Pyproject(text, Location(path.parent, os.path.relpath(path)), self.declared, self.include)
            reader.read_groups(
                name for name in self.given.groups if canonicalize_name(name) not in self.offered["group"]
            )
            self.offered["group"].update(reader.lists["group"])

    def _read(self, text: str, name: str, location: Location, holds_constraints: bool) -> None:
        kind = file_kind(text, name)
        log.debug("decided: %s is read as %s", location, kind)
        extras, groups = self.given.extras, self.given.groups
        if kind in ("pyproject.toml", "uv.lock"):
            reader: Pyproject | UvLock
            if kind == "uv.lock":
                reader = UvLock(text, location, self.declared)
            else:
                reader = Pyproject(text, location, self.declared, self.include)
            reader.read(extras, groups)
            for list_kind, lists in reader.lists.items():
                self.offered[list_kind].update(lists)
        elif kind in ("setup.py", "setup.cfg"):
            setup = SetupReader(text, location, self.declared, self.include)
            self.offered["extra"].update(setup.read_py(extras) if kind == "setup.py" else setup.read_cfg(extras))
        elif kind == "environment.yml":
            conda_files.read_yaml(text, location, PipReader(self.declared, self.include))
        elif kind == "conda list":
            conda_files.read_listing(text, location, PipReader(self.declared, self.include))
        else:
            PipReader(self.declared, self.include, holds_constraints).read_text(text, location)


def file_kind(text: str, name: str) -> FileKind:
    """Tell the kind of a file by its name and content. A conda-lock.yml counts as an environment.yml."""
    suffix = Path(name).suffix.lower()
    if re.search(r"(?m)^version = \d", text) and re.search(r"(?m)^\[\[package\]\]", text):
        return "uv.lock"
    if suffix == ".py":
        return "setup.py"
    if suffix == ".cfg":
        return "setup.cfg"
    if suffix == ".toml" or re.search(r"(?m)^\[(project|tool|dependency-groups)\b", text):
        return "pyproject.toml"
    if suffix in (".yml", ".yaml") or re.search(r"(?mi)^(dependencies|metadata):", text):
        return "environment.yml"
    return "conda list" if conda_files.is_conda_listing(text) else "requirements.txt"
