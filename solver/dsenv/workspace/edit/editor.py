"""Find the list that a requirement belongs in, and add it there or remove it."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.fetch.urls import without_secrets
from dsenv.inputs.conda_specs import parse_conda_spec
from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.inputs.gather import FileKind, editable_folders, file_kind, gather, gather_package
from dsenv.inputs.manifest import ENVIRONMENTS, REQUEST_KEYS, Manifest, read_manifest
from dsenv.inputs.rebase import rebased
from dsenv.inputs.root import MANIFEST
from dsenv.inputs.typed import TypedRequirement
from dsenv.lock.model import Locks
from dsenv.masking import redact
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement
from dsenv.util.text import clean_text
from dsenv.workspace.edit.drafts import Drafts
from dsenv.workspace.edit.entries import (
    as_declared,
    conda_positions,
    entries_for,
    entry_to_replace,
    has_address,
    merged,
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


class Editor:
    """Edits drafts of the project's files. Without a manifest, the lock's own inputs stand in for its keys."""

    def __init__(
        self, lock_file: Path, manifest: Manifest | None, locks: Locks, env: str, moving: Collection[str]
    ) -> None:
        """`env` names the environment that is installed here, if any. The packages in `moving` may lose an address."""
        self.ranges: list[Requirement] = []  # those asked for. A package at an address cannot state one.
        self.must_be_locked: list[str] = []
        self._env = env
        self._moving = set(map(canonicalize_name, moving))
        self.drafts = Drafts()
        self.base = lock_file.resolve().parent
        self.lock_file = lock_file
        self.notes: list[str] = []  # a sentence for each edit
        self._added: dict[tuple[str, str], str] = {}  # by name and marker
        self._manifest = manifest
        self._locks = locks
        direct = [package for lock in locks.values() for package in lock.direct]
        self._names = {
            package.git or package.url or (self.base / package.path).resolve().as_uri(): package.name
            for package in direct
        }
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

    def add(self, text: str, section: Section, *, editable: bool = False) -> None:
        """Add a requirement as it was typed in the current folder. One on the same package is replaced where it is."""
        if re.search(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]|\s#|\\$|^-", text.strip()):
            raise InputError("bad-requirement", f"{text!r} is not a requirement.")
        new = as_declared(text, Path.cwd(), editable=editable)
        self._refuse_a_second(new)
        self._withhold_credentials(text)
        if not has_address(new):
            wanted = parse_requirement(new.text)
            self.ranges.append(wanted)
            self.must_be_locked += [] if wanted.marker else [wanted.name]
        lists = self._lists(section)
        found = [(place, at) for place in lists if (at := entry_to_replace(place, new, self._names)) is not None]
        holders = []
        for place, at in found:
            if self._update(place, at, text, new):
                holders.append(place)
        if not holders:
            self._append(lists[0], text, new, section)
        elif section == Section() and not self._reaches_here(holders):
            place = self._key_for_here("editable" if editable else "packages")
            place.change(len(place.entries()), _spelt_for(place, text, new))
            self._note(f"Added {text.strip()} to {place.label}.")
        self._include(lists[0], section)

    def _update(self, place: EditableList, at: int, text: str, new: Declared) -> bool:
        """Change an entry that is there. Return False if its list cannot hold what it becomes."""
        old = TypedRequirement.parse(place.entries()[at])
        may_move = new.name in self._moving
        if (has_address(new) or (may_move and old.address)) and not _can_hold(place, new):
            if old.address or place.key:  # a mere range stays: the project may publish it
                place.change(at, None)
            return False
        entry = merged(old, TypedRequirement.parse(_spelt_for(place, text, new)), may_move=may_move)
        if entry == old:
            self._note(f"{place.label} has {old} already.")
        else:
            place.change(at, str(entry))
            self._note(f"Changed {place.label} to have {entry}.")
        return True

    def _withhold_credentials(self, text: str) -> None:
        """A password that is typed serves this command, and is not written down. A variable is."""
        address = TypedRequirement.parse(text.strip()).address.lstrip("@ ")
        if "${" not in address and without_secrets(address) != address:
            self.drafts.withhold(address, without_secrets(address))
            self._note("The address is written without its login. Put '${TOKEN}' in its place, or use ~/.netrc.")

    def _reaches_here(self, holders: list[EditableList]) -> bool:
        """Return whether this machine's environment takes one of the lists. Without one, all environments must."""
        for name, request in self.requests.items():
            if self._env not in self.requests or name == self._env:
                files = [*self._own_files(), *self._gather(request).files]
                own = [place for place in holders if not place.key or place.environment in ("", name)]
                if not any(place.key or place.path in files for place in own):
                    return False
        return True

    def _key_for_here(self, key: str) -> EditableList:
        own = [place for place in self._keys(key, of_all=True) if place.environment == self._env]
        return (own or self._keys(key))[0]

    def add_conda(self, spec: str) -> None:
        new = parse_conda_spec(spec)
        had_it = [(place, at) for place in self._keys("conda", of_all=True) for at in conda_positions(place, new.name)]
        for place, at in had_it:
            channel, _, old = place.entries()[at].rpartition("::")
            keeps_channel = channel and not new.channel and new.name not in self._moving
            text = spec.strip().rpartition("::")[2] if new.version or new.build else old
            if named := (channel if keeps_channel else new.channel):
                text = f"{named}::{text}"
            place.change(at, text)
            self._note(f"{place.label} has {text}.")
        if had_it and self._reaches_here([place for place, _ in had_it]):
            return
        for place in [self._key_for_here("conda")] if had_it else self._keys("conda"):
            place.change(len(place.entries()), spec.strip())
            self._note(f"Added {spec} to {place.label}.")

    def remove(self, name: str, section: Section) -> None:
        """Remove every requirement on a package from the section. Refuse if there is none that can be edited."""
        wanted = as_declared(name, Path.cwd())
        found = [(place, at) for place in self._lists(section) for at in entries_for(place, wanted, self._names)]
        if not found:
            raise self._not_asked_for(wanted.name or name, section)
        for place, at in reversed(found):
            place.change(at, None)
            self._note(f"Removed {name} from {place.label}.")

    def remove_conda(self, spec: str) -> None:
        name = parse_conda_spec(spec).name
        found = [(place, at) for place in self._keys("conda", of_all=True) for at in conda_positions(place, name)]
        if not found:
            raise self._not_asked_for(name, Section())
        for place, at in reversed(found):
            place.change(at, None)
            self._note(f"Removed {name} from {place.label}.")

    def keep_input_files(self) -> None:
        """Name the input files in the manifest, if the edits have changed which ones it would take by itself."""
        before, after = self._manifest, self.manifest
        if not before or not after or not after.common.has_default_file:
            return
        if before.common.request.files and before.common.request.files != after.common.request.files:
            [key] = self._keys("requirement")
            for name in before.common.request.files:
                key.change(len(key.entries()), name)
            self._note(f"Named {' and '.join(before.common.request.files)} in {key.label}.")

    def _refuse_a_second(self, new: Declared) -> None:
        """The later of two ranges would silently replace the earlier."""
        earlier = self._added.setdefault((new.name or new.text, new.text.partition(";")[2]), new.text)
        if earlier != new.text:
            raise InputError("bad-request", f"{earlier} and {new.text} are about one package.", "Give it once.")

    def _append(self, place: EditableList, text: str, new: Declared, section: Section) -> None:
        """What the project's own file cannot hold goes under a key of the manifest."""
        places = [place]
        if not _can_hold(place, new) or place in self._keys("packages"):
            if section != Section():
                hint = 'Write "NAME @ URL", or name no group.'
                raise InputError("bad-request", f"{text} cannot be in a group or an extra.", hint)
            places = self._keys("editable" if new.editable else "packages")
        for candidate in places:
            candidate.change(len(candidate.entries()), _spelt_for(candidate, text, new))
            self._note(f"Added {text.strip()} to {candidate.label}.")

    def _include(self, place: EditableList, section: Section) -> None:
        """Have the environments take a group or an extra that none of them has yet."""
        if section == Section():
            return
        key, value = ("group", section.group) if section.group else ("extra", section.extra)
        if isinstance(place, RequirementsFile):
            key, value = "requirement", os.path.relpath(place.path, self.base)
        if isinstance(place, RequirementsFile) and self._is_in_any_environment(place):
            return
        chosen = [entry for request in self.requests.values() for entry in getattr(request, REQUEST_KEYS[key])]
        if canonicalize_name(value) in map(canonicalize_name, chosen):
            return
        manifest = self.manifest
        implied = manifest.common.request.files if manifest and manifest.common.has_default_file else ()
        for candidate in self._keys(key):
            for entry in (*(implied if key == "requirement" else ()), value):
                candidate.change(len(candidate.entries()), entry)
            self._note(f"Added {value} to {candidate.label}.")

    def _lists(self, section: Section) -> list[EditableList]:
        """Return the section's lists. The first is where a new requirement goes."""
        files, own = self._files(), self._own_files()
        pyprojects = [path for path, kind in files.items() if kind == "pyproject.toml"]
        plain = [path for path, kind in files.items() if kind == "requirements.txt"]
        if section == Section():
            lists = [place for path in pyprojects for place in self._main_lists(path)]
            lists += [RequirementsFile(self.drafts, path) for path in plain]
            in_all = [place for place in lists if self._is_in_every_environment(place)]
            keys = [*self._keys("packages", of_all=True), *self._keys("editable", of_all=True)]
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
        return place.path in self._own_files() or all(place.path in declared.files for declared in self._gathered())

    def _is_in_any_environment(self, place: EditableList) -> bool:
        return any(place.path in declared.files for declared in self._gathered())

    def _gathered(self) -> list[Declarations]:
        return list(map(self._gather, dict.fromkeys(self.requests.values())))

    def _gather(self, request: Request) -> Declarations:
        """Groups and extras are left out, as one that is about to get its first package is not there yet."""
        return gather(replace(request, groups=(), extras=()), self.base, "linux-64", self.drafts.texts)

    def _keys(self, key: str, *, of_all: bool = False) -> list[EditableList]:
        """Return the lists of a key that every environment takes. With `of_all`, also each environment's own."""
        if not self._manifest:
            return [PlainList(keys[key], key, self.lock_file, name) for name, keys in self._recorded.items()]
        path = self._manifest.path
        top = () if path.name == MANIFEST and "tool" not in parse_document(self.drafts, path) else ("tool", "dsenv")
        own = [(*top, ENVIRONMENTS, name, key) for name in self._manifest.environments if name and of_all]
        return [TomlList(self.drafts, path, keys) for keys in [(*top, key), *own]]

    def _not_asked_for(self, name: str, section: Section) -> InputError:
        """Say where the package is, if it is anywhere."""
        message = f"{name} is not in {self._lists(section)[0].label}."
        for path in (path for path, kind in self._files().items() if kind == "pyproject.toml"):
            document = parse_document(self.drafts, path).unwrap()
            tables = {"--group": ("dependency-groups",), "--extra": ("project", "optional-dependencies")}
            for flag, keys in tables.items():
                for listed in (document.get("project", {}) if flag == "--extra" else document).get(keys[-1], {}):
                    if entries_for(
                        TomlList(self.drafts, path, (*keys, listed)), Declared(name, Location(self.base)), {}
                    ):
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
        close = difflib.get_close_matches(name, [package.name for package in packages if package.links.asked], n=1)
        return InputError("not-asked-for", message, f"Did you mean {close[0]}?" if close else "")

    def _note(self, sentence: str) -> None:
        if redact(sentence) not in self.notes:
            self.notes.append(redact(sentence))


def _can_hold(place: EditableList, new: Declared) -> bool:
    """A pyproject.toml has no standard spelling for a folder or a bare address."""
    if isinstance(place, RequirementsFile):
        return True
    if place.key in ("packages", "editable"):
        return new.editable == (place.key == "editable")
    if isinstance(place, PoetryTable):
        return not has_address(new)
    return not new.unnamed and "@ file:" not in new.text


def _spelt_for(place: EditableList, text: str, new: Declared) -> str:
    """Return the text with its path, if it has one, starting at the list's own folder."""
    request = Request(editables=(text.strip(),)) if new.editable else Request(requirements=(text.strip(),))
    moved = rebased(request, Path.cwd(), place.folder)
    spelt = (moved.editables + moved.requirements)[0]
    return f"-e {spelt}" if new.editable and isinstance(place, RequirementsFile) else spelt
