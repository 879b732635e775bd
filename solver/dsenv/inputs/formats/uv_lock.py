"""Read uv.lock: the project's own dependencies become requirements, and the locked versions become constraints."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from urllib.parse import parse_qs, urlsplit

from packaging.markers import Marker
from packaging.utils import canonicalize_name

from dsenv.inputs.declarations import BAD_INPUT, Declarations, Location, read_hashes
from dsenv.inputs.formats.pyproject import ListKind
from dsenv.inputs.requirement import read_requirement
from dsenv.model.requirements import marker_may_apply, parse_requirement
from dsenv.util.graph import reachable
from dsenv.util.schema import Element
from dsenv.util.text import parse_toml

_PYPI = re.compile(r"https://pypi\.\w+/simple/?")


class UvLock:
    def __init__(self, text: str, start: Location, declared: Declarations) -> None:
        self.text = text
        self.start = start
        self.declared = declared
        self.root = Element(parse_toml(text, start.file, BAD_INPUT), start.file, BAD_INPUT)
        self.packages = list(self.root["package"])
        own = [
            package
            for package in self.packages
            if "." in (package["source"]["editable"].value, package["source"]["virtual"].value)
        ]
        if not own:
            start.fail("has no project of its own folder", "Name a member's pyproject.toml, or `uv export` a list.")
        self.project = own[0]
        tables: dict[ListKind, str] = {"extra": "optional-dependencies", "group": "dev-dependencies"}
        self.lists = {
            kind: {canonicalize_name(name.text()): entries for name, entries in self.project[key].items()}
            for kind, key in tables.items()
        }

    def read(self, extras: Collection[str], groups: Collection[str]) -> None:
        if self.root["requires-python"]:
            self.declared.version_ranges["python"].append(self.root["requires-python"].text())
        chosen = [self.project["dependencies"]]
        chosen += [self.lists["extra"][name] for name in map(canonicalize_name, extras) if name in self.lists["extra"]]
        chosen += [self.lists["group"][name] for name in map(canonicalize_name, groups) if name in self.lists["group"]]
        edges = [edge for entries in chosen for edge in entries if self._may_apply(edge["marker"])]
        reached = list(self._reached(edges))
        counts = Counter(package["name"].text() for package in reached)
        for package in reached:
            self._pin(package, is_one_of_several=counts[package["name"].text()] > 1)
        for edge in edges:
            if any(package["source"]["registry"] for package in self._targets(edge)):
                text = edge["name"].text() + (f"[{','.join(edge['extra'].texts())}]" if edge["extra"] else "")
                entry = read_requirement(_with_marker(text, edge["marker"].text("")), self._locate(edge), self.declared)
                self.declared.requirements.append(entry)
        for override in self.root["manifest"]["overrides"]:
            if override["specifier"]:
                text = _with_marker(override["name"].text() + override["specifier"].text(), override["marker"].text(""))
                self.declared.overrides.append(read_requirement(text, self._locate(override), self.declared))

    def _may_apply(self, marker: Element) -> bool:
        """uv's markers for conflicting extras cannot be judged."""
        return "extra" in marker.text("") or marker_may_apply(marker.maybe(Marker), self.declared.platform)

    def _targets(self, edge: Element) -> list[Element]:
        keys = [key for key in ("name", "version", "source") if edge[key]]
        return [package for package in self.packages if all(package[key].value == edge[key].value for key in keys)]

    def _reached(self, edges: list[Element]) -> list[Element]:
        """Return the packages that the edges lead to, directly or not."""
        by_path = {package.path: package for package in self.packages}

        def ends(edges: Iterable[Element]) -> Iterator[tuple[str, str]]:
            """Yield each package that an edge leads to, alone and with each extra."""
            for edge in edges:
                for package in self._targets(edge):
                    yield from ((package.path, extra) for extra in ("", *edge["extra"].texts()))

        def needs(node: tuple[str, str]) -> Iterator[tuple[str, str]]:
            package, extra = by_path[node[0]], node[1]
            if extra or package.path != self.project.path:
                listed = package["optional-dependencies"][extra] if extra else package["dependencies"]
                yield from ends(need for need in listed if self._may_apply(need["marker"]))

        reached = reachable(ends(edges), needs) - {(self.project.path, "")}
        return [package for package in self.packages if (package.path, "") in reached]

    def _pin(self, package: Element, *, is_one_of_several: bool) -> None:
        name, source, location = package["name"].text(), package["source"], self._locate(package)
        markers = package["resolution-markers"].texts() if is_one_of_several else ()
        if is_one_of_several and (not markers or any("extra" in marker for marker in markers)):
            self.declared.warn(location, f"{name} is locked in several versions, so none of them is kept")
            return
        marker = " or ".join(f"({marker})" for marker in markers)
        files = [package["sdist"], *package["wheels"]]
        hashes = read_hashes([file["hash"].text() for file in files if file["hash"]], location)
        if source["registry"]:
            text = _with_marker(f"{name}=={package['version'].text()}", marker)
            entry = read_requirement(text, location, self.declared)
            self.declared.constraints.append(replace(entry, hashes=hashes))
            url = source["registry"].text()
            if not _PYPI.fullmatch(url) and self.declared.applies(parse_requirement(entry.text).marker):
                self._note_index(name, url, location)
        elif not source["virtual"]:
            text = _with_marker(f"{name} @ {_address(source)}", marker)
            entry = read_requirement(text, location, self.declared, editable=bool(source["editable"]))
            self.declared.requirements.append(replace(entry, hashes=hashes))

    def _note_index(self, name: str, url: str, location: Location) -> None:
        if "://" not in url:
            self.declared.add_links(url, location)
        elif not self.declared.take_torch_index(url, location):
            self.declared.pinned_indexes[name] = self.declared.add_index_url(url)

    def _locate(self, entry: Element) -> Location:
        at = self.text.find(f'\nname = "{entry["name"].text()}"')
        return self.start if at < 0 else replace(self.start, line=self.text.count("\n", 0, at) + 2)


def _with_marker(text: str, marker: str) -> str:
    return f"{text} ; {marker}" if marker and "extra" not in marker else text


def _address(source: Element) -> str:
    """Return a source in pip's spelling. uv writes a git address as URL?rev=NAME&subdirectory=DIR#COMMIT."""
    if source["git"]:
        parts = source["git"].parse(urlsplit)
        folder = parse_qs(parts.query).get("subdirectory", [""])[0]
        address = f"git+{parts.scheme}://{parts.netloc}{parts.path}@{parts.fragment}"
    else:
        folder = source["subdirectory"].text("")
        address = (
            source["url"].text("") or f"file:{(source['editable'] or source['directory'] or source['path']).text()}"
        )
    return f"{address}#subdirectory={folder}" if folder else address
