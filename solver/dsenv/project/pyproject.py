"""pyproject.toml: dependencies, extras, dependency groups, and uv's and Poetry's tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.model.requirements import marker_applies, parse_requirement
from dsenv.project.collected import Collected, Item, Place
from dsenv.project.poetry import read_poetry
from dsenv.project.requirement import read_requirement, source_address
from dsenv.project.requirements_file import Include
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml


def _by_name(node: Element) -> dict[str, Element]:
    return {canonicalize_name(key.text()): value for key, value in node.items()}


@dataclass
class Pyproject:
    text: str
    start: Place
    into: Collected
    include: Include
    chosen: set[tuple[str, str]] = field(default_factory=set)  # ("extra" or "group", name)

    def read(self, extras: Collection[str], groups: Collection[str]) -> set[tuple[str, str]]:
        """Return every extra and group that the file has."""
        root = Element(parse_toml(self.text, self.start.file, "bad-input"), self.start.file, "bad-input")
        self.project, self.uv, poetry = root["project"], root["tool"]["uv"], root["tool"]["poetry"]
        self.lists = {
            "extra": _by_name(self.project["optional-dependencies"]),
            "group": _by_name(root["dependency-groups"]),
        }
        dynamic = root["tool"]["setuptools"]["dynamic"]
        self.lists["extra"] |= _by_name(dynamic["optional-dependencies"])
        if not (self.project or self.lists["group"] or poetry["dependencies"]):
            self.start.fail("has no [project] table and no dependency groups")
        if self.project["requires-python"]:
            self.into.versions["python"].append(self.project["requires-python"].text())
        if (
            "dependencies" in self.project["dynamic"].texts()
            and not dynamic["dependencies"]
            and not poetry["dependencies"]
        ):
            self._place('"dependencies"').fail(
                "its dependencies are dynamic", "Install the project itself instead: -e FOLDER."
            )
        items = [
            *self._entries(self.project["dependencies"] or dynamic["dependencies"]),
            *read_poetry(poetry, self._place, self.into),
        ]
        for kind, names in (("extra", extras), ("group", groups)):
            items += [item for name in map(canonicalize_name, names) for item in self._list(kind, name)]
        self.into.requirements += [sourced for item in items for sourced in self._sourced(item)]
        self.into.constraints += self._entries(self.uv["constraint-dependencies"])
        self._read_indexes()
        self._warn_of_the_rest()
        return {(kind, name) for kind, lists in self.lists.items() for name in lists}

    def _place(self, needle: str) -> Place:
        at = self.text.find(needle)
        return replace(self.start, line=self.text.count("\n", 0, at) + 1 if at >= 0 else 0)

    def _list(self, kind: str, name: str) -> Iterator[Item]:
        if name in self.lists[kind] and (kind, name) not in self.chosen:
            self.chosen.add((kind, name))
            yield from self._entries(self.lists[kind][name])

    def _entries(self, entries: Element) -> Iterator[Item]:
        if isinstance(entries.value, dict):  # setuptools' {file = [...]}
            files = entries["file"]
            for name in [files.text()] if isinstance(files.value, str) else files.texts():
                self.include(self.start.folder / name, self._place(name), False)
            return
        for entry in entries:
            if isinstance(entry.value, dict):
                name = canonicalize_name(entry["include-group"].text())
                if name not in self.lists["group"]:
                    entry.fail(f"includes the group {name}, which does not exist")
                yield from self._list("group", name)
            elif item := read_requirement(entry.text(), self._place(entry.text()), self.into):
                wanted = None if item.unnamed else parse_requirement(item.text)
                if wanted and wanted.name == canonicalize_name(self.project["name"].text("")):  # its own extras
                    yield from (
                        more
                        for extra in sorted(wanted.extras)
                        for more in self._list("extra", canonicalize_name(extra))
                    )
                else:
                    yield item

    def _sourced(self, item: Item) -> Iterator[Item]:
        """Apply [tool.uv.sources]."""
        wanted = parse_requirement("unnamed" if item.unnamed else item.text)
        listed = _by_name(self.uv["sources"]).get(wanted.name)
        for source in () if not listed or wanted.url else listed if isinstance(listed.value, list) else [listed]:
            for_other = any(
                source[kind] and (kind, canonicalize_name(source[kind].text())) not in self.chosen
                for kind in self.lists
            )
            if for_other or not marker_applies(source["marker"].maybe(Marker), self.into.platform, Version("3.12")):
                continue
            place = self._place(f"{wanted.name} = ")
            if source["index"]:
                self._pin_index(wanted.name, source["index"].text(), place)
            elif source["workspace"]:
                self.into.warn(place, f"the workspace member {wanted.name} is left out; add it with -e FOLDER")
                return
            else:
                extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
                text = f"{wanted.name}{extras} @ {source_address(source)}" + (
                    f" ; {wanted.marker}" if wanted.marker else ""
                )
                item = read_requirement(text, place, self.into, editable=source["editable"].flag()) or item
            break
        yield item

    def _pin_index(self, package: str, name: str, place: Place) -> None:
        url = next((index["url"].text() for index in self.uv["index"] if index["name"].text("") == name), "")
        if not url or not self.into.torch_index(url, place):
            self.into.pinned_indexes[package] = self.into.private_index(url, name) if url else name

    def _read_indexes(self) -> None:
        for index in self.uv["index"]:
            url = index["url"].text()
            if index["explicit"].flag() or self.into.torch_index(url, self._place(url)):
                continue
            if index["default"].flag():
                self.into.main_index = self.into.private_index(url, index["name"].text(""))
            else:
                self.into.indexes.setdefault(self.into.private_index(url, index["name"].text("")), self._place(url))

    def _warn_of_the_rest(self) -> None:
        for key in (
            "override-dependencies",
            "exclude-dependencies",
            "exclude-newer",
            "find-links",
            "extra-index-url",
            "index-url",
        ):
            if self.uv[key]:
                self.into.warn(self._place(key), f"tool.uv.{key} is not honoured")
        for kind, lists in self.lists.items():
            for name, entries in lists.items():
                texts = (
                    [entry for entry in entries.value if isinstance(entry, str)]
                    if isinstance(entries.value, list)
                    else []
                )
                pin = next((text for text in texts if re.match(r"(?i)deepspeed\s*[<>=~!@\[]", text)), None)
                if pin and (kind, name) not in self.chosen:
                    self.into.warn(
                        self._place(pin), f"{pin} is in the {kind} {name}, which is not chosen: pass --{kind} {name}"
                    )
