"""Find the lists of a project's files, and the one that a requirement belongs in."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.inputs.gather import FileKind, editable_folders, file_kind, gather, gather_package
from dsenv.inputs.manifest import ENVIRONMENTS, REQUEST_KEYS, Manifest, read_manifest
from dsenv.inputs.root import MANIFEST
from dsenv.lock.graph import asked_for
from dsenv.lock.model import Locks
from dsenv.model.request import Request
from dsenv.util.text import clean_text
from dsenv.workspace.edit.drafts import Drafts
from dsenv.workspace.edit.entries import (
    entries_for,
)
from dsenv.workspace.edit.lists import (
    EditableList,
    PlainList,
    PoetryTable,
    RequirementsFile,
    TomlList,
    parse_document,
    shown,
)

_KEYS = ("packages", "editable", "conda", "group", "extra", "requirement")
_MAIN_FILES = ("requirements", "base", "main", "common", "core")
_FILES_OF_GROUPS = ("requirements-{}.txt", "requirements/{}.txt", "requirements_{}.txt", "{}-requirements.txt")


@dataclass(frozen=True)
class Section:
    """Which of a project's lists is meant. With neither name, it is the main one."""

    group: str = ""
    extra: str = ""


class ProjectLists:
    """Reads through the drafts. Without a manifest, the lock's own inputs stand in for its keys."""

    def __init__(self, lock_file: Path, manifest: Manifest | None, locks: Locks, env: str, drafts: Drafts) -> None:
        """`env` names the environment that is installed here, if any."""
        self.lock_file = lock_file
        self.base = lock_file.resolve().parent
        self.drafts = drafts
        self._env = env
        self._manifest = manifest
        self._locks = locks
        self._recorded = {
            name: {key: list(getattr(lock.request, REQUEST_KEYS[key])) for key in _KEYS} for name, lock in locks.items()
        }

    @property
    def manifest(self) -> Manifest | None:
        """The manifest as it is after the edits."""
        return self._manifest and read_manifest(self._manifest.path, self.drafts.texts)

    @property
    def requests(self) -> dict[str, Request]:
        """Each environment's inputs as they are after the edits."""
        if manifest := self.manifest:
            return {name: entry.request for name, entry in manifest.environments.items()}
        edited = {name: {REQUEST_KEYS[key]: keys[key] for key in _KEYS} for name, keys in self._recorded.items()}
        return {name: replace(lock.request, **edited[name]) for name, lock in self._locks.items()}  # type: ignore[arg-type]

    def reach_here(self, holders: list[EditableList]) -> bool:
        """Return whether this machine's environment takes one of the lists. Without one, all environments must."""
        for name, request in self.requests.items():
            if self._env not in self.requests or name == self._env:
                files = [*self._own_files(), *self._gather(request).files]
                own = [place for place in holders if not place.key or place.environment in ("", name)]
                if not any(place.key or place.path in files for place in own):
                    return False
        return True

    def key_for_here(self, key: str) -> EditableList:
        own = [place for place in self.of_key(key, of_all=True) if place.environment == self._env]
        return (own or self.of_key(key))[0]

    def of_section(self, section: Section) -> list[EditableList]:
        """Return the section's lists. The first is where a new requirement goes."""
        files, own = self._files(), self._own_files()
        pyprojects = [path for path, kind in files.items() if kind == "pyproject.toml"]
        plain = [path for path, kind in files.items() if kind == "requirements.txt"]
        if section == Section():
            lists = [place for path in pyprojects for place in self._main_lists(path)]
            lists += [RequirementsFile(self.drafts, path) for path in plain]
            in_all = [place for place in lists if place.path in own or self._is_in_every_environment(place)]
            keys = [*self.of_key("packages", of_all=True), *self.of_key("editable", of_all=True)]
            # An installed project's author keeps each of its other files for one purpose, such as metrics.txt.
            first = [place for place in in_all if not own or place.path in own or place.path.stem in _MAIN_FILES]
            ordered = [*first, *keys, *(place for place in lists if place not in first)]
            # Filled, an empty list in pyproject.toml would hide the file that has the project's requirements.
            unused = [place for place in in_all if len(files) > 1 and place.path in pyprojects and not place.entries()]
            return sorted(ordered, key=lambda place: place in unused)
        name = section.group or section.extra
        if not re.fullmatch(r"[A-Za-z0-9]([\w.-]*[A-Za-z0-9])?", name, re.ASCII):
            raise InputError("bad-request", f"{name!r} cannot be the name of a group or an extra.")
        table = ("dependency-groups",) if section.group else ("project", "optional-dependencies")
        listed = [TomlList(self.drafts, path, (*table, name)) for path in pyprojects[:1]]
        named = [path for path in plain if name in re.split(r"[-_.]", path.stem)]
        usual = [self.base / pattern.format(name) for pattern in _FILES_OF_GROUPS]
        named += filter(Path.is_file, usual)
        if listed and (listed[0].entries() or not named):
            return [*listed]
        new = usual[1] if (self.base / "requirements").is_dir() else usual[0]
        return [RequirementsFile(self.drafts, named[0] if named else new)]

    def _main_lists(self, pyproject: Path) -> Iterator[EditableList]:
        document = parse_document(self.drafts, pyproject).unwrap()
        project = document.get("project", {})
        has_poetry = "dependencies" in document.get("tool", {}).get("poetry", {})
        is_dynamic = "dependencies" in project.get("dynamic", ())
        if "dependencies" in project or (project and not is_dynamic and not has_poetry):
            yield TomlList(self.drafts, pyproject, ("project", "dependencies"))
        if has_poetry:
            yield PoetryTable(self.drafts, pyproject)

    def _files(self) -> dict[Path, FileKind]:
        """Return the files that hold requirements: the installed project's, the named ones, and those they include."""
        paths = self._own_files()
        paths += [(self.base / name).resolve() for request in self.requests.values() for name in request.files]
        paths += [path for declared in self._gathered() for path in declared.files]
        kinds = {path: file_kind(clean_text(self.drafts.read(path)), path.name) for path in paths}
        return {
            path: kind for path, kind in kinds.items() if not re.match(r"\s*Package\s+Version", self.drafts.read(path))
        }

    def _own_files(self) -> list[Path]:
        """Return the files with the project's own requirements, if it is installed in every environment."""
        if not all(self.base in map(Path.resolve, editable_folders(declared)) for declared in self._gathered()):
            return []
        declared = gather_package(self.base, self.drafts.texts)
        return list(declared.files) if declared else []

    def _is_in_every_environment(self, place: EditableList) -> bool:
        return all(place.path in declared.files for declared in self._gathered())

    def is_in_any_environment(self, place: EditableList) -> bool:
        return any(place.path in declared.files for declared in self._gathered())

    def offers_extra(self, extra: str) -> bool:
        """Return whether some environment has an input with that extra."""
        for request in self.requests.values():
            with suppress(InputError):
                gather(replace(request, groups=(), extras=(extra,)), self.base, "linux-64", self.drafts.texts)
                return True
        return False

    def _gathered(self) -> list[Declarations]:
        return list(map(self._gather, dict.fromkeys(self.requests.values())))

    def _gather(self, request: Request) -> Declarations:
        """Groups and extras are left out, as one that is about to get its first package is not there yet."""
        return gather(replace(request, groups=(), extras=()), self.base, "linux-64", self.drafts.texts)

    def of_key(self, key: str, *, of_all: bool = False) -> list[EditableList]:
        """Return the lists of a key that every environment takes. With `of_all`, also each environment's own."""
        if not self._manifest:
            return [PlainList(keys[key], key, self.lock_file, name) for name, keys in self._recorded.items()]
        path = self._manifest.path
        top = () if path.name == MANIFEST and "tool" not in parse_document(self.drafts, path) else ("tool", "dsenv")
        own = [(*top, ENVIRONMENTS, name, key) for name in self._manifest.environments if name and of_all]
        return [TomlList(self.drafts, path, keys) for keys in [(*top, key), *own]]

    def not_asked_for(self, name: str, section: Section) -> InputError:
        """Say where the package is, if it is anywhere."""
        message = f"{name} is not in {self.of_section(section)[0].label}."
        pyprojects = [path for path, kind in self._files().items() if kind == "pyproject.toml"]
        for path in pyprojects:
            document = parse_document(self.drafts, path).unwrap()
            tables = {"--group": ("dependency-groups",), "--extra": ("project", "optional-dependencies")}
            for flag, keys in tables.items():
                for listed in (document.get("project", {}) if flag == "--extra" else document).get(keys[-1], {}):
                    if entries_for(
                        TomlList(self.drafts, path, (*keys, listed)), Declared(name, Location(self.base)), {}
                    ):
                        message = f"{name} is in the {flag[2:]} {listed}."
                        return InputError("not-asked-for", message, f"Run `dsenv remove {flag} {listed} {name}`.")
        for declared in (*self._gathered(), *filter(None, [gather_package(self.base, self.drafts.texts)])):
            for entry in (*declared.requirements, *declared.conda):
                if entry.name != name:
                    continue
                hint = f"Run `dsenv remove {'--conda ' if entry in declared.conda else ''}{name}`."
                kind = self._files().get(Path(entry.location.file).resolve())
                if kind == "uv.lock":
                    hint = f"It is uv's. Run `uv remove {name} && dsenv solve -o {shown(self.lock_file)}`."
                elif kind not in (None, "requirements.txt"):
                    hint = (
                        f"It is at {entry.location}. Remove it there, and run `dsenv solve -o {shown(self.lock_file)}`."
                    )
                return InputError("not-asked-for", message, hint)
        packages = [package for lock in self._locks.values() for package in (*lock.python_packages, *lock.conda)]
        if any(package.name == name for package in packages):
            return InputError("not-asked-for", message, f"`dsenv why {name}` tells what needs it.")
        close = difflib.get_close_matches(
            name, [key[1] for lock in self._locks.values() for key in asked_for(lock)], n=1
        )
        return InputError("not-asked-for", message, f"Did you mean {close[0]}?" if close else "")
