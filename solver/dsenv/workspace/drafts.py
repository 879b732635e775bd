"""Edits to the user's files, which stay in memory until they are saved together."""

from __future__ import annotations

import codecs
import contextlib
from collections.abc import Iterator
from pathlib import Path

from dsenv.errors import DsenvError, InputError
from dsenv.util.files import replacing
from dsenv.util.text import best_reading, read_text


class Drafts:
    def __init__(self) -> None:
        self.texts: dict[Path, str] = {}  # by resolved path, with Unix line ends
        self._originals: dict[Path, bytes | None] = {}  # None for a file that is new
        self._saved: list[Path] = []

    def read(self, path: Path) -> str:
        """Return the draft, or else the file's text. A file that is not there is empty."""
        path = path.resolve()
        if path in self.texts:
            return self.texts[path]
        if not path.exists():
            self._originals[path] = None
            return ""
        read_text(path, "file")  # refuses what is too large, or no text
        raw = self._originals[path] = path.read_bytes()
        return _Form(raw).text

    def write(self, path: Path, text: str) -> None:
        if text != self.read(path):
            self.texts[path.resolve()] = text

    def save(self) -> None:
        """Write each draft in its file's own encoding and line ends. Refuse if a file was edited meanwhile."""
        waiting = {path: self._encoded(path) for path in self.texts if path not in self._saved}
        for path in waiting:
            if (path.read_bytes() if path.exists() else None) != self._originals[path]:
                raise InputError(
                    "file-changed", f"{path} was edited while dsenv worked. Nothing was changed.", "Run this again."
                )
        for path, content in waiting.items():
            self._saved.append(path)
            with replacing(path) as draft:
                draft.write_bytes(content)

    def _encoded(self, path: Path) -> bytes:
        form = _Form(self._originals[path] or b"")
        try:
            return form.encode(self.texts[path])
        except UnicodeEncodeError as error:
            message = f"{path} is saved as {form.encoding}, which cannot hold {error.object[error.start]!r}."
            raise InputError("bad-input", message, "Save it as UTF-8.") from error

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Put the saved files back if the block fails."""
        try:
            yield
        except BaseException:
            self.restore()
            raise

    def restore(self) -> None:
        while self._saved:
            path = self._saved.pop()
            original = self._originals[path]
            if original is None:
                path.unlink(missing_ok=True)
            elif not path.exists() or path.read_bytes() != original:
                with contextlib.suppress(DsenvError), replacing(path) as draft:
                    draft.write_bytes(original)


class _Form:
    """How a file is saved."""

    def __init__(self, raw: bytes) -> None:
        marks = {"utf-32-le": codecs.BOM_UTF32_LE, "utf-32-be": codecs.BOM_UTF32_BE, "utf-8": codecs.BOM_UTF8}
        marks |= {"utf-16-le": codecs.BOM_UTF16_LE, "utf-16-be": codecs.BOM_UTF16_BE}
        marked = next((name for name, mark in marks.items() if raw.startswith(mark)), "")
        self.encoding = marked or ("utf-8" if raw.isascii() and b"\0" not in raw else best_reading(raw).encoding)
        self.mark = marks.get(marked, b"")
        text = raw[len(self.mark) :].decode(self.encoding, "replace")
        # A file with mixed line ends keeps each as it is.
        whole = [end for end in ("\r\n", "\r") if end in text and not {"\r", "\n"} & set(text.replace(end, ""))]
        self.line_end = whole[0] if whole else "\n"
        self.text = text.replace(self.line_end, "\n").rstrip("\x1a")

    def encode(self, text: str) -> bytes:
        return self.mark + text.replace("\n", self.line_end).encode(self.encoding)
