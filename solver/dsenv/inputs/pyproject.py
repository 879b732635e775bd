"""pyproject.toml: dependencies, extras, dependency groups, and uv's and Poetry's tables."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from packaging.markers import Marker
from packaging.utils import canonicalize_name
from packaging.version import Version

from dsenv.files import parse_toml
from dsenv.inputs.collected import Collected, Item, Place
from dsenv.inputs.pip_file import Include
from dsenv.inputs.requirement import read_requirement
from dsenv.shape import Node
from dsenv.stack.request import applies, parse_requirement


def _by_name(node: Node) -> dict[str, Node]:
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
        root = Node(parse_toml(self.text, self.start.file, "bad-input"), self.start.file, "bad-input")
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
        items = [*self._entries(self.project["dependencies"] or dynamic["dependencies"]), *self._poetry(poetry)]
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

    def _entries(self, entries: Node) -> Iterator[Item]:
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
            if for_other or not applies(source["marker"].maybe(Marker), self.into.platform, Version("3.12")):
                continue
            place = self._place(f"{wanted.name} = ")
            if source["index"]:
                self._pin_index(wanted.name, source["index"].text(), place)
            elif source["workspace"]:
                self.into.warn(place, f"the workspace member {wanted.name} is left out; add it with -e FOLDER")
                return
            else:
                extras = f"[{','.join(sorted(wanted.extras))}]" if wanted.extras else ""
                text = f"{wanted.name}{extras} @ {_address(source)}" + (f" ; {wanted.marker}" if wanted.marker else "")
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
                self.into.index_url = url
            else:
                self.into.indexes.setdefault(self.into.private_index(url, index["name"].text("")), self._place(url))

    def _poetry(self, poetry: Node) -> Iterator[Item]:
        for key, entry in () if self.project["dependencies"] else poetry["dependencies"].items():
            name, place = key.text(), self._place(f"{key.text()} =")
            table = entry if isinstance(entry.value, dict) else replace(entry, value={"version": entry.text()})
            specifier = _poetry_range(table["version"].text("*"))
            if name.lower() == "python":
                self.into.versions["python"].append(specifier)
            elif table["optional"].flag():
                self.into.warn(place, f"{name} is optional, and is left out")
            else:
                for source in poetry["source"]:
                    if source["name"].text() == table["source"].text("") and not self.into.torch_index(
                        source["url"].text(), place
                    ):
                        self.into.pinned_indexes[canonicalize_name(name)] = self.into.private_index(
                            source["url"].text(), source["name"].text()
                        )
                extras = f"[{','.join(table['extras'].texts())}]" if table["extras"] else ""
                where = f" @ {_address(table)}" if table["git"] or table["url"] or table["path"] else specifier
                marker = f" ; {table['markers'].text()}" if table["markers"] else ""
                if item := read_requirement(
                    name + extras + where + marker, place, self.into, editable=table["develop"].flag()
                ):
                    yield item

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


def _address(source: Node) -> str:
    subdirectory = f"#subdirectory={source['subdirectory'].text()}" if source["subdirectory"] else ""
    if source["git"]:
        ref = (source["rev"] or source["tag"] or source["branch"]).text("")
        return f"git+{source['git'].text().removeprefix('git+')}{'@' if ref else ''}{ref}{subdirectory}"
    return (source["url"].text() if source["url"] else "file:" + source["path"].text()) + subdirectory


def _poetry_range(text: str) -> str:
    """^1.2 is >=1.2,<2; ~1.2 is >=1.2,<1.3; a bare version is exact."""
    clauses = []
    for clause in filter(None, re.split(r"\s*,\s*|(?<=[\d*])\s+", text.strip().removeprefix("*"))):
        if found := re.fullmatch(r"([\^~])\s*(\d+(?:\.\d+)*)", clause):
            numbers = [int(number) for number in found[2].split(".")]
            first_nonzero = next((at for at, number in enumerate(numbers) if number), len(numbers) - 1)
            at = first_nonzero if found[1] == "^" else min(1, len(numbers) - 1)
            clauses += [f">={found[2]}", "<" + ".".join(map(str, [*numbers[:at], numbers[at] + 1]))]
        else:
            clauses.append(f"=={clause}" if clause[0].isdigit() else clause)
    return ",".join(clauses)
