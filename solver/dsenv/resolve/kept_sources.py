"""Keep a package of a previous lock with its private source. Anyone can put a namesake on PyPI or conda-forge."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from packaging.utils import canonicalize_name

from dsenv.errors import NoFitError
from dsenv.lock.model import CondaFile, Lock, PypiFile, is_private
from dsenv.model.parts import PACKAGE_PARTS
from dsenv.model.request import FIND_LINKS, PYPI, PYTORCH, Request
from dsenv.util.text import bullet_list
from dsenv.util.threads import in_parallel

if TYPE_CHECKING:
    from dsenv.resolve.indexes import Indexes

SOURCE_CHANGED = "source-changed"
_MOST_LISTED = 10


@dataclass(frozen=True)
class KeptSources:
    pypi: tuple[PypiFile, ...] = ()
    conda: tuple[CondaFile, ...] = ()
    of_main_index: tuple[PypiFile, ...] = ()  # a site's mirror of PyPI may serve private packages too

    @classmethod
    def of(cls, lock: Lock | None, released: Collection[str] = (), others: Sequence[Lock] = ()) -> KeptSources:
        """`released` names the packages, indexes and channels that the user lets go.

        A package that `lock` lacks keeps the private source that it has in one of the file's `others`.
        """
        names = set(map(canonicalize_name, released))

        def is_kept(file: PypiFile | CondaFile) -> bool:
            return names.isdisjoint(map(canonicalize_name, (file.name, file.source)))

        own_pypi, own_conda = (lock.pypi_files, lock.conda) if lock else ((), ())
        own = {package.name for package in (*lock.python_packages, *own_pypi, *own_conda)} if lock else set()
        pypi = [*own_pypi, *(file for other in others for file in other.pypi_files if file.name not in own)]
        conda = [*own_conda, *(file for other in others for file in other.conda if file.name not in own)]
        return cls(
            tuple(file for file in pypi if is_kept(file) and is_private(file.index)),
            tuple(file for file in conda if is_kept(file) and is_private(file.channel)),
            tuple(file for file in own_pypi if is_kept(file) and file.index == PYPI),
        )

    def beside(self, request: Request) -> KeptSources:
        """Leave out the packages whose source the request itself names."""
        named = {pair.partition("=")[0] for pair in request.pinned_indexes}
        named |= {wanted.name for wanted in request.wanted if wanted.url}
        of_conda = {re.split(r"[^\w.+-]", spec.partition("::")[2])[0] for spec in request.conda}
        return KeptSources(
            tuple(file for file in self.pypi if file.name not in named),
            tuple(file for file in self.conda if file.name not in of_conda),
            tuple(file for file in self.of_main_index if file.name not in PACKAGE_PARTS),
        )

    @property
    def indexes(self) -> dict[str, str]:
        """The index of each PyPI package."""
        return {file.name: file.index for file in self.pypi}

    def check(self, lock: Lock) -> None:
        """Refuse a new lock in which one of the packages comes from elsewhere."""
        moves: list[tuple[PypiFile | CondaFile, str]] = []
        for before, files in ((self.pypi, lock.pypi_files), (self.conda, lock.conda)):
            by_name = {file.name: file for file in before}
            moves += [(by_name[new.name], new.source) for new in files if _has_moved(by_name.get(new.name), new)]
        if moves:
            lines = [f"{old.name} is locked from {old.source}, and would now come from {new}" for old, new in moves]
            listed = bullet_list(list(dict.fromkeys(lines))[:_MOST_LISTED])
            message = f"A package of the same name elsewhere may be a stranger's. Nothing was changed:{listed}"
            raise NoFitError(SOURCE_CHANGED, message, _hint([old for old, _ in moves]))

    def check_replaced_files(self, lock: Lock, indexes: Indexes) -> None:
        """Refuse to replace a file with one from a project of the same name that does not have that file.

        An index's name may stand for another address now.
        """
        now = {(file.name, file.index) for file in lock.pypi_files if file.index != FIND_LINKS}
        before = dict.fromkeys((*self.of_main_index, *self.pypi))
        replaced = [file for file in before if (file.name, file.index) in now and file not in lock.pypi_files]

        def is_listed(file: PypiFile) -> bool:
            listed = indexes.files(file.index, file.name)
            return any(one.name == file.file and one.sha256 in ("", file.sha256) for one in listed)

        verdicts = [] if indexes.site.offline else in_parallel(is_listed, replaced)
        if gone := [file for file, listed in zip(replaced, verdicts, strict=False) if not listed]:
            message = (
                "These locked files are not on their index here. They were withdrawn, or the index had another "
                f"address, and the packages of those names here may be a stranger's. Nothing was changed:"
                f"{bullet_list(f'{file.file} from {file.index}' for file in gone[:_MOST_LISTED])}"
            )
            raise NoFitError(SOURCE_CHANGED, message, _hint(list(gone)))

    @contextmanager
    def explaining(self, lost: Collection[str]) -> Iterator[None]:
        """Give the cause of a refusal by uv that is about one of the `lost` packages, whose index lacks them now."""
        try:
            yield
        except NoFitError as error:
            words = set(re.findall(r"[a-z0-9][\w-]*", error.message))
            blamed = [file for file in self.pypi if file.name in lost and file.name in words]
            if error.code != "pypi-conflict" or not blamed:
                raise
            message = (
                f"{blamed[0].name} is locked from {blamed[0].source}, which no longer has it here. {error.message}"
            )
            raise NoFitError(SOURCE_CHANGED, message, _hint(list(blamed))) from error


def _has_moved(old: PypiFile | CondaFile | None, new: PypiFile | CondaFile) -> bool:
    """The very same file on another source is no stranger's, and the stack decides about the PyTorch index."""
    if old is None or old.source == new.source or new.source.startswith(f"{PYTORCH}/"):
        return False
    return old.sha256 != new.sha256


def _hint(files: list[PypiFile | CondaFile]) -> str:
    first = files[0]
    if isinstance(first, CondaFile):
        stay = f'To keep it there, ask for "{first.channel}::{first.name}".'
    elif first.index == PYPI:
        stay = "To keep it, point dsenv at the index that the lock was solved with: --index-url URL."
    elif first.index == FIND_LINKS:
        stay = "To keep it there, name the place with --find-links, and pin a release that is there."
    else:
        stay = f"To keep it there, see that the index has it, and give its address: --index {first.index}=URL."
    names = {file.name for file in files} if len(files) <= 3 else {file.source for file in files}
    flags = " ".join(f"--change-source {name}" for name in sorted(names))
    return f"{stay} To move it on purpose, run `dsenv solve` with {flags}."
