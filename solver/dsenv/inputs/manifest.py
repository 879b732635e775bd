"""Read the manifest: `[tool.dsenv]` in pyproject.toml, or dsenv.toml. Its keys are the names of the flags."""

from __future__ import annotations

import difflib
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from dsenv.errors import InputError
from dsenv.inputs.declarations import BAD_INPUT
from dsenv.inputs.root import MANIFEST, PYPROJECT, SETUP_FILES, manifest_files
from dsenv.inputs.typed import TypedRequirement
from dsenv.model.request import Request
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml, read_text

BAD_MANIFEST = "bad-manifest"
PROVE = "prove"
ENVIRONMENTS = "environments"
ENVIRONMENT_NAME = r"[A-Za-z0-9][\w.-]{0,63}"
REQUIREMENTS = "requirements.txt"
CONDA_FILES = ("environment.yml", "environment.yaml")
# Each key with the field of Request that it fills. `packages` stands for the requirements on the command line.
REQUEST_KEYS = {
    "requirement": "files",
    "constraint": "constraint_files",
    "packages": "requirements",
    "editable": "editables",
    "override": "overrides",
    "extra": "extras",
    "group": "groups",
    "conda": "conda",
    "channel": "channels",
    "index": "indexes",
    "find-links": "find_links",
    "ops": "ops",
    "ds-config": "ds_configs",
    "entry": "entries",
    "notes": "notes",
    "as-of": "as_of",
    "skip-import": "skip_imports",
    "use-site": "use_site",
    "accept": "accept",
    "python": "python",
    "cuda": "cuda",
    "gxx": "gxx",
    "torch-index": "torch_index",
    "cuda-channel": "cuda_channel",
    "cuda-home": "cuda_home",
    "exclude-newer": "exclude_newer",
    "default-sources-only": "default_sources_only",
    "no-prebuilt": "no_prebuilt",
}
TARGET_KEYS = ("gpu", "machine", "driver", "glibc", "platform")
_SITES_OWN = "An address differs from site to site, so it is a flag or a setting, and no key of the manifest."
_ADVICE = {
    "requirements": "Files are named under `requirement`, and packages under `packages`.",
    "dependencies": "Packages are named under `packages`.",
    "slurm": "Save the nodes with `dsenv detect --slurm PARTITION > cluster.toml`, and name that under `machine`.",
    "hostfile": "Save the nodes with `dsenv detect --hostfile FILE > cluster.toml`, and name that under `machine`.",
    **dict.fromkeys(("index-url", "torch-index-url", "channel-alias", "channel-url", "cert", "proxy"), _SITES_OWN),
}


@dataclass(frozen=True)
class Machines:
    """What the manifest says of an environment's machines."""

    gpu: tuple[str, ...] = ()
    machine: tuple[str, ...] = ()  # profiles, from the manifest's folder
    driver: str | None = None
    glibc: str | None = None
    platform: str | None = None


@dataclass(frozen=True)
class Entry:
    """One environment. Its paths start at the manifest's folder."""

    machines: Machines
    request: Request
    has_default_file: bool  # it names no file, so the project's usual one was taken
    prove: tuple[str, ...] = ()  # the user's commands, for the end of the proof


@dataclass(frozen=True)
class Manifest:
    path: Path
    common: Entry  # the keys at the top alone
    environments: Mapping[str, Entry]  # by name. Without named ones, "" stands for `common`.

    @property
    def name(self) -> str:
        return os.path.relpath(self.path)


def find_manifest(folder: Path, drafts: Mapping[Path, str] | None = None) -> Manifest | None:
    """Return the manifest in this very folder. `drafts` has texts that stand in for files."""
    paths = manifest_files(str(folder))
    if len(paths) > 1:
        message = f"{folder} has both {MANIFEST} and [tool.dsenv] in {PYPROJECT}."
        raise InputError(BAD_MANIFEST, message, "Keep one of them.")
    return read_manifest(Path(paths[0]), drafts or {}) if paths else None


def read_manifest(path: Path, drafts: Mapping[Path, str]) -> Manifest:
    text, name = drafts.get(path.resolve()), os.path.relpath(path)
    document = parse_toml(read_text(path, "manifest") if text is None else text, name, BAD_MANIFEST)
    root = Element(document, name, BAD_MANIFEST)
    top = root["tool"]["dsenv"] if root["tool"] or path.name != MANIFEST else root
    common = _read_keys(top, ENVIRONMENTS)
    files = default_files(path.parent, drafts)
    environments = {}
    for key, table in top[ENVIRONMENTS].items():
        own = _read_keys(table)
        environments[key.matching(ENVIRONMENT_NAME, "a plain name")] = _entry(table, _inherited(common, own), files)
    entry = _entry(top, common, files)
    return Manifest(path, entry, environments or {"": entry})


def _read_keys(table: Element, *others: str) -> dict[str, Any]:
    known = [*TARGET_KEYS, *REQUEST_KEYS, PROVE, *others]
    values: dict[str, Any] = {}
    for element, value in table.items():
        key = element.text()
        if key not in known:
            close = difflib.get_close_matches(key.lower().lstrip("-").replace("_", "-"), known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"Known here: {', '.join(known)}."
            element.fail("is not a known key", _ADVICE.get(key, hint))
        if key not in others:
            values[key] = _read_value(key, value)
    return values


def _read_value(key: str, value: Element) -> object:
    """A lone value will do for a list."""
    default = getattr(Request, REQUEST_KEYS[key]) if key in REQUEST_KEYS else getattr(Machines, key, ())
    if default is False:
        return value.flag()
    if default != ():
        return _text(value)
    texts = tuple(map(_text, value if isinstance(value.value, list) else [value]))
    if key in ("index", "find-links") and any("://" in text for text in texts):
        value.fail("must not hold an address", _SITES_OWN)
    return tuple(op.strip() for text in texts for op in text.split(",") if op.strip()) if key == "ops" else texts


def _text(value: Element) -> str:
    """A whole number or a date will do. A fraction will not, as TOML reads 3.10 as 3.1."""
    if type(value.value).__name__ in ("int", "date"):
        return str(value.value)
    if isinstance(value.value, float):
        value.fail("must be a string in quotes, as a number would lose its zeros")
    if not value.text().strip():
        value.fail("is empty")
    return value.text().strip()


def _inherited(common: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """An environment's lists add to the common ones. Its machines and its other values replace them."""
    names_machines = "gpu" in own or "machine" in own
    values = {key: value for key, value in common.items() if not (names_machines and key in TARGET_KEYS[:3])}
    for key, value in own.items():
        is_added = isinstance(value, tuple) and key in values
        values[key] = tuple(dict.fromkeys((*values[key], *value))) if is_added else value
    return values


def _entry(table: Element, values: dict[str, Any], usual_files: tuple[str, ...]) -> Entry:
    machines = Machines(**{key: values[key] for key in TARGET_KEYS if key in values})
    given: dict[str, Any] = {"files": usual_files}
    given |= {field: values[key] for key, field in REQUEST_KEYS.items() if key in values}
    try:
        request = Request(**given)
    except InputError as error:
        table.fail(error.message.rstrip("."), error.hint)
    return Entry(machines, request, has_default_file="requirement" not in values, prove=values.get(PROVE, ()))


def default_files(folder: Path, drafts: Mapping[Path, str] | None = None) -> tuple[str, ...]:
    """Return the files that a project's requirements are taken from when the manifest names none."""
    root = _pyproject(folder / PYPROJECT, drafts or {})
    project, tools = root["project"], root["tool"]
    of_poetry = [key for key, _ in tools["poetry"]["dependencies"].items() if key.text().lower() != "python"]
    if project["dependencies"].value or of_poetry or tools["setuptools"]["dynamic"]["dependencies"]:
        return (PYPROJECT,)
    others = [REQUIREMENTS] if (folder / REQUIREMENTS).is_file() else []
    for name in SETUP_FILES:
        if (folder / name).is_file() and re.search("install[-_]requires", read_text(folder / name, "input file")):
            others.append(name)
    others += [name for name in CONDA_FILES if (folder / name).is_file()]
    # An empty list hides no other file, and its own file may still have extras, groups and a Python.
    is_listed = project["dependencies"] or tools["poetry"]["dependencies"] or tools["uv"]["workspace"]
    if is_listed or (not others and (project or root["dependency-groups"])):
        return (*others[:1], PYPROJECT)
    return tuple(others[:1])


def _pyproject(path: Path, drafts: Mapping[Path, str]) -> Element:
    text, name = drafts.get(path.resolve()), os.path.relpath(path)
    if text is None:
        text = read_text(path, "input file") if path.is_file() else ""
    return Element(parse_toml(text, name, BAD_INPUT), name, BAD_INPUT)


def laid_over(request: Request, given: Request) -> Request:
    """Return the request with what `given` says. Lists are added to, and values are replaced.

    A new range for a package takes the place of the old one.
    """
    changes: dict[str, Any] = {}
    for field in fields(given):
        before, value = getattr(request, field.name), getattr(given, field.name)
        if value and isinstance(value, tuple):
            if field.name in ("requirements", "overrides", "conda"):
                before = [old for old in before if not any(_replaces(new, old) for new in value)]
            changes[field.name] = tuple(dict.fromkeys((*before, *value)))
        elif value:
            changes[field.name] = value
    return replace(request, **changes)


def _replaces(new: str, old: str) -> bool:
    """Return whether `new` says anew all that `old` says: of one package, its range or its address."""
    now, before = (TypedRequirement.parse(text.rpartition("::")[2]) for text in (new, old))
    if not now.name or now.key != before.key or new == old or ("::" in old and "::" not in new):
        return False
    keeps_the_rest = now.marker == before.marker and set(before.extras) <= set(now.extras)
    return keeps_the_rest and bool(now.address or (now.range and not before.address))
