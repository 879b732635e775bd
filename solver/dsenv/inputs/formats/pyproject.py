"""Read pyproject.toml: dependencies, extras, dependency groups, and uv's and Poetry's tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from packaging.markers import Marker
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from dsenv.fetch.settings.tools import uv_integrity, uv_links
from dsenv.inputs.declarations import BAD_INPUT, Declarations, Declared, Include, Location
from dsenv.inputs.formats.poetry import read_poetry
from dsenv.inputs.formats.uv_workspace import Workspace, find_workspace
from dsenv.inputs.requirement import read_requirement, source_address
from dsenv.model.requirements import name_with_extras, parse_requirement
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml

if TYPE_CHECKING:
    from packaging.dependency_groups import DependencyGroupResolver

ListKind = Literal["extra", "group"]
_MOST_GROUPS_DEEP = 100


def _by_name(table: Element) -> dict[str, Element]:
    return {canonicalize_name(key.text()): value for key, value in table.items()}


class Pyproject:
    def __init__(self, text: str, start: Location, declared: Declarations, include: Include) -> None:
        self.text = text
        self.start = start
        self.declared = declared
        self.include = include
        self.root = Element(parse_toml(text, start.file, BAD_INPUT), start.file, BAD_INPUT)
        self.project = self.root["project"]
        self.uv = self.root["tool"]["uv"]
        self.poetry = self.root["tool"]["poetry"]
        self.dynamic = self.root["tool"]["setuptools"]["dynamic"]
        extras = _by_name(self.project["optional-dependencies"]) | _by_name(self.dynamic["optional-dependencies"])
        self.lists: dict[ListKind, dict[str, Element]] = {
            "extra": extras,
            "group": _by_name(self.root["dependency-groups"]),
        }
        self.chosen: set[tuple[ListKind, str]] = set()

    def read(self, extras: Collection[str], groups: Collection[str]) -> None:
        """Add the dependencies to the declarations, with those of the `extras` and `groups` that the file has."""
        self._check_has_dependencies()
        if self.project["requires-python"]:
            self.declared.version_ranges["python"].append(self.project["requires-python"].text())
        requirements = list(
            self._read_list(self.project["dependencies"] or self.dynamic["dependencies"], "dependencies")
        )
        requirements += read_poetry(self.poetry, self._locate, self.declared)
        for name in extras:
            requirements += self._read_extra(canonicalize_name(name))
        for name in groups:
            requirements += self._read_group(canonicalize_name(name))
        if self.uv["workspace"] and not self.project:  # its top has no package of its own
            for name, folder in self._workspace.members.items():
                member = f"{name} @ {folder.as_uri()}"
                requirements.append(read_requirement(member, self.start, self.declared, editable=True))
        self.declared.requirements += map(self._with_uv_source, requirements)
        self.declared.constraints += self._read_list(self.uv["constraint-dependencies"], "constraint-dependencies")
        self.declared.overrides += self._read_list(self.uv["override-dependencies"], "override-dependencies")
        self._read_uv_settings()
        if self.uv["exclude-dependencies"]:
            self.declared.warn(self._locate("exclude-dependencies"), "tool.uv.exclude-dependencies is not honoured")
        self._warn_of_unchosen_deepspeed()

    def read_groups(self, groups: Iterable[str]) -> None:
        entries = [entry for name in groups for entry in self._read_group(canonicalize_name(name))]
        self.declared.requirements += map(self._with_uv_source, entries)

    @cached_property
    def _without_comments(self) -> str:
        return re.sub(r"(?m)(^|\s)#.*", r"\1", self.text)

    def _locate(self, needle: str, key: str = "") -> Location:
        """Return the first line that has `needle` outside a comment. The TOML parser keeps no line numbers.

        With a `key`, the needle is a whole string in the list of that name.
        """
        text = self._without_comments
        start = re.search(rf"""(?mi)^\s*["']?{re.escape(key)}["']?\s*=""", text)
        pattern = re.compile(rf"""["']{re.escape(needle)}["']""" if key else re.escape(needle))
        found = pattern.search(text, start.end() if start else 0)
        return replace(self.start, line=text.count("\n", 0, found.start()) + 1) if found else self.start

    def _check_has_dependencies(self) -> None:
        if not (self.project or self.lists["group"] or self.poetry["dependencies"] or self.uv["workspace"]):
            self.start.fail("has no [project] table and no dependency groups")
        is_dynamic = "dependencies" in self.project["dynamic"].texts()
        if is_dynamic and not self.dynamic["dependencies"] and not self.poetry["dependencies"]:
            hint = "Install the project itself instead: -e FOLDER."
            self._locate('"dependencies"').fail("its dependencies are dynamic", hint)

    def _choose(self, kind: ListKind, name: str) -> bool:
        """Mark a list as chosen. Return whether the file has it and it still has to be read."""
        is_new = name in self.lists[kind] and (kind, name) not in self.chosen
        if is_new:
            self.chosen.add((kind, name))
        return is_new

    def _read_extra(self, name: str) -> Iterator[Declared]:
        if self._choose("extra", name):
            yield from self._read_list(self.lists["extra"][name], name)

    @cached_property
    def _groups(self) -> DependencyGroupResolver:
        from packaging.dependency_groups import DependencyGroupResolver

        table: Any = self.root["dependency-groups"].value
        return DependencyGroupResolver(table)

    def _read_group(self, name: str, above: tuple[str, ...] = ()) -> Iterator[Declared]:
        """Each group is read once. The library's own `resolve` would repeat one for each way that leads to it."""
        from packaging.errors import ExceptionGroup

        if above and (name in above or name not in self.lists["group"] or len(above) > _MOST_GROUPS_DEEP):
            problem = "makes a cyclic chain" if name in self.lists["group"] else "does not exist"
            self.lists["group"][above[-1]].fail(f"includes the group {name}, which {problem}")
        if not self._choose("group", name):
            return
        try:
            entries = self._groups.lookup(name)
        except ExceptionGroup as errors:
            self.lists["group"][name].fail(str(errors.exceptions[0]).splitlines()[0].rstrip("."))
        for written, entry in zip(self.lists["group"][name], entries, strict=True):
            if isinstance(entry, Requirement):
                yield from self._read_entry(written.text(), name)
            else:
                yield from self._read_group(canonicalize_name(entry.include_group), (*above, name))

    def _read_list(self, entries: Element, key: str) -> Iterator[Declared]:
        if isinstance(entries.value, dict):  # setuptools' {file = [...]}
            files = entries["file"]
            names = (files.text(),) if isinstance(files.value, str) else files.texts()
            for name in names:
                self.include(self.start.folder / name, self._locate(name), False)
            return
        for entry in entries:
            yield from self._read_entry(entry.text(), key)

    def _read_entry(self, text: str, key: str) -> Iterator[Declared]:
        """Yield one requirement. If it names the project itself, yield those of its extras instead."""
        entry = read_requirement(text, self._locate(text, key), self.declared)
        own_name = canonicalize_name(self.project["name"].text(""))
        if entry.unnamed or parse_requirement(entry.text).name != own_name:
            yield entry
            return
        for extra in sorted(parse_requirement(entry.text).extras):
            yield from self._read_extra(canonicalize_name(extra))

    def _with_uv_source(self, entry: Declared) -> Declared:
        """Apply [tool.uv.sources] to a requirement."""
        if entry.unnamed:
            return entry
        wanted = parse_requirement(entry.text)
        source = self._uv_source(wanted)
        if source is None:
            return entry
        location = self._locate(f"{wanted.name} = ")
        if source["index"]:
            self._pin_index(wanted.name, source["index"].text(), location)
            return entry
        is_member = source["workspace"].flag()
        address = self._member_folder(wanted.name, location).as_uri() if is_member else source_address(source)
        text = f"{name_with_extras(wanted)} @ {address}"
        if wanted.marker:
            text += f" ; {wanted.marker}"
        editable = source["editable"].flag() if source["editable"] else is_member
        return read_requirement(text, location, self.declared, editable=editable)

    @cached_property
    def _workspace(self) -> Workspace:
        return find_workspace(self.start.folder, self.root)

    def _member_folder(self, name: str, location: Location) -> Path:
        if name not in self._workspace.members:
            location.fail(f"{name} is no member of the workspace", "List its folder under [tool.uv.workspace].")
        return self._workspace.members[name]

    def _uv_source(self, wanted: Requirement) -> Element | None:
        """Return the first of the package's sources that applies to the target and to the chosen extras and groups."""
        listed = _by_name(self.uv["sources"]).get(wanted.name) or self._workspace.sources.get(wanted.name)
        if not listed or wanted.url:
            return None
        sources = list(listed) if isinstance(listed.value, list) else [listed]
        applying = []
        for source in sources:
            only_for = [(kind, canonicalize_name(source[kind].text())) for kind in self.lists if source[kind]]
            if self.chosen.issuperset(only_for) and self.declared.applies(source["marker"].maybe(Marker)):
                applying.append(source)
        return applying[0] if applying else None

    def _pin_index(self, package: str, name: str, location: Location) -> None:
        url = next((index["url"].text() for index in self.uv["index"] if index["name"].text("") == name), "")
        if not url:  # the site's settings may know it
            self.declared.pinned_indexes[package] = name
        elif not self.declared.take_torch_index(url, location):
            self.declared.pinned_indexes[package] = self.declared.add_index_url(url, name)

    def _read_uv_settings(self) -> None:
        declared = self.declared
        declared.integrity = declared.integrity.joined(uv_integrity(self.uv))
        for place in uv_links(self.uv):
            if not declared.take_torch_index(place, self._locate(place)):
                declared.add_links(place, self._locate(place))
        for url in self.uv["extra-index-url"].texts():
            if not declared.take_torch_index(url, self._locate(url)):
                declared.search_index(url, self._locate(url))
        url = self.uv["index-url"].text("")
        if url and not declared.take_torch_index(url, self._locate(url)):
            declared.main_index = declared.add_index_url(url)
        for index in self.uv["index"]:
            url = index["url"].text()
            if index["explicit"].flag() or self.declared.take_torch_index(url, self._locate(url)):
                continue
            if index["default"].flag():
                self.declared.main_index = self.declared.add_index_url(url, index["name"].text(""))
            else:
                self.declared.search_index(url, self._locate(url), index["name"].text(""))

    def _warn_of_unchosen_deepspeed(self) -> None:
        """A project often pins DeepSpeed in an extra. Without that extra, the lock would have another release."""
        if any(entry.name == "deepspeed" and entry.text != "deepspeed" for entry in self.declared.requirements):
            return
        for kind, lists in self.lists.items():
            for name, entries in lists.items():
                if pin := _deepspeed_pin(entries):
                    warning = f"{pin} is in the {kind} {name}, which is not chosen: pass --{kind} {name}"
                    self.declared.warn(self._locate(pin), warning)


def _deepspeed_pin(entries: Element) -> str | None:
    if not isinstance(entries.value, list):
        return None
    for entry in entries.value:
        if isinstance(entry, str) and re.match(r"(?i)deepspeed\s*[<>=~!@\[]", entry):
            return entry
    return None
