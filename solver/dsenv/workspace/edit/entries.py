"""Find a package among the entries of a list, and work out what its entry becomes."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from packaging.utils import canonicalize_name

from dsenv.errors import InputError
from dsenv.fetch.addresses import without_options
from dsenv.fetch.urls import without_secrets
from dsenv.inputs.conda_specs import parse_conda_spec
from dsenv.inputs.declarations import Declarations, Declared, Location
from dsenv.inputs.requirement import read_requirement
from dsenv.inputs.typed import TypedRequirement
from dsenv.model.requirements import parse_requirement
from dsenv.workspace.edit.lists import EditableList


def as_declared(text: str, folder: Path, *, editable: bool = False) -> Declared:
    return read_requirement(text, Location(folder), Declarations("linux-64"), editable=editable)


def has_address(entry: Declared) -> bool:
    return entry.unnamed or bool(parse_requirement(entry.text).url)


def entries_for(place: EditableList, wanted: Declared, names: Mapping[str, str]) -> dict[int, Declared]:
    """Return the list's entries for a package, by position.

    `names` has the packages at some addresses. Another bare address is known by its last name.
    """
    found = {}
    for at, text in enumerate(place.entries()):
        try:
            entry = as_declared(re.sub(r"^(-e|--editable)[=\s]*", "", text), place.folder)
        except InputError:  # an option, for one
            continue
        known_as = [entry.name]
        if entry.unnamed:
            url = without_secrets(without_options(entry.text))
            known_as = [entry.text, names.get(url) or canonicalize_name(url.rpartition("/")[2].removesuffix(".git"))]
        if (wanted.name or wanted.text) in known_as:
            found[at] = entry
    return found


def entry_to_replace(place: EditableList, new: Declared, names: Mapping[str, str]) -> int | None:
    """Of several entries for one package, only the one with the same marker is meant."""
    found = list(entries_for(place, new, names).items())
    same = [at for at, entry in found if _marker(entry) == _marker(new)]
    if same or _marker(new) or not found:
        return same[0] if same else None
    if len(found) > 1 and new.text != new.name:
        message = f"{place.label} has {new.name} {len(found)} times, with different markers."
        command = shlex.join(["dsenv", "add", f"{new.text} ; {_marker(found[-1][1])}"])
        raise InputError("bad-requirement", message, f"Name the marker of the one that you mean: {command}")
    return found[0][0]


def _marker(entry: Declared) -> str:
    return "" if entry.unnamed else str(parse_requirement(entry.text).marker or "")


def merged(old: TypedRequirement, new: TypedRequirement, *, may_move: bool) -> TypedRequirement:
    """Return the entry with what `new` asks for. All else stays as it was typed, its address too unless `may_move`."""
    marker = old.marker or new.marker
    if new.address or (may_move and old.address):
        return replace(new, marker=marker if marker[:1].isspace() else f" {marker}".rstrip()).with_extras(old.extras)
    entry = replace(old, marker=marker).with_extras(new.extras)
    return replace(entry, range=new.range) if new.range and not old.address else entry


def conda_positions(place: EditableList, name: str) -> list[int]:
    return [at for at, spec in enumerate(place.entries()) if parse_conda_spec(spec).name == name]
