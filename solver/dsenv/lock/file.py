"""A lock's file. Every command reads the lock that it will replace here, and writes the new one here."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from dsenv.errors import InputError
from dsenv.inputs.manifest import laid_over
from dsenv.lock.copies import earlier_text, keep_copy
from dsenv.lock.format import schema
from dsenv.lock.format.read import BAD_LOCK, parse_locks
from dsenv.lock.format.write import dump_locks
from dsenv.lock.model import Lock, Locks
from dsenv.lock.sources import require_same_sources
from dsenv.model.arguments import as_path, of_type
from dsenv.util.file_locks import exclusive_lock_on_all_nodes
from dsenv.util.files import write_atomically
from dsenv.util.progress import SILENT, Progress
from dsenv.util.signals import uninterrupted
from dsenv.util.text import read_text

_MERGE_CONFLICT = re.compile(
    r"^<{7}.*\n(?P<ours>(?:.*\n)*?)(?:\|{7}.*\n(?:.*\n)*?)?={7}\n(?P<theirs>(?:.*\n)*?)>{7}.*\n?", re.MULTILINE
)


def write_lock(lock: Lock, path: str | Path) -> None:
    """Replace the file at `path` whole with this one environment, or leave it as it was.

    Refuse if a package would leave the source that it has there, unless the lock's solve was allowed to move it.
    """
    LockFile(Path(as_path("path", path))).write({"": of_type("lock", lock, Lock)})


class LockFile:
    """It is read when this is made. An empty file counts as what it last held."""

    def __init__(self, path: Path, progress: Progress = SILENT) -> None:
        self.path = path
        self.progress = progress
        self._saved = self._bytes()
        self.text = read_text(path, "lock") if self._saved else ""
        self.was_emptied = self._saved is not None and not self.text.strip()
        if self.was_emptied:
            self.text = earlier_text(path)

    @classmethod
    @contextlib.contextmanager
    def reserved(cls, path: Path, progress: Progress) -> Iterator[LockFile]:
        """Keep other dsenvs away from the file. Of two changes at once, the second starts from the first's result."""
        with exclusive_lock_on_all_nodes(path.with_name(f".{path.name}.dsenv-busy"), str(path), progress):
            yield cls(path, progress)

    def locks(self) -> Locks:
        """Return its environments, or none if it is missing. Refuse a file that cannot be read."""
        if not self.text.strip():
            return {}
        try:
            if re.search(r"^>{7}", self.text, re.MULTILINE):
                return self._both_sides()
            locks = parse_locks(self.text, str(self.path))
        except InputError as error:
            if error.code != BAD_LOCK:
                raise
            hint = "It was not overwritten. Remove it, or choose another file."
            if self.text.lstrip().startswith(schema.HEADER[:24]):
                hint = (
                    "It was not overwritten, as its inputs and pins would be lost. Mend it, restore it, or remove it."
                )
            raise InputError(BAD_LOCK, error.message, hint) from error
        if not self.was_emptied:
            keep_copy(self.path, self.text)
        return locks

    def _both_sides(self) -> Locks:
        self.progress.warn(
            f"{self.path} had a merge conflict. The inputs of both sides are kept, and where they differ on one "
            "package, those of the first side, which git calls ours."
        )
        ours, theirs = (
            parse_locks(_MERGE_CONFLICT.sub(rf"\g<{side}>", self.text), str(self.path)) for side in ("ours", "theirs")
        )
        return {name: _merged(ours.get(name) or theirs[name], theirs.get(name) or ours[name]) for name in ours | theirs}

    def check(self, locks: Locks) -> None:
        """Refuse to write these over a file that has changed meanwhile, or with a package from another source."""
        if self._bytes() != self._saved:
            message = f"{self.path} was changed while dsenv worked. Nothing was written."
            raise InputError("file-changed", message, "Run this again.")
        with contextlib.suppress(InputError):  # what is no lock has no sources
            require_same_sources(self.locks(), locks)

    def write(self, locks: Locks, put: Callable[[Path, str], None] = write_atomically) -> None:
        """Replace the file's environments. `put` writes the text."""
        self.check(locks)
        text = dump_locks(locks)
        if text != self.text or self.was_emptied:
            with uninterrupted():
                put(self.path, text)
        keep_copy(self.path, text)

    @contextlib.contextmanager
    def writing(self, locks: Locks) -> Iterator[None]:
        """Do as `write` does, and put the old text back if the block fails."""
        self.write(locks)
        try:
            yield
        except BaseException:
            if self._saved is None:
                self.path.unlink(missing_ok=True)
            else:
                write_atomically(self.path, self.text)
                keep_copy(self.path, self.text)
            raise

    def _bytes(self) -> bytes | None:
        return self.path.read_bytes() if self.path.is_file() else None


def _merged(ours: Lock, theirs: Lock) -> Lock:
    """Return our lock with their inputs and packages added. It is only something to solve from."""
    conda = {file.name for file in ours.conda}
    python = {package.name for package in ours.python_packages}
    return replace(
        ours,
        request=laid_over(theirs.request, ours.request),
        conda=(*ours.conda, *(file for file in theirs.conda if file.name not in conda)),
        pypi=(*ours.pypi, *(file for file in theirs.pypi if file.name not in python)),
        direct=(*ours.direct, *(package for package in theirs.direct if package.name not in python)),
    )
