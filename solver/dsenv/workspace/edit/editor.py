"""Add a requirement to a project's files, or remove it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.fetch.urls import without_secrets
from dsenv.inputs.conda_specs import parse_conda_spec
from dsenv.inputs.declarations import Declared
from dsenv.inputs.manifest import REQUEST_KEYS, Manifest
from dsenv.inputs.rebase import rebased
from dsenv.inputs.typed import TypedRequirement
from dsenv.lock.model import Locks
from dsenv.masking import redact
from dsenv.model.request import Request
from dsenv.model.requirements import parse_requirement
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
    PoetryTable,
    RequirementsFile,
)
from dsenv.workspace.edit.project_lists import ProjectLists, Section


class Editor:
    """Edits drafts of the project's files."""

    def __init__(
        self, lock_file: Path, manifest: Manifest | None, locks: Locks, env: str, moving: Collection[str]
    ) -> None:
        """`env` names the environment that is installed here, if any. The packages in `moving` may lose an address."""
        self.ranges: list[Requirement] = []  # those asked for. A package at an address cannot state one.
        self.must_be_locked: list[str] = []
        self._moving = set(map(canonicalize_name, moving))
        self.drafts = Drafts()
        self.base = lock_file.resolve().parent
        self.lists = ProjectLists(lock_file, manifest, locks, env, self.drafts)
        self.notes: list[str] = []  # a sentence for each edit
        self._added: dict[tuple[str, str], str] = {}  # by name and marker
        self._manifest = manifest
        direct = [package for lock in locks.values() for package in lock.direct]
        self._names = {
            package.git or package.url or (self.base / package.path).resolve().as_uri(): package.name
            for package in direct
        }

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
        lists = self.lists.of_section(section)
        found = [(place, at) for place in lists if (at := entry_to_replace(place, new, self._names)) is not None]
        holders = []
        for place, at in found:
            if self._update(place, at, text, new):
                holders.append(place)
        if not holders:
            self._append(lists[0], text, new, section)
        elif section == Section() and not self.lists.reach_here(holders):
            place = self.lists.key_for_here("editable" if editable else "packages")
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

    def add_conda(self, spec: str) -> None:
        new = parse_conda_spec(spec)
        had_it = [
            (place, at) for place in self.lists.of_key("conda", of_all=True) for at in conda_positions(place, new.name)
        ]
        for place, at in had_it:
            channel, _, old = place.entries()[at].rpartition("::")
            keeps_channel = channel and not new.channel and new.name not in self._moving
            text = spec.strip().rpartition("::")[2] if new.version or new.build else old
            if named := (channel if keeps_channel else new.channel):
                text = f"{named}::{text}"
            place.change(at, text)
            self._note(f"{place.label} has {text}.")
        if had_it and self.lists.reach_here([place for place, _ in had_it]):
            return
        for place in [self.lists.key_for_here("conda")] if had_it else self.lists.of_key("conda"):
            place.change(len(place.entries()), spec.strip())
            self._note(f"Added {spec} to {place.label}.")

    def remove(self, name: str, section: Section) -> None:
        """Remove every requirement on a package from the section. Refuse if there is none that can be edited."""
        wanted = as_declared(name, Path.cwd())
        found = []
        for place in self.lists.of_section(section):
            found += [(place, at, entry) for at, entry in entries_for(place, wanted, self._names).items()]
        if not found:
            raise self.lists.not_asked_for(wanted.name or name, section)
        for place, at, _ in reversed(found):
            place.change(at, None)
            self._note(f"Removed {name} from {place.label}.")
        if any(has_address(entry) for _, _, entry in found):
            self._drop_orphaned_extras()

    def _drop_orphaned_extras(self) -> None:
        """Remove the extras that only a folder had which is gone now."""
        for place in self.lists.of_key("extra", of_all=True):
            for at, extra in reversed(list(enumerate(place.entries()))):
                if not self.lists.offers_extra(extra):
                    place.change(at, None)
                    self._note(f"Removed the extra {extra} from {place.label}.")

    def remove_conda(self, spec: str) -> None:
        name = parse_conda_spec(spec).name
        found = [
            (place, at) for place in self.lists.of_key("conda", of_all=True) for at in conda_positions(place, name)
        ]
        if not found:
            raise self.lists.not_asked_for(name, Section())
        for place, at in reversed(found):
            place.change(at, None)
            self._note(f"Removed {name} from {place.label}.")

    def keep_input_files(self) -> None:
        """Name the input files in the manifest, if the edits have changed which ones it would take by itself."""
        before, after = self._manifest, self.lists.manifest
        if not before or not after or not after.common.has_default_file:
            return
        if before.common.request.files and before.common.request.files != after.common.request.files:
            [key] = self.lists.of_key("requirement")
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
        if not _can_hold(place, new) or place in self.lists.of_key("packages"):
            if section != Section():
                hint = 'Write "NAME @ URL", or name no group.'
                raise InputError("bad-request", f"{text} cannot be in a group or an extra.", hint)
            places = self.lists.of_key("editable" if new.editable else "packages")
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
        if isinstance(place, RequirementsFile) and self.lists.is_in_any_environment(place):
            return
        chosen = [entry for request in self.lists.requests.values() for entry in getattr(request, REQUEST_KEYS[key])]
        if canonicalize_name(value) in map(canonicalize_name, chosen):
            return
        manifest = self.lists.manifest
        implied = manifest.common.request.files if manifest and manifest.common.has_default_file else ()
        for candidate in self.lists.of_key(key):
            for entry in (*(implied if key == "requirement" else ()), value):
                candidate.change(len(candidate.entries()), entry)
            self._note(f"Added {'' if key == 'requirement' else f'the {key} '}{value} to {candidate.label}.")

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
