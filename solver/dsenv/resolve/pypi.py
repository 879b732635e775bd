"""Resolve PyPI packages for the target with uv, and pick one file for each."""

from __future__ import annotations

import contextlib
import os
import re
import zipfile
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from packaging.utils import canonicalize_name, canonicalize_version
from packaging.version import Version

from dsenv.errors import NoFitError, SurroundingsError
from dsenv.fetch import query_cache as answers
from dsenv.fetch.direct import fetch_source
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.index import IndexFile, project_files
from dsenv.fetch.urls import file_name, local_path, without_credentials
from dsenv.lock.model import PypiFile
from dsenv.metadata.source_package import Project, read_project, wheel_requirements
from dsenv.model.machine import Target
from dsenv.model.request import PYPI, Request
from dsenv.model.requirements import parse_requirement
from dsenv.resolve.uv_compile import CONFLICT, NOT_BUILT, UNREACHABLE, Compiler, Query, failure_of
from dsenv.resolve.wheel_tags import best_wheel
from dsenv.util.text import parse_toml
from dsenv.util.threads import in_parallel

_MOST_SDISTS = 60


@dataclass(frozen=True)
class Resolved:
    name: str
    version: str
    index: str = ""  # with `file`, for a package from an index
    file: IndexFile | None = None
    entry: Mapping[str, Any] = field(default_factory=dict)  # uv's record, for any other


Resolution = dict[str, Resolved]


class Resolver:
    def __init__(self, store: DownloadCache, target: Target, request: Request, stack: Collection[str]) -> None:
        """`stack` names the packages whose source the stack decides."""
        self.store, self.site = store, store.http.site
        self.target, self.request, self._stack = target, request, stack
        self.metadata: list[dict[str, Any]] = []
        self._pinned = dict(pair.split("=", 1) for pair in request.pinned_indexes)
        searched = () if request.default_sources_only else self.site.extra_indexes
        self._extras = [alias for alias in searched if alias not in request.indexes]
        self._pages: dict[tuple[str, str], list[IndexFile]] = {}

    def declare(self, name: str, version: str, requires: Sequence[str], requires_python: str = "") -> None:
        """Tell uv a source package's requirements, so that it does not build it to learn them."""
        extras = sorted({extra for entry in requires for extra in re.findall(r"extra *== *['\"]([^'\"]+)", entry)})
        entry = {"name": name, "version": version, "requires-dist": list(requires), "provides-extras": extras}
        self.metadata = [known for known in self.metadata if (known["name"], known["version"]) != (name, version)]
        self.metadata.append(entry | ({"requires-python": requires_python} if requires_python else {}))

    def resolve(self, query: Query) -> Resolution:
        """A release whose wheels are all for a newer glibc or another Python gives way to one that has a wheel."""
        resolution, tried = self._resolve(query), set[str]()
        while name := next(
            (name for name, found in resolution.items() if name not in tried and self.wheels_of(found)), None
        ):
            tried.add(name)
            with contextlib.suppress(NoFitError):  # it is pinned there
                stricter = replace(query, only_wheels=(*query.only_wheels, name))
                resolution, query = self._resolve(stricter), stricter
        return resolution

    def wheels_of(self, package: Resolved) -> list[str]:
        """For a package that would be compiled: its release's wheels for Linux, none of which fits."""
        if not package.file or package.file.name.endswith(".whl") or package.name in self._stack:
            return []
        wheels = (
            file.name for file in self.files(package.index, package.name) if re.search(r"linux.*\.whl$", file.name)
        )
        return [
            name for name in wheels if canonicalize_version(name.split("-")[1]) == canonicalize_version(package.version)
        ]

    def _resolve(self, query: Query) -> Resolution:
        self._claim(need.name for need in map(parse_requirement, query.requirements) if not need.url)
        while True:
            listed = parse_toml(self._compile(query, "pylock.toml"), "uv's answer", "uv-failed").get("packages", [])
            names = [entry["name"] for entry in listed if "wheels" in entry or "sdist" in entry]
            self._claim(names)
            # uv applies a source only to a direct requirement.
            direct = {parse_requirement(text).name for text in query.requirements}
            if not (claimed := [name for name in names if name in self._pinned and name not in direct]):
                return {entry["name"]: self._pick(entry, query) for entry in listed}
            query = replace(query, requirements=[*query.requirements, *claimed])

    def _claim(self, names: Iterable[str]) -> None:
        """Tie each package that is a site's extra index's own to that index, so that PyPI's namesake cannot win."""
        new = [name for name in names if name not in self._pinned and name not in self._stack]
        for alias in self._extras:
            for name, own in zip(new, in_parallel(partial(self._is_own, alias), new), strict=True):
                if own:
                    self._pinned.setdefault(name, alias)

    def _is_own(self, alias: str, name: str) -> bool:
        files = self.files(alias, name)
        return bool(files) and not _copies(files, self.files(PYPI, name))

    def dependents(self, query: Query, package: str) -> list[str]:
        """The names of the packages that require `package`."""
        text = self._compile(query, "requirements.txt", "--annotation-style", "line")
        via = re.search(rf"^{re.escape(package)}(?:==| @ ).*# via (.*)", text, re.MULTILINE)
        return via[1].split(", ") if via else []

    def rules_out(self, package: Resolved, other: str, version: Version) -> bool:
        """Whether `package` itself requires another release of `other`."""
        requires = [
            need
            for entry in self.metadata
            if (entry["name"], entry["version"]) == (package.name, package.version)
            for need in entry["requires-dist"]
        ]
        if package.file and package.file.name.endswith(".whl"):
            with contextlib.suppress(SurroundingsError, zipfile.BadZipFile):  # only a message depends on this
                requires = wheel_requirements(self.store.http.open(package.file.url))
        needs = (parse_requirement(need) for need in requires if need.lower().startswith(other))
        return any(
            need.name == other and "extra" not in str(need.marker) and version not in need.specifier for need in needs
        )

    def files(self, index: str, name: str) -> list[IndexFile]:
        if (index, name) not in self._pages:
            address = self.site.index(index)

            def ask() -> list[object]:
                files = project_files(self.store.http, address, name)
                return [vars(file) | {"url": without_credentials(file.url)} for file in files]

            listed = answers.cached((address, name), 0 if local_path(address) else answers.max_age(self.site), ask)
            self._pages[index, name] = [IndexFile(**file) for file in listed]
        return self._pages[index, name]

    def sha256(self, file: IndexFile) -> str:
        return file.sha256 or self.store.fetch_unhashed(file.url, file.name)

    def project(self, file: IndexFile) -> Project:
        sha256 = self.sha256(file)
        found = answers.cached(
            sha256, answers.FOREVER, lambda: vars(read_project(self.store.fetch(file.url, file.name, sha256)))
        )
        found.update({key: tuple(value) for key, value in found.items() if isinstance(value, list)})
        return Project(**found)

    def _compile(self, query: Query, output: str, *options: str) -> str:
        """Setup scripts answer for the machine that runs them, so one is run only where nothing else tells."""
        may_build = False
        tried: set[tuple[str, bool]] = set()
        while len(tried) < _MOST_SDISTS:
            sources = {**self._pinned, **query.sources}
            uv = Compiler(self.site, self.target, self.request, self._extras, self.metadata)
            result, text = uv.run(replace(query, sources=sources), output, options, may_build)
            if result.ok:
                return text
            failed = NOT_BUILT.search(result.stderr)
            if (
                not failed
                or (failed[0], may_build) in tried
                or UNREACHABLE.search(result.stderr.replace(failed[0], ""))
            ):
                break
            tried.add((failed[0], may_build))
            project = self._source_project(failed[1], failed[2], failed[3], query)
            if project and project.requires is not None and (version := failed[2] or project.version):
                self.declare(failed[1], version, project.requires, project.requires_python)
            elif project and project.imports_torch and may_build:
                self.declare(failed[1], failed[2] or project.version or "0", ["torch"])
            else:
                may_build = True
        raise failure_of(result)

    def _source_project(self, name: str, version: str | None, address: str | None, query: Query) -> Project | None:
        if address:  # uv's message masks credentials, so the user's own spelling is preferred
            asked = (need.url for need in map(parse_requirement, query.requirements) if need.name == name and need.url)
            return read_project(*fetch_source(self.store, next(asked, address)))
        ending = re.compile(rf"-{re.escape(version or '')}(\.0)*\.(tar\.\w+|zip|tgz)$")
        sdist = next((file for file in self.files(self._index_of(name, query), name) if ending.search(file.name)), None)
        return self.project(sdist) if sdist else None

    def _index_of(self, name: str, query: Query) -> str:
        """uv takes a package from the first index that has it, and never looks further."""
        private = (alias for alias in self.request.indexes if self.files(alias, name))
        return query.sources.get(name) or self._pinned.get(name) or next(private, PYPI)

    def _pick(self, entry: Mapping[str, Any], query: Query) -> Resolved:
        name, version = canonicalize_name(entry["name"]), entry.get("version", "")
        if "wheels" not in entry and "sdist" not in entry:
            return Resolved(name, version, entry=entry)
        wheels = {file.name: file for file in map(_index_file, entry.get("wheels", ()))}
        best = best_wheel(wheels, self.target.platform, self.target.glibc, query.python)
        if not best and "sdist" not in entry:
            raise NoFitError(
                CONFLICT, f"{name} {version} has no file for Python {query.python} on {self.target.platform}."
            )
        return Resolved(
            name, version, self._index_of(name, query), wheels[best] if best else _index_file(entry["sdist"])
        )


def _copies(files: list[IndexFile], on_pypi: list[IndexFile]) -> bool:
    """Whether an extra index only mirrors PyPI's releases of a package, so that the lock can stay portable."""

    def version(file: IndexFile) -> str:
        return PypiFile("", file.name, "").version if "-" in file.name else ""

    hashes, versions = {file.name: file.sha256 for file in on_pypi}, set(map(version, on_pypi))
    return all(version(file) in versions and file.sha256 in ("", hashes.get(file.name, file.sha256)) for file in files)


def _index_file(record: Mapping[str, Any]) -> IndexFile:
    url = record.get("url") or Path(os.path.abspath(record["path"])).as_uri()
    return IndexFile(record.get("name") or file_name(url), url, record.get("hashes", {}).get("sha256", ""))
