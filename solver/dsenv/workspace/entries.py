"""Find a package among the entries of a list, and work out what its entry becomes."""

from __future__ import annotations

import re
import shlex
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.model.requirements import parse_requirement
from dsenv.project.conda_specs import parse_conda_spec
from dsenv.project.declarations import Declarations, Declared, Location
from dsenv.project.requirement import read_requirement
from dsenv.workspace.lists import EditableList


def as_declared(text: str, folder: Path, *, editable: bool = False) -> Declared:
    return read_requirement(text, Location(folder), Declarations("linux-64"), editable=editable)


def has_address(entry: Declared) -> bool:
    return entry.unnamed or bool(parse_requirement(entry.text).url)


def entries_for(place: EditableList, wanted: Declared) -> dict[int, Declared]:
    """Return the list's entries for a package, by position. A local folder is also known by its last name."""
    found = {}
    for at, text in enumerate(place.entries()):
        try:
            entry = as_declared(re.sub(r"^(-e|--editable)[=\s]*", "", text), place.folder)
        except InputError:  # an option, for one
            continue
        names = (entry.text, canonicalize_name(entry.text.rpartition("/")[2])) if entry.unnamed else (entry.name,)
        if (wanted.name or wanted.text) in names:
            found[at] = entry
    return found


def entry_to_replace(place: EditableList, new: Declared) -> tuple[int, Declared] | None:
    """Of several entries for one package, only the one with the same marker is meant."""
    found = list(entries_for(place, new).items())
    same = [(at, entry) for at, entry in found if _marker(entry) == _marker(new)]
    if same or _marker(new) or not found:
        return same[0] if same else None
    if len(found) > 1 and new.text != new.name:
        message = f"{place.label} has {new.name} {len(found)} times, with different markers."
        command = shlex.join(["dsenv", "add", f"{new.text} ; {_marker(found[-1][1])}"])
        raise InputError("bad-requirement", message, f"Name the marker of the one that you mean: {command}")
    return found[0]


def _marker(entry: Declared) -> str:
    return "" if entry.unnamed else str(parse_requirement(entry.text).marker or "")


def merged(old: Declared, new: Declared, as_typed: str) -> str | None:
    """Return the text that replaces `old`, or None if that stays. A new range keeps the extras and the marker."""
    if has_address(new):
        return as_typed
    now = parse_requirement(new.text)
    if old.unnamed:
        return as_typed if now.specifier else None
    before = parse_requirement(old.text)
    if not now.specifier and now.extras <= before.extras:
        return None
    if now.specifier and before.extras <= now.extras and before.marker in (None, now.marker):
        return as_typed
    now.extras |= before.extras
    now.marker = now.marker or before.marker
    if not now.specifier:
        now.url, now.specifier = before.url, before.specifier
    return str(now)


def conda_positions(place: EditableList, name: str) -> list[int]:
    return [at for at, spec in enumerate(place.entries()) if parse_conda_spec(spec).name == name]
