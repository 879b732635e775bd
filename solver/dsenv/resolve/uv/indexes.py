"""Read the package indexes, and decide which of them each package comes from."""

from __future__ import annotations

import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import BadZipFile, ZipFile

from packaging.utils import canonicalize_name, parse_wheel_filename

from dsenv.errors import NoFitError, SurroundingsError
from dsenv.fetch import query_cache
from dsenv.fetch.downloads import DownloadCache
from dsenv.fetch.http.client import NO_RANGES
from dsenv.fetch.index import IndexFile, linked_files, project_files
from dsenv.fetch.urls import SDIST_ENDINGS, local_path, name_and_version, without_credentials
from dsenv.lock.model import PypiFile, is_private
from dsenv.lock.sources import SOURCE_CHANGED
from dsenv.metadata.build_facts import BuildFacts, read_build_facts
from dsenv.metadata.source_package import SourcePackage, read_source_package
from dsenv.metadata.wheel import WheelFacts, read_wheel
from dsenv.metadata.wheel_imports import names_used_on_import
from dsenv.model.binary import BinaryNeeds
from dsenv.model.project import Use
from dsenv.model.request import FIND_LINKS, PYPI, Request
from dsenv.util.log import log
from dsenv.util.threads import in_parallel


class Indexes:
    def __init__(self, downloads: DownloadCache, request: Request, stack_packages: Collection[str]) -> None:
        """`stack_packages` names the packages whose index the stack decides."""
        self.downloads = downloads
        self.site = downloads.site
        self.no_index = bool(self.site.integrity.no_index)
        self.private = request.indexes  # searched before PyPI
        of_site = () if request.default_sources_only else self.site.extra_indexes
        self.extra = [alias for alias in of_site if alias not in self.private]
        self.pinned = dict(pair.split("=", 1) for pair in request.pinned_indexes)  # by package
        self.stack_packages = stack_packages
        self.lost: set[str] = set()  # the packages of a previous lock that their index no longer has here
        self._has_tried_access = False
        self._hashes: dict[str, str] = {}  # by address, of the files whose index gives none
        self._wheels: dict[IndexFile, WheelFacts] = {}
        self._pages: dict[tuple[str, str], list[IndexFile]] = {}

    def index_of(self, name: str) -> str:
        """Return the index that uv takes a package from: the first that has it. uv never looks further."""
        if self.no_index:
            return FIND_LINKS
        if name in self.pinned:
            return self.pinned[name]
        return next((alias for alias in self.private if self.files(alias, name)), PYPI)

    def keep(self, indexes: Mapping[str, str]) -> None:
        """Hold each of these packages to its index, or note that it is lost."""

        def keep_one(name: str) -> None:
            index = indexes[name]
            if index not in (FIND_LINKS, *self.site.indexes) or not self.files(index, name):
                self.lost.add(name)
            elif index != FIND_LINKS and self.index_of(name) != index:
                log.debug("decided: %s stays with the index %s, as the previous lock has it from there", name, index)
                self.pinned[name] = index

        in_parallel(keep_one, sorted(indexes))
        self.pinned = dict(sorted(self.pinned.items()))
        # uv must find one that only another package needs, and what those need in turn.
        kept = {self.pinned[name] for name in indexes if name in self.pinned}
        self.extra += sorted(kept - {*self.private, *self.extra})

    def try_access(self, name: str) -> None:
        """Ask the indexes for a package that uv did not find, once. That finds login pages and stored logins."""
        if self._has_tried_access or self.site.offline or self.no_index:
            return
        self._has_tried_access = True
        for index in dict.fromkeys((*self.private, PYPI, *self.extra, *self.pinned.values())):
            project_files(self.downloads.http, self.site.index(index), name)
        for address in self.site.find_links:
            linked_files(self.downloads.http, address)

    def pin_own_packages(self, names: Iterable[str]) -> None:
        """Pin each package that is an extra index's own to that index, so that PyPI's namesake cannot win."""
        of_torch = set(self.stack_packages) - {"deepspeed"}
        undecided = [name for name in names if name not in self.pinned and name not in of_torch]
        undecided = [name for name in undecided if self.extra and self.index_of(name) == PYPI]
        for alias in self.extra:
            are_own = in_parallel(partial(self._is_own, alias), undecided)
            for name, is_own in zip(undecided, are_own, strict=True):
                if is_own and name not in self.pinned:
                    log.debug("decided: %s comes from the index %s, which has files that PyPI lacks", name, alias)
                    self.pinned[name] = alias

    def newest_own_wheel(self, name: str) -> IndexFile | None:
        """Return a wheel of the newest release of a package that is an extra index's own."""
        files = self.files(self.pinned[name], name) if self.pinned.get(name) in self.extra else []
        wheels = [file for file in files if file.name.endswith(".whl")]
        return max(wheels, key=lambda file: parse_wheel_filename(file.name)[1], default=None)

    def refuse_other_build(self, file: PypiFile) -> None:
        """The stack decides where torch comes from, and must not pass over a site's own build of that very file."""
        for alias in self.extra:
            if any(
                listed.name == file.file and listed.sha256 != file.sha256 for listed in self.files(alias, file.name)
            ):
                message = f"The index {alias} has a {file.file} that, going by its hash, is not PyPI's."
                hint = f'For that one, ask for "{file.name} @ URL". For PyPI\'s, pass --torch-index pypi.'
                raise NoFitError(SOURCE_CHANGED, message, hint)

    def _is_own(self, alias: str, name: str) -> bool:
        files = self.files(alias, name)
        if not files:
            return False
        # PyPI's page can be megabytes, so the verdict is kept and not only the page.
        query = ("own", self.site.index(PYPI), name, [(file.name, file.sha256) for file in files])
        seconds = 0 if local_path(self.site.index(PYPI)) else query_cache.max_age(self.site)
        return bool(query_cache.cached(query, seconds, lambda: not _are_copies(files, self.files(PYPI, name))))

    def files(self, index: str, name: str) -> list[IndexFile]:
        """Return every file of a package on an index."""
        if index == FIND_LINKS:
            return self._linked.get(name, [])
        if self.no_index:
            return []
        if (index, name) not in self._pages:
            self._pages[index, name] = self._read_page(self.site.index(index), name, is_private(index))
        return self._pages[index, name]

    def linked_names(self) -> list[str]:
        """Return the packages that have a file under --find-links."""
        return sorted(self._linked)

    @cached_property
    def _linked(self) -> dict[str, list[IndexFile]]:
        by_package: dict[str, list[IndexFile]] = defaultdict(list)
        for address in self.site.find_links:
            for file in self._read_page(address, "", True):
                if file.version:
                    by_package[canonicalize_name(name_and_version(file.name)[0])].append(file)
        return dict(by_package)

    def _read_page(self, index_url: str, name: str, is_own: bool) -> list[IndexFile]:
        """Without a package's `name`, the address is one of --find-links.

        A source that `is_own` decides where a package comes from, so what it said a moment ago will not do.
        """

        def ask() -> list[object]:
            http = self.downloads.http
            files = project_files(http, index_url, name) if name else linked_files(http, index_url)
            return [vars(file) | {"url": without_credentials(file.url)} for file in files]

        is_live = local_path(index_url) or (is_own and not self.site.offline)
        max_age = 0 if is_live else query_cache.max_age(self.site)
        return [IndexFile(**file) for file in query_cache.cached((index_url, name), max_age, ask)]

    def sha256(self, file: IndexFile) -> str:
        if file.sha256:
            return file.sha256
        if file.url not in self._hashes:
            self._hashes[file.url] = self.downloads.fetch_unhashed(file.url, file.name)
        return self._hashes[file.url]

    def fetch(self, file: IndexFile) -> Path:
        return self.downloads.fetch(file.url, file.name, self.sha256(file))

    def read_sdist(self, file: IndexFile) -> SourcePackage:
        def read() -> object:
            return asdict(read_source_package(self.fetch(file)))

        return SourcePackage(**_with_tuples(query_cache.cached(self.sha256(file), query_cache.FOREVER, read)))

    def read_build_facts(self, file: IndexFile) -> BuildFacts:
        return read_build_facts(self.fetch(file), sha256=self.sha256(file))

    def read_binary_needs(self, file: IndexFile) -> BinaryNeeds:
        from dsenv.metadata.wheel_binaries import read_binary_needs

        return BinaryNeeds(
            **_with_tuples(self._from_wheel(file, "needs", lambda wheel: asdict(read_binary_needs(wheel))))
        )

    def read_wheel(self, file: IndexFile) -> WheelFacts:
        if file not in self._wheels:
            saved = self._from_wheel(file, "facts", lambda wheel: asdict(read_wheel(wheel)))
            self._wheels[file] = WheelFacts(**_with_tuples(saved))
        return self._wheels[file]

    def names_used_on_import(self, file: IndexFile, package: str) -> list[str]:
        return list(self._from_wheel(file, "imports", partial(names_used_on_import, package=package)))

    def has_names(self, file: IndexFile, uses: Collection[Use]) -> dict[Use, bool | None]:
        """Return whether the wheel serves each use, or None where reading cannot tell."""
        key = ("has-names", self.sha256(file))
        known = query_cache.load(key, query_cache.FOREVER) or {}
        if new := [use for use in uses if str(use) not in known]:
            from dsenv.metadata.wheel_names import WheelNames

            with self._opened(file) as wheel:
                names = WheelNames(wheel)
                known |= {str(use): names.has(use) for use in new}
            query_cache.save(key, known)
        return {use: known[str(use)] for use in uses}

    def _from_wheel(self, file: IndexFile, what: str, read: Callable[[ZipFile], object]) -> Any:
        """Return what `read` makes of a wheel. The result is kept for good, under the wheel's hash and `what`."""

        def open_and_read() -> object:
            with self._opened(file) as wheel:
                return read(wheel)

        return query_cache.cached((what, self.sha256(file)), query_cache.FOREVER, open_and_read)

    @contextmanager
    def _opened(self, file: IndexFile) -> Iterator[ZipFile]:
        try:
            with self._open(file, self.sha256(file)) as stream, ZipFile(stream) as wheel:
                yield wheel
        except (BadZipFile, zlib.error) as error:
            message = f"{file.name} from {file.url} is not a valid wheel: {error}."
            raise SurroundingsError("bad-index", message) from error

    def _open(self, file: IndexFile, sha256: str) -> BinaryIO:
        """Open the cache's copy, or else read the file in pieces. Only a server that cannot do that sends it whole."""
        if not self.downloads.has(file.name, sha256, trust_ctime=True):
            try:
                return self.downloads.http.open(file.url)
            except SurroundingsError as error:
                if error.code != NO_RANGES:
                    raise
                self.downloads.fetch(file.url, file.name, sha256)
        return self.downloads.path(file.name, sha256).open("rb")


def _with_tuples(saved: dict[str, Any]) -> dict[str, Any]:
    """JSON has no tuples."""
    return {key: tuple(value) if isinstance(value, list) else value for key, value in saved.items()}


def _are_copies(files: list[IndexFile], on_pypi: list[IndexFile]) -> bool:
    """Return whether PyPI has each of an extra index's files, by hash. The lock can then stay portable."""
    hashes = {file.sha256 for file in on_pypi if file.sha256}
    return all(file.sha256 in hashes for file in files if file.name.endswith((".whl", *SDIST_ENDINGS)))
