"""Have a solve look for a previous lock's packages where that lock has them from."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from dsenv.errors import NoFitError
from dsenv.lock.model import DirectPackage, Lock, PypiFile, is_private
from dsenv.lock.sources import MOST_LISTED, SOURCE_CHANGED, require_same_sources, source_hint
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import PYPI, Request
from dsenv.util.text import bullet_list
from dsenv.util.threads import in_parallel

if TYPE_CHECKING:
    from dsenv.resolve.uv.indexes import Indexes


@dataclass(frozen=True)
class KeptSources:
    lock: Lock | None = None
    released: frozenset[str] = frozenset()  # the packages, indexes and channels that may change, in canonical form
    others: tuple[Lock, ...] = ()  # the file's other environments

    @classmethod
    def of(cls, lock: Lock | None, released: Collection[str] = (), others: Sequence[Lock] = ()) -> KeptSources:
        return cls(lock, frozenset(map(canonicalize_name, released)), tuple(others))

    def beside(self, request: Request) -> KeptSources:
        """Let those packages move whose source the request itself names."""
        as_locked = {f"{file.name}={file.index}" for file in self._files}
        named = {pair.partition("=")[0] for pair in request.pinned_indexes if pair not in as_locked}
        named |= {wanted.name for wanted in request.wanted if wanted.url}
        named |= {re.split(r"[^\w.+-]", spec.partition("::")[2])[0] for spec in request.conda if "::" in spec}
        return replace(self, released=self.released | set(map(canonicalize_name, named)))

    @property
    def indexes(self) -> dict[str, str]:
        """The private index of each package that has one."""
        return {file.name: file.index for file in self._files if is_private(file.index)}

    @property
    def by_address(self) -> list[DirectPackage]:
        """The packages that had an address of their own, and no longer have it in the request."""
        return [package for package in (self.lock.direct if self.lock else ()) if package.name not in self.released]

    @property
    def _files(self) -> list[PypiFile]:
        """A package that the lock lacks keeps the private index that it has in another environment."""
        own = self.lock.pypi_files if self.lock else ()
        names = {package.name for package in self.lock.python_packages} if self.lock else set()
        files = [file for other in self.others for file in other.pypi_files if file.name not in names]
        files = [*own, *(file for file in files if is_private(file.index))]
        return [file for file in files if self.released.isdisjoint(map(canonicalize_name, (file.name, file.index)))]

    def check(self, lock: Lock) -> None:
        """Refuse a new lock in which a package comes from elsewhere."""
        before = {str(number): other for number, other in enumerate(self.others)}
        require_same_sources(before | ({"": self.lock} if self.lock else {}), {"": lock})

    def check_replaced_files(self, lock: Lock, indexes: Indexes) -> None:
        """Refuse to replace a file with one from a project of the same name that does not have that file.

        An index's name may stand for another address now, and a site's mirror of PyPI may serve private packages too.
        """
        now = {(file.name, file.index) for file in lock.pypi_files}
        before = [
            file
            for file in self._files
            if is_private(file.index) or (file.index == PYPI and file.name not in PACKAGE_PARTS)
        ]
        replaced = [file for file in before if (file.name, file.index) in now and file not in lock.pypi_files]

        def is_listed(file: PypiFile) -> bool:
            listed = indexes.files(file.index, file.name)
            return any(entry.name == file.file and indexes.sha256(entry) == file.sha256 for entry in listed)

        verdicts = [] if indexes.site.offline else in_parallel(is_listed, replaced)
        if gone := [file for file, listed in zip(replaced, verdicts, strict=False) if not listed]:
            message = (
                "These locked files are not on their index here. They were withdrawn, or the index had another "
                f"address, and the packages of those names here may be a stranger's. Nothing was changed:"
                f"{bullet_list(f'{file.file} from {file.index}' for file in gone[:MOST_LISTED])}"
            )
            raise NoFitError(SOURCE_CHANGED, message, source_hint(gone))

    @contextmanager
    def explaining(self, lost: Collection[str]) -> Iterator[None]:
        """Give the cause of a refusal by uv that is about one of the `lost` packages, whose source lacks them now."""
        try:
            yield
        except NoFitError as error:
            words = set(re.findall(r"[a-z0-9][\w-]*", error.message))
            packages: list[PypiFile | DirectPackage] = [*self._files, *self.by_address]
            blamed = [package for package in packages if package.name in lost and package.name in words]
            if error.code != "pypi-conflict" or not blamed:
                raise
            message = f"{blamed[0].name} is locked from {blamed[0].source}, and is no longer had from there."
            raise NoFitError(SOURCE_CHANGED, f"{message} {error.message}", source_hint(blamed)) from error
