"""The errors that dsenv raises on purpose. Each has a stable code, a message and a hint."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

_SECRETS = (
    (re.compile(r"(?<=://)(?:[^/\s]{1,2048}|[\w.-]{1,64}:(?!\d+/)[^@\s]{1,256})@"), "***@"),
    (re.compile(r"(?<=/t/)[\w-]{8,}(?=/)"), "***"),
    (
        re.compile(r"(?i)(?<=[?&])([\w-]{0,40}(?:token|key|signature|credential|password|secret|sig))=[^&\s]+"),
        r"\1=***",
    ),
)


def redact(text: str) -> str:
    """Mask the credentials that URLs can carry: user info, conda tokens and signed queries."""
    for pattern, mask in _SECRETS:
        text = pattern.sub(mask, text)
    return text


class DsenvError(Exception):
    """Base class. `exit_status` is what the command line exits with."""

    exit_status = 1

    def __init__(self, code: str, message: str, hint: str = "") -> None:
        self.code = code
        self.message = redact(message)
        self.hint = redact(hint)
        super().__init__(self.message)

    def __reduce__(self) -> tuple[type[DsenvError], tuple[str, str, str]]:
        """So that it can come back from a process pool."""
        return type(self), (self.code, self.message, self.hint)


class NoFitError(DsenvError):
    """The answer is no: nothing fits the request, or the lock does not fit the machine."""


class InputError(DsenvError):
    """Bad usage or a bad input file."""

    exit_status = 2


class SurroundingsError(DsenvError):
    """The network, the disk, permissions or the driver failed."""

    exit_status = 3


def out_of_space(text: str) -> bool:
    return "No space left on device" in text or "Disk quota exceeded" in text


def failure(code: str, message: str) -> SurroundingsError:
    """Other programs tell of a full disk only in words."""
    if out_of_space(message):
        hint = "Free some space (`dsenv cache prune`), or move the cache with DSENV_CACHE_DIR. Running again resumes."
        return SurroundingsError("disk-full", message, hint)
    return SurroundingsError(code, message)


@contextmanager
def telling_of_full_disks() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not out_of_space(str(error)):
            raise
        raise failure("disk-full", f"{error.strerror}{f': {error.filename}' if error.filename else ''}.") from error
