"""The errors that dsenv raises on purpose. Each has a stable code, a message and a hint."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from dsenv.masking import redact


class DsenvError(Exception):
    """The base of dsenv's errors. `exit_status` is what the command line exits with."""

    exit_status = 1

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        self.code = code
        self.message = redact(message)
        self.hint = redact(hint)
        super().__init__(self.message)

    def __reduce__(self) -> tuple[type[DsenvError], tuple[str, str, str]]:
        """Make the error picklable, so that it can come back from a process pool."""
        return type(self), (self.code, self.message, self.hint)


class NoFitError(DsenvError):
    """The answer is no: nothing fits the request, or the lock does not fit the machine."""


class InputError(DsenvError):
    """Bad usage or a bad input file."""

    exit_status = 2


class ChoiceError(InputError):
    """One of a lock's environments must be named."""

    names: tuple[str, ...] = ()

    def among(self, names: Iterable[str]) -> ChoiceError:
        self.names = tuple(names)
        return self


class SurroundingsError(DsenvError):
    """The network, the disk, permissions or the driver failed."""

    exit_status = 3


def mentions_full_disk(text: str) -> bool:
    """Return whether a program's output says that the disk or the quota is full."""
    return "No space left on device" in text or "Disk quota exceeded" in text


def surroundings_error(code: str, message: str) -> SurroundingsError:
    """Return an error with `code`, or `disk-full` if the message quotes a program that ran out of space."""
    if mentions_full_disk(message):
        hint = "Free some space (`dsenv cache prune`), or move the cache with DSENV_CACHE_DIR. Running again resumes."
        return SurroundingsError("disk-full", message, hint)
    return SurroundingsError(code, message)


@contextmanager
def reporting_full_disk() -> Iterator[None]:
    """Turn an OSError for a full disk into the error `disk-full`."""
    try:
        yield
    except OSError as error:
        if not mentions_full_disk(str(error)):
            raise
        where = f": {error.filename}" if error.filename else ""
        raise surroundings_error("disk-full", f"{error.strerror}{where}.") from error
