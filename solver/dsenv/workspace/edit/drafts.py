"""Edits to the user's files, which stay in memory until they are saved together."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

from dsenv.errors import DsenvError, InputError
from dsenv.util.files import replacing
from dsenv.util.text import decode, read_text


class Drafts:
    def __init__(self) -> None:
        self.texts: dict[Path, str] = {}  # by resolved path, with Unix line ends
        self._originals: dict[Path, bytes | None] = {}  # as they were first read. None for a file that is new.
        self._removed: set[Path] = set()
        self._withheld: dict[str, str] = {}

    def read(self, path: Path) -> str:
        """Return the draft, or else the file's text. A file that is not there is empty."""
        path = path.resolve()
        if path not in self._originals:
            if path.exists():
                read_text(path, "file")  # refuses what is too large, or no text
            self._originals[path] = _content_of(path)
        return self.texts[path] if path in self.texts else _Form(self._originals[path] or b"").text

    def write(self, path: Path, text: str) -> None:
        if text != self.read(path):
            self.texts[path.resolve()] = text

    def remove(self, path: Path) -> None:
        self._removed.add(path.resolve())

    def withhold(self, secret: str, stand_in: str) -> None:
        """Let the drafts have `secret`, and the files `stand_in` in its place."""
        self._withheld[secret] = stand_in

    def changes(self) -> Iterator[tuple[Path, str | None, str]]:
        """Yield each edited file with its old text, or None if it is new, and with the text that is saved."""
        for path in self.texts:
            original = self._originals[path]
            yield path, None if original is None else _Form(original).text, self._to_save(path)

    @contextlib.contextmanager
    def saving(self) -> Iterator[None]:
        """Write each draft in its file's own encoding and line ends, and put the files back if the block fails.

        Refuse if a file was edited meanwhile.
        """
        contents = {path: None if path in self._removed else self._encoded(path) for path in self.texts}
        for path in contents:
            if _content_of(path) != self._originals[path]:
                message = f"{path} was edited while dsenv worked. Nothing was changed."
                raise InputError("file-changed", message, "Run this again.")
        try:
            for path, content in contents.items():
                _put(path, content)
            yield
        except BaseException:
            for path, content in contents.items():
                if _content_of(path) == content:
                    with contextlib.suppress(DsenvError):
                        _put(path, self._originals[path])
            raise

    def _to_save(self, path: Path) -> str:
        text, original = self.texts[path], _Form(self._originals[path] or b"").text
        for secret, stand_in in self._withheld.items():
            if secret not in original:
                text = text.replace(secret, stand_in)
        return text

    def _encoded(self, path: Path) -> bytes:
        form = _Form(self._originals[path] or b"")
        try:
            return form.encode(self._to_save(path))
        except UnicodeEncodeError as error:
            message = f"{path} is saved in a code page that cannot hold {error.object[error.start]!r}."
            raise InputError("bad-input", message, "Save it as UTF-8.") from error


def _content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def _put(path: Path, content: bytes | None) -> None:
    if content is None:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as draft:
        draft.write_bytes(content)


class _Form:
    """How a file is saved."""

    def __init__(self, raw: bytes) -> None:
        text, self.encoding = decode(raw)
        self.mark = "\ufeff" if text.startswith("\ufeff") else ""
        text = text.removeprefix(self.mark)
        # A file with mixed line ends keeps each as it is.
        whole = [end for end in ("\r\n", "\r") if end in text and not {"\r", "\n"} & set(text.replace(end, ""))]
        self.line_end = whole[0] if whole else "\n"
        self.text = text.replace(self.line_end, "\n").rstrip("\x1a")

    def encode(self, text: str) -> bytes:
        return (self.mark + text.replace("\n", self.line_end)).encode(self.encoding)
