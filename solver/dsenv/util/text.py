"""Read users' text files, and join words for messages."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import tomli  # compiled, so it reads the table faster than tomllib does

from dsenv.errors import InputError
from dsenv.util.log import log

MAX_INPUT_BYTES = 4 << 20
# Colours, zero-width marks and code fences come along when text is copied from a terminal, a web page or a chat.
_COPIED_ALONG = re.compile(r"(?m)\x1b\[[0-9;]*m|[\u200b\ufeff]|^```\w*$")
_paths_read: ContextVar[list[Path] | None] = ContextVar("paths_read", default=None)


def decode(raw: bytes) -> tuple[str, str]:
    """Return the text of a file that was saved as UTF-8, UTF-16 or in a Windows code page, and that encoding."""
    from ftfy import guess_bytes

    return guess_bytes(raw)


@contextmanager
def noting_reads() -> Iterator[list[Path]]:
    """Yield a list that gains each path that `read_text` is asked for."""
    paths: list[Path] = []
    token = _paths_read.set(paths)
    try:
        yield paths
    finally:
        _paths_read.reset(token)
        if (outer := _paths_read.get()) is not None:
            outer.extend(paths)


def read_text(path: Path, what: str) -> str:
    """Return a user's file as text with Unix line ends. `what` names the kind of file in errors."""
    log.debug("read: the %s %s", what, path)
    if (paths := _paths_read.get()) is not None:
        paths.append(path.absolute())
    try:
        with path.open("rb") as stream:
            raw = stream.read(MAX_INPUT_BYTES + 1)
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
        hint = "" if path.name.isascii() else "If that name is garbled, save the file that has it as UTF-8."
        raise InputError("file-not-found", f"Cannot read the {what} {path}: {error.strerror}.", hint) from error
    if len(raw) > MAX_INPUT_BYTES:
        raise InputError("file-too-large", f"The {what} {path} is over the limit of {MAX_INPUT_BYTES >> 20} MB.")
    hint = "If it is text, save it as UTF-8."
    try:
        text, _ = decode(raw)
    except UnicodeDecodeError as error:
        raise InputError("not-text", f"The {what} {path} is not valid UTF-16: {error.reason}.", hint) from error
    if "\0" in text:
        message = f"The {what} {path} is not a text file, or is UTF-32, or UTF-16 without a byte order mark."
        raise InputError("not-text", message, hint)
    return clean_text(text)


def clean_text(text: str) -> str:
    """Return the text with Unix line ends, and without what comes along when it is copied."""
    text = text.replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    return _COPIED_ALONG.sub("", text).replace("\xa0", " ")


def parse_toml(text: str, origin: str, code: str) -> dict[str, Any]:
    """Parse TOML, or raise an InputError with `code` that names `origin`."""
    try:
        return tomli.loads(text)
    except (ValueError, RecursionError) as error:
        refuse_merge_conflict(text, origin, code)
        raise InputError(code, f"{origin} is not valid TOML: {error}.") from error


def line_of_merge_conflict(text: str) -> int | None:
    marker = re.search(r"(?m)^(<{7}|>{7})( |$)", text)
    return text.count("\n", 0, marker.start()) + 1 if marker else None


def refuse_merge_conflict(text: str, origin: str, code: str) -> None:
    if line := line_of_merge_conflict(text):
        hint = "Keep the lines that you want, and delete those that start with <<<<<<<, ======= and >>>>>>>."
        raise InputError(code, f"{origin}:{line}: a merge has left a conflict here.", hint)


def comma_list(values: Iterable[object]) -> str:
    return ", ".join(map(str, values))


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number} {noun}s"


def short_list(names: Sequence[str]) -> str:
    """Join up to four names. Of more, give three and a count."""
    if len(names) <= 4:
        return comma_list(names)
    return f"{comma_list(names[:3])} and {len(names) - 3} more"


def bullet_list(lines: Iterable[str]) -> str:
    """Return the lines as a list to append to a message that ends in a colon."""
    return "".join(f"\n  - {line}" for line in lines)
