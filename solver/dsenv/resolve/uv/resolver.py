"""Resolve PyPI packages for the target with uv, and pick one file for each."""

from __future__ import annotations

import contextlib
import copy
import os
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path
from zipfile import ZipFile

from packaging.pylock import Package, PackageSdist, PackageWheel
from packaging.requirements import Requirement
from packaging.version import Version

from dsenv.errors import DsenvError, NoFitError
from dsenv.fetch.direct import fetch_source
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.http import logins
from dsenv.fetch.index import IndexFile
from dsenv.fetch.urls import file_name
from dsenv.lock.check.integrity import INTEGRITY
from dsenv.lock.model import PypiFile
from dsenv.metadata.source_package import SourcePackage, modules_in, read_source_package
from dsenv.metadata.wheel import read_wheel
from dsenv.model.machine import Target
from dsenv.model.request import FIND_LINKS, PYPI, Request
from dsenv.model.requirements import marker_applies, parse_declared, parse_requirement
from dsenv.model.wheel_tags import best_wheel
from dsenv.resolve.uv.compile import Output, UvCompile
from dsenv.resolve.uv.direct import address_of
from dsenv.resolve.uv.guards import is_guard
from dsenv.resolve.uv.indexes import Indexes
from dsenv.resolve.uv.output import (
    PYPI_CONFLICT,
    FailedBuild,
    compile_error,
    failed_build,
    mentions,
    read_pylock,
    unavailable_package,
    yanked_releases,
)
from dsenv.resolve.uv.query import KnownMetadata, Query
from dsenv.resolve.uv.resolution import Resolution, ResolvedPackage
from dsenv.util import process
from dsenv.util.log import log

_MOST_SDISTS = 60


class PypiResolver:
    def __init__(
        self, downloads: DownloadCache, target: Target, request: Request, stack_packages: Collection[str] = ()
    ) -> None:
        """`stack_packages` names the packages whose index and release the stack decides."""
        self.downloads = downloads
        self.target = target
        self.request = request
        self.indexes = Indexes(downloads, request, stack_packages)
        self._requirements: dict[tuple[str, str], list[Requirement]] = {}
        self.integrity = downloads.site.integrity
        self.yanked: dict[tuple[str, str], str] = {}  # the reason, by name and version
        self._metadata: dict[tuple[str, str], KnownMetadata] = {}
        self._modules: dict[str, list[str]] = {}  # by address
        self._drafted: dict[str, KnownMetadata] = {}
        self._answers: dict[str, Resolution | NoFitError] = {}  # by query

    def declare(self, metadata: KnownMetadata) -> None:
        self._metadata[metadata.name, metadata.version] = metadata

    def declare_draft(self, metadata: KnownMetadata) -> None:
        """Tell what a local folder will require once an edit of its pyproject.toml is saved."""
        self._drafted[metadata.name] = metadata
        self.declare(metadata)

    def learn_from(self, other: PypiResolver) -> None:
        """Take over what another resolver knows of source packages and of indexes. That holds for any target."""
        self._metadata |= other._metadata
        self._drafted |= other._drafted
        self.indexes.pinned |= other.indexes.pinned
        self.indexes.extra = other.indexes.extra
        self.indexes.lost |= other.indexes.lost

    def resolve(self, query: Query) -> Resolution:
        """Return a file for each package. uv is asked only once for each query."""
        key = repr(query)
        if key not in self._answers:
            try:
                self._answers[key] = self._resolve(query)
            except NoFitError as error:
                self._answers[key] = error
        answer = self._answers[key]
        if isinstance(answer, NoFitError):
            raise answer
        return answer

    def locked_file(self, package: ResolvedPackage) -> PypiFile:
        """Return the lock's entry for a package that comes from an index."""
        assert package.file
        file = PypiFile(package.index, package.file.name, self.indexes.sha256(package.file))
        if file.name == "torch" and file.index == PYPI and self.request.torch_index != PYPI:
            self.indexes.refuse_other_build(file)
        return file

    def rules_out(self, package: ResolvedPackage, other: str, version: Version, python: Version) -> bool:
        """Return whether `package` itself requires another release of `other` than `version`."""
        needs = [need for need in self.requirements_of(package, python) if need.name == other]
        return any(version not in need.specifier for need in needs if "extra" not in str(need.marker))

    def requirements_of(self, package: ResolvedPackage, python: Version) -> list[Requirement]:
        """Return what the package declares, with the markers. The user's overrides stand in place of its ranges."""
        return self.with_overrides(self._as_declared(package, python), python)

    def with_overrides(self, needs: list[Requirement], python: Version) -> list[Requirement]:
        for override in map(parse_requirement, self.request.overrides):
            if marker_applies(override.marker, self.target.platform, python):
                needs = [_overridden(need, override) if need.name == override.name else need for need in needs]
        return needs

    def _as_declared(self, package: ResolvedPackage, python: Version) -> list[Requirement]:
        if package.requires is not None:
            return [need for need in map(parse_declared, package.requires) if need]
        key = (package.name, package.version)
        if key not in self._requirements:
            texts = self._declared_by(package)
            parsed = map(parse_declared, self._ask_uv_for_needs(package, python) if texts is None else texts)
            self._requirements[key] = [need for need in parsed if need]
        return self._requirements[key]

    def _declared_by(self, package: ResolvedPackage) -> Sequence[str] | None:
        """Return the requirements that can be read from the package's files, or None if only a build tells them."""
        if known := self._drafted.get(package.name) or self._metadata.get((package.name, package.version)):
            return known.requires
        if package.file and package.has_wheel:
            return self.indexes.read_wheel(package.file).requires
        if package.file:
            return self.indexes.read_sdist(package.file).requires
        path, subdirectory = fetch_source(self.downloads, address_of(package, self.request))
        if path.suffix != ".whl":
            return read_source_package(path, subdirectory).requires
        with ZipFile(path) as wheel:
            return read_wheel(wheel).requires

    def modules_at_address(self, package: ResolvedPackage) -> list[str]:
        """Return the top-level modules of a package from git, a URL or an archive."""
        address = address_of(package, self.request)
        if address not in self._modules:
            self._modules[address] = modules_in(*fetch_source(self.downloads, address))
        return self._modules[address]

    def _ask_uv_for_needs(self, package: ResolvedPackage, python: Version) -> list[str]:
        """Return the names of what the package needs. uv has run its setup.py, and does not tell the ranges."""
        place = f"=={package.version}" if package.file else f" @ {address_of(package, self.request)}"
        text = self._compile(Query(python, [package.name + place]), "requirements.txt")
        lines = re.findall(r"(?m)^([\w.-]+)(?:==| @ ).*# via (.*)", text)
        return [name for name, dependents in lines if package.name in dependents.split(", ")]

    def _resolve(self, query: Query) -> Resolution:
        self.indexes.pin_own_packages(need.name for need in map(parse_requirement, query.requirements) if not need.url)
        while True:
            entries = [entry for entry in read_pylock(self._compile(query, "pylock.toml")) if not is_guard(entry.name)]
            from_indexes = [entry.name for entry in entries if not entry.is_direct]
            self.indexes.pin_own_packages(from_indexes)
            # uv honours a package's own index only if the package is a direct requirement.
            asked = {parse_requirement(text).name for text in query.requirements}
            indirect = [name for name in from_indexes if name in {*self.indexes.pinned, *query.sources} - asked]
            if not indirect:
                return self._unhindered({entry.name: self._pick_file(entry, query) for entry in entries}, query)
            query = replace(query, requirements=[*query.requirements, *indirect])

    def _unhindered(self, resolution: Resolution, query: Query) -> Resolution:
        """A private package's newest release may have lost only because uv met PyPI's namesake of one that it needs."""
        asked = {parse_requirement(text).name for text in query.requirements}
        for name, package in resolution.items():
            newest = self.indexes.newest_own_wheel(name)
            if not (newest and newest.version and package.entry.version) or newest.version <= package.entry.version:
                continue
            needs = filter(None, map(parse_declared, self.indexes.read_wheel(newest).requires))
            names = {need.name for need in needs if "extra" not in str(need.marker)} - asked
            self.indexes.pin_own_packages(sorted(names))
            if hidden := sorted(names.intersection(self._with_namesakes(query))):
                with contextlib.suppress(NoFitError):
                    trial = self._resolve(replace(query, requirements=[*query.requirements, *hidden]))
                    if name in trial and trial[name].entry.version == newest.version:
                        return trial
        return resolution

    def _compile(self, query: Query, output: Output) -> str:
        """Run uv until it knows every source package's requirements, and return its output.

        A setup.py answers for the machine that runs it, so it is run only where nothing else tells.
        """
        query = replace(query, sources={**self.indexes.pinned, **query.sources})
        may_build = False
        tried: set[tuple[FailedBuild, bool]] = set()
        while True:
            metadata = list(self._metadata.values())
            uv = UvCompile(self.downloads.site, self.target, self.request, self.indexes.extra, metadata)
            result, text = uv.run(self._sparing_namesakes(query), output, may_build=may_build)
            if result.ok:
                self.yanked |= yanked_releases(result)
                return text
            if self._has_found_login(result, query):
                continue
            if needed := [name for name in self._sought_on_pypi(query) if mentions(result, name)]:
                query = replace(query, requirements=[*query.requirements, *needed])
                continue
            failed = failed_build(result)
            if not failed or (failed, may_build) in tried or len(tried) == _MOST_SDISTS:
                raise self._with_limits(compile_error(result))
            self.indexes.pin_own_packages([] if failed.address else [failed.name])
            if failed.name in self.indexes.pinned.keys() - query.sources.keys():  # uv has met its namesake
                sources = {**self.indexes.pinned, **query.sources}
                query = replace(query, sources=sources, requirements=[*query.requirements, failed.name])
                continue
            tried.add((failed, may_build))
            if known := self._metadata_without_building(failed, query, build_was_tried=may_build):
                log.debug("decided: take the requirements of %s %s from its source files", known.name, known.version)
                self.declare(known)
            else:
                log.debug("decided: only the setup.py of %s can tell its requirements, so it is run", failed.name)
                may_build = True

    def _with_limits(self, error: DsenvError) -> DsenvError:
        """Add to a refusal the user's own settings that may be its cause."""
        integrity = self.integrity
        places = [integrity.no_index, *integrity.only_binary.values(), *integrity.no_binary.values()]
        places = list(dict.fromkeys(filter(None, places)))
        if error.code != PYPI_CONFLICT or not places:
            return error
        return NoFitError(error.code, error.message, f"dsenv obeys {' and '.join(places)}. {error.hint}".strip())

    def _sparing_namesakes(self, query: Query) -> Query:
        """uv may meet a private package on PyPI before it is told of its index. No setup.py of that one may run."""
        at_risk = self.indexes.lost.union(self._with_namesakes(query))
        return replace(query, only_wheels=(*query.only_wheels, *sorted(at_risk)))

    def _sought_on_pypi(self, query: Query) -> list[str]:
        """Return the packages that uv would look for on PyPI, although they have another index."""
        asked = {parse_requirement(text).name for text in query.requirements}
        of_torch = query.sources.keys() - self.indexes.pinned.keys()
        return [*self._with_namesakes(query), *sorted(of_torch - asked)]

    def _with_namesakes(self, query: Query) -> list[str]:
        """Return the packages with an index of their own that uv would first find on PyPI."""
        indexes = self.indexes
        asked = {parse_requirement(text).name for text in query.requirements}
        indirect = [name for name in indexes.pinned.keys() - asked if indexes.pinned[name] not in indexes.private]
        return sorted(name for name in indirect if indexes.files(PYPI, name))

    def _has_found_login(self, result: process.ProcessResult, query: Query) -> bool:
        """Look into a failure that a server's wish for a login would explain. Raise `access-denied` if it does."""
        before = logins.count()
        if name := unavailable_package(result):
            addresses = {need.name: need.url for need in map(parse_requirement, query.requirements)}
            if address := addresses.get(name):
                fetch_source(self.downloads, address)
            else:
                self.indexes.try_access(name)
        return logins.count() > before

    def _metadata_without_building(
        self, failed: FailedBuild, query: Query, *, build_was_tried: bool
    ) -> KnownMetadata | None:
        package = self._read_source(failed, query)
        if package is None:
            return None
        version = failed.version or package.version
        if package.requires is not None and version:
            return KnownMetadata(failed.name, version, package.requires, package.requires_python)
        if package.imports_torch and build_was_tried:  # it cannot be asked before torch is there
            return KnownMetadata(failed.name, version or "0", ["torch"])
        return None

    def _read_source(self, failed: FailedBuild, query: Query) -> SourcePackage | None:
        if failed.address:  # uv's message masks credentials, so the user's own spelling is preferred
            needs = map(parse_requirement, query.requirements)
            address = next((need.url for need in needs if need.name == failed.name and need.url), failed.address)
            return read_source_package(*fetch_source(self.downloads, address))
        ending = re.compile(rf"-{re.escape(failed.version)}(\.0)*\.(tar\.\w+|zip|tgz)$")
        for index in (FIND_LINKS, self._index_of(failed.name, query)):
            for file in self.indexes.files(index, failed.name):
                if ending.search(file.name):
                    self._require_hash(failed.name, file)  # before its setup.py may run
                    return self.indexes.read_sdist(file)
        return None

    def _require_hash(self, name: str, file: IndexFile) -> None:
        if name in self.integrity.hashes and not self.integrity.allows_hash(name, self.indexes.sha256(file)):
            message = f"{file.name} has sha256 {self.indexes.sha256(file)}, which is not among your hashes for {name}."
            raise NoFitError(INTEGRITY, message, "Name the place that has the right file, or change the hashes.")

    def _index_of(self, name: str, query: Query) -> str:
        return query.sources.get(name) or self.indexes.index_of(name)

    def _pick_file(self, entry: Package, query: Query) -> ResolvedPackage:
        version = str(entry.version or "")
        told = [
            tuple(known.requires) for known in query.metadata if (known.name, known.version) == (entry.name, version)
        ]
        requires = told[0] if told else None
        if entry.is_direct:
            return ResolvedPackage(entry.name, version, entry, requires=requires)
        if linked := self._linked_by_hash(entry, query):
            return ResolvedPackage(entry.name, version, entry, FIND_LINKS, linked, requires)
        wheels = {wheel.filename: wheel for wheel in self._allowed_wheels(entry, query)}
        if best := best_wheel(wheels, self.target.platform, self.target.glibc, query.python):
            file = IndexFile(best, _url_of(wheels[best]), wheels[best].hashes.get("sha256", ""))
        elif entry.sdist:
            url = _url_of(entry.sdist)
            file = IndexFile(file_name(url), url, entry.sdist.hashes.get("sha256", ""))
        else:
            message = f"{entry.name} {version} has no file for Python {query.python} on {self.target.platform}."
            raise NoFitError(PYPI_CONFLICT, message)
        for linked in self.indexes.files(FIND_LINKS, entry.name):
            if linked.name == file.name:
                return ResolvedPackage(entry.name, version, entry, FIND_LINKS, linked, requires)
        return ResolvedPackage(entry.name, version, entry, self._index_of(entry.name, query), file, requires)

    def _allowed_wheels(self, entry: Package, query: Query) -> Sequence[PackageWheel]:
        """Return the wheels that the user's hashes allow. If they allow no file, any is picked, and refused later."""
        wheels = () if self.integrity.why_no_wheel(entry.name) else entry.wheels or ()
        hashes = self.integrity.hashes.get(entry.name, frozenset())
        listed = [wheel for wheel in wheels if wheel.hashes.get("sha256") in hashes]
        fits = best_wheel([wheel.filename for wheel in listed], self.target.platform, self.target.glibc, query.python)
        return listed if fits or (entry.sdist and entry.sdist.hashes.get("sha256") in hashes) else wheels

    def _linked_by_hash(self, entry: Package, query: Query) -> IndexFile | None:
        """Return the wheel under --find-links that the user's hashes name. uv may have seen only an index's."""
        hashes = self.integrity.hashes.get(entry.name, frozenset())
        files = self.indexes.files(FIND_LINKS, entry.name) if hashes else []
        same = [file for file in files if file.version == entry.version]
        listed = {file.name: file for file in same if self.indexes.sha256(file) in hashes}
        return listed.get(best_wheel(listed, self.target.platform, self.target.glibc, query.python) or "")


def _overridden(need: Requirement, override: Requirement) -> Requirement:
    replaced = copy.copy(override)
    replaced.marker = need.marker
    return replaced


def _url_of(file: PackageWheel | PackageSdist) -> str:
    return file.url or Path(os.path.abspath(file.path or "")).as_uri()
